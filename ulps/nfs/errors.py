"""NFS status codes, and the `OSError`s that stand for them."""

import enum
import errno
import functools
import os


class Status(enum.IntEnum):
    """RFC 1813, section 2.6."""

    OK = 0
    PERM = 1
    NOENT = 2
    IO = 5
    NXIO = 6
    ACCES = 13
    EXIST = 17
    XDEV = 18
    NODEV = 19
    NOTDIR = 20
    ISDIR = 21
    INVAL = 22
    FBIG = 27
    NOSPC = 28
    ROFS = 30
    MLINK = 31
    NAMETOOLONG = 63
    NOTEMPTY = 66
    DQUOT = 69
    STALE = 70
    REMOTE = 71
    BADHANDLE = 10001
    NOT_SYNC = 10002
    BAD_COOKIE = 10003
    NOTSUPP = 10004
    TOOSMALL = 10005
    SERVERFAULT = 10006
    BADTYPE = 10007
    JUKEBOX = 10008


_NAMESAKES: dict[int, int] = {
    status: getattr(errno, f"E{status.name}")
    for status in Status
    if hasattr(errno, f"E{status.name}")
}
_ERRNO_OF_STATUS = _NAMESAKES | {
    Status.BADHANDLE: errno.ESTALE,
    Status.NOTSUPP: errno.EOPNOTSUPP,
    Status.SERVERFAULT: errno.EREMOTEIO,
    Status.BADTYPE: errno.EINVAL,
    Status.JUKEBOX: errno.EAGAIN,
}
_STATUS_OF_ERRNO: dict[int | None, int] = {code: status for status, code in _NAMESAKES.items()}
_STATUS_OF_ERRNO |= {
    errno.EOPNOTSUPP: Status.NOTSUPP,
    errno.ELOOP: Status.INVAL,
    errno.EILSEQ: Status.INVAL,
    errno.EOVERFLOW: Status.INVAL,
    errno.ETXTBSY: Status.ACCES,
    errno.EBUSY: Status.ACCES,
    # Shortages pass, so the client should try again.
    errno.EAGAIN: Status.JUKEBOX,
    errno.ENOMEM: Status.JUKEBOX,
    errno.EMFILE: Status.JUKEBOX,
    errno.ENFILE: Status.JUKEBOX,
}


class NfsError(OSError):
    """A server's refusal. It is also the usual subclass for its errno, as `FileNotFoundError`."""

    status: int
    """The status code on the wire."""

    def __reduce__(self) -> tuple[object, ...]:
        return error_for, (self.status, self.strerror), {"filename": self.filename}


@functools.cache
def _error_class(code: int) -> type[NfsError]:
    usual = type(OSError(code, ""))
    return NfsError if usual is OSError else type(usual.__name__, (NfsError, usual), {})


def error_for(status: int, message: str | None = None) -> NfsError:
    code = _ERRNO_OF_STATUS.get(status, errno.EIO)
    error = _error_class(code)(code, message or os.strerror(code))
    error.status = status
    return error


def status_of(error: OSError) -> int:
    if isinstance(error, NfsError):
        return error.status
    return _STATUS_OF_ERRNO.get(error.errno, Status.IO)

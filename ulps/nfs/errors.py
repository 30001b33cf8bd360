"""NFS status codes, and the `OSError`s that stand for them."""

import copy
import enum
import errno
import functools
import os


class Status(enum.IntEnum):
    """RFC 1813, section 2.6; RFC 8881, section 15.1; RFCs 7862 and 8276."""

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
    """Version 4 calls it DELAY. The rest are that version's alone."""
    SAME = 10009
    DENIED = 10010
    EXPIRED = 10011
    LOCKED = 10012
    GRACE = 10013
    FHEXPIRED = 10014
    SHARE_DENIED = 10015
    WRONGSEC = 10016
    CLID_INUSE = 10017
    RESOURCE = 10018
    MOVED = 10019
    NOFILEHANDLE = 10020
    MINOR_VERS_MISMATCH = 10021
    STALE_CLIENTID = 10022
    STALE_STATEID = 10023
    OLD_STATEID = 10024
    BAD_STATEID = 10025
    NOT_SAME = 10027
    LOCK_RANGE = 10028
    SYMLINK = 10029
    ATTRNOTSUPP = 10032
    NO_GRACE = 10033
    RECLAIM_BAD = 10034
    RECLAIM_CONFLICT = 10035
    BADXDR = 10036
    LOCKS_HELD = 10037
    OPENMODE = 10038
    BADOWNER = 10039
    BADCHAR = 10040
    BADNAME = 10041
    BAD_RANGE = 10042
    LOCK_NOTSUPP = 10043
    OP_ILLEGAL = 10044
    DEADLOCK = 10045
    FILE_OPEN = 10046
    ADMIN_REVOKED = 10047
    BADSESSION = 10052
    BADSLOT = 10053
    COMPLETE_ALREADY = 10054
    CONN_NOT_BOUND_TO_SESSION = 10055
    SEQ_MISORDERED = 10063
    SEQUENCE_POS = 10064
    REQ_TOO_BIG = 10065
    REP_TOO_BIG = 10066
    REP_TOO_BIG_TO_CACHE = 10067
    RETRY_UNCACHED_REP = 10068
    TOO_MANY_OPS = 10070
    OP_NOT_IN_SESSION = 10071
    CLIENTID_BUSY = 10074
    SEQ_FALSE_RETRY = 10076
    BAD_HIGH_SLOT = 10077
    DEADSESSION = 10078
    ENCR_ALG_UNSUPP = 10079
    NOT_ONLY_OP = 10081
    WRONG_TYPE = 10083
    UNION_NOTSUPP = 10090
    OFFLOAD_NO_REQS = 10094
    NOXATTR = 10095
    XATTR2BIG = 10096


_NAMESAKES: dict[int, int] = {
    status: getattr(errno, f"E{status.name}")
    for status in Status
    if status < Status.BADHANDLE and hasattr(errno, f"E{status.name}")
}
_ERRNO_OF_STATUS = _NAMESAKES | {
    Status.BADHANDLE: errno.ESTALE,
    Status.NOTSUPP: errno.EOPNOTSUPP,
    Status.SERVERFAULT: errno.EREMOTEIO,
    Status.BADTYPE: errno.EINVAL,
    Status.JUKEBOX: errno.EAGAIN,
    Status.DENIED: errno.EAGAIN,
    Status.GRACE: errno.EAGAIN,
    Status.LOCKED: errno.EACCES,
    Status.SHARE_DENIED: errno.EACCES,
    Status.WRONGSEC: errno.EPERM,
    Status.FHEXPIRED: errno.ESTALE,
    Status.MOVED: errno.EREMOTE,
    Status.SYMLINK: errno.ELOOP,
    Status.ATTRNOTSUPP: errno.EOPNOTSUPP,
    Status.OP_ILLEGAL: errno.EOPNOTSUPP,
    Status.LOCK_NOTSUPP: errno.EOPNOTSUPP,
    Status.LOCK_RANGE: errno.EOPNOTSUPP,
    Status.OPENMODE: errno.EBADF,
    Status.BADOWNER: errno.EINVAL,
    Status.BADCHAR: errno.EINVAL,
    Status.BADNAME: errno.EINVAL,
    Status.BAD_RANGE: errno.EINVAL,
    Status.WRONG_TYPE: errno.EINVAL,
    Status.DEADLOCK: errno.EDEADLK,
    Status.FILE_OPEN: errno.EBUSY,
    Status.NOXATTR: errno.ENODATA,
    Status.XATTR2BIG: errno.E2BIG,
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


def copy_of(error: OSError) -> OSError:
    """Each caller gets its own exception, to give a file name and a traceback."""
    return copy.copy(error) if isinstance(error, NfsError) else OSError(error.errno, error.strerror)

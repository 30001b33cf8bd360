"""Opens an image so that nothing else writes it, and so that opening it loses nothing."""

import errno
import logging
import os
import stat
from contextlib import ExitStack
from pathlib import Path

from .. import linux
from ..state import sync_directory
from .file_store import FileStore

logger = logging.getLogger(__name__)

_QCOW_MAGIC = b"QFI\xfb"
# QEMU's protocol: a shared lock on byte 100 + N uses permission N, and on 200 + N denies it.
_USES, _DENIES = 100, 200
_READ, _WRITE, _RESIZE = 0, 1, 3


def open_image(
    path: Path,
    *,
    size: int | None = None,
    read_only: bool = False,
    force_raw: bool = False,
    beside: FileStore | None = None,
) -> FileStore:
    """`size` creates a missing image, and changes no other. This blocks.

    `beside` is our own read-only store of this image, which the new one is to replace.
    """
    check_image(path, size=size, read_only=read_only, force_raw=force_raw)
    try:
        with ExitStack() as on_failure:
            if size is not None and not path.exists():
                _create(path, size)
            flags = os.O_RDONLY if read_only else os.O_RDWR
            descriptor = os.open(path, flags | (os.O_EXCL if path.is_block_device() else 0))
            on_failure.callback(os.close, descriptor)
            _lock(descriptor, read_only, beside)
            store = FileStore(descriptor, str(path), read_only=read_only)
            on_failure.pop_all()
    except OSError as error:
        raise _explained(path, error) from None
    if size not in (None, store.size):
        logger.warning(
            "%r exists, so it keeps its %d bytes instead of %d", store.name, store.size, size
        )
    return store


def check_image(path: Path, *, size: int | None, read_only: bool, force_raw: bool) -> int:
    """Raise what can be known without creating or locking anything. Return the size to expect."""
    try:
        if size is not None and not os.path.lexists(path):
            _check_access(path.parent, os.W_OK)
            return size
        mode = path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            raise OSError(errno.EINVAL, "it is neither a file nor a block device")
        with path.open("rb", buffering=0) as image:
            if image.read(len(_QCOW_MAGIC)) == _QCOW_MAGIC and not force_raw:
                raise OSError(errno.EMEDIUMTYPE, "it is a qcow2 image, not a raw one")
            if not read_only:
                _check_access(path, os.W_OK)
            return image.seek(0, os.SEEK_END)
    except OSError as error:
        raise _explained(path, error) from None


def _check_access(path: Path, mode: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        linux.check_access(descriptor, mode)
    finally:
        os.close(descriptor)


def _explained(path: Path, error: OSError) -> OSError:
    remedy = {
        errno.ENOENT: "name an image that exists, or give a size to create one in a directory",
        errno.EACCES: "change its permissions, or serve it read-only if this user can read it",
        errno.EROFS: "serve it read-only",
        errno.EBUSY: "unmount it, or stop the program that holds it",
        errno.EFBIG: "choose a smaller size",
        errno.EMEDIUMTYPE: "convert it with `qemu-img convert -O raw`, or serve its bytes as they "
        "are with --force-raw (force_raw)",
    }.get(error.errno or 0, "name another image")
    return OSError(error.errno, f"cannot serve {str(path)!r}: {error.strerror}; {remedy}")


def _create(path: Path, size: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(descriptor, size)
        os.fsync(descriptor)
    except OSError:
        path.unlink()
        raise
    finally:
        os.close(descriptor)
    sync_directory(path.parent)


def _lock(descriptor: int, read_only: bool, beside: FileStore | None) -> None:
    used, denied = [_READ] if read_only else [_READ, _WRITE], [_WRITE, _RESIZE]
    ours = [_USES + n for n in used] + [_DENIES + n for n in denied]
    conflicting = [_DENIES + n for n in used] + [_USES + n for n in denied]
    # Claim first and look second, so that of two who race, at least one sees the other.
    claimed = all(linux.share_byte(descriptor, offset) for offset in ours)
    with ExitStack() as afterwards:
        if claimed and beside is not None:
            linux.unlock_byte(beside.descriptor, _DENIES + _WRITE)
            afterwards.callback(linux.share_byte, beside.descriptor, _DENIES + _WRITE)
        if not claimed or any(linux.is_byte_locked(descriptor, offset) for offset in conflicting):
            raise OSError(errno.EBUSY, "it is in use, as another LUN or by a program such as QEMU")

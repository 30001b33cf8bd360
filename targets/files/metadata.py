"""Operations on a file's attributes."""

import os
import stat

from ulps.nfs.errors import Status, error_for
from ulps.nfs.model import NOW, Attributes, Change, Handle, NewAttributes, Permission, Usage
from ulps.rpc.credentials import Credentials

from .. import linux
from ..pacing import leave_loop
from .contents import MAX_FILE_SIZE, Contents
from .durability import Durability
from .identity import Identities
from .resolver import File, Resolver

_QUICKLY_FREED_BLOCKS = 8192
_NO_ID = 0xFFFFFFFF

_FILE_PERMISSIONS = {
    os.R_OK: Permission.READ,
    os.W_OK: Permission.MODIFY | Permission.EXTEND,
    os.X_OK: Permission.EXECUTE,
}
_DIRECTORY_PERMISSIONS = {
    os.R_OK: Permission.READ,
    os.W_OK | os.X_OK: Permission.MODIFY | Permission.EXTEND | Permission.DELETE,
    os.X_OK: Permission.LOOKUP,
}


def prepare_to_change(file: File, status: os.stat_result) -> None:
    """Leave the loop if the change must be synced, or may free much memory."""
    if not file.filesystem.in_memory or status.st_blocks > _QUICKLY_FREED_BLOCKS:
        leave_loop()


def check_new(new: NewAttributes) -> None:
    if _NO_ID in (new.uid, new.gid):
        raise error_for(Status.INVAL)
    if new.size is not None and new.size > MAX_FILE_SIZE:
        raise error_for(Status.FBIG)


class Metadata:
    def __init__(
        self, resolver: Resolver, identities: Identities, durability: Durability, contents: Contents
    ) -> None:
        self._resolver, self._identities = resolver, identities
        self._durability, self._contents = durability, contents

    def getattr(self, handle: Handle) -> Attributes:
        file, status = self._resolver.find(handle)
        return self._resolver.handles.attributes(status, file.fileid)

    def setattr(
        self, who: Credentials, handle: Handle, new: NewAttributes, if_ctime_ns: int | None
    ) -> Change:
        check_new(new)
        file, before = self._resolver.find(handle)
        if if_ctime_ns is not None and if_ctime_ns != before.st_ctime_ns:
            raise error_for(Status.NOT_SYNC)
        prepare_to_change(file, before)
        try:
            self.apply(who, file, before, new)
        finally:  # A refusal may come halfway.
            change = self._resolver.change(file, before)
        self._durability.sync_inode(file, before)
        return change

    def apply(
        self, who: Credentials, file: File, status: os.stat_result, new: NewAttributes
    ) -> None:
        """Truncation comes last but for the times, so that a refusal loses no data."""
        path, mtime = linux.path_of(file.pin), new.mtime_ns
        sets_mode = new.mode is not None and not stat.S_ISLNK(status.st_mode)
        writer = None
        if new.size is not None:
            writer = self._contents.writer_for(who, file, status)
            if mtime is NOW and new.atime_ns is None:
                mtime = None  # Truncating does that, and without having to own the file.
        sets_times = new.atime_ns is not None or mtime is not None
        with self._identities.acting_as(who):
            if new.uid is not None or new.gid is not None:
                os.chown(path, _or_unchanged(new.uid), _or_unchanged(new.gid))
            if sets_mode:
                with self._resolver.modes.lock:
                    os.chmod(path, (new.mode or 0) & 0o7777)
            if writer is not None:
                if sets_times:
                    linux.set_times(file.pin, new.atime_ns, mtime)
                os.ftruncate(writer.number, new.size or 0)
            if sets_times:
                linux.set_times(file.pin, new.atime_ns, mtime)

    def access(self, who: Credentials, handle: Handle) -> tuple[Permission, Attributes]:
        file, status = self._resolver.find(handle)
        meanings = _DIRECTORY_PERMISSIONS if stat.S_ISDIR(status.st_mode) else _FILE_PERMISSIONS
        modes = self._identities.permitted(who, file.pin, *meanings)
        permission = Permission(sum(meanings[mode] for mode in modes))
        return permission, self._resolver.handles.attributes(status, file.fileid)

    def readlink(self, handle: Handle) -> bytes:
        file, status = self._resolver.find(handle)
        if not stat.S_ISLNK(status.st_mode):
            raise error_for(Status.INVAL)
        return os.readlink(b"", dir_fd=file.pin)

    def usage(self, handle: Handle) -> Usage:
        file, _ = self._resolver.find(handle)
        counts = os.fstatvfs(file.pin)
        return Usage(
            total_bytes=counts.f_blocks * counts.f_frsize,
            free_bytes=counts.f_bfree * counts.f_frsize,
            available_bytes=counts.f_bavail * counts.f_frsize,
            total_files=counts.f_files,
            free_files=counts.f_ffree,
            available_files=counts.f_favail,
        )


def _or_unchanged(number: int | None) -> int:
    return -1 if number is None else number

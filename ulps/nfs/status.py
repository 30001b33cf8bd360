"""What NFS says about files, in the shapes that `os` uses."""

import os
import stat
from typing import Generic, TypeVar

from .model import Attributes, FileType, Limits, Usage

Name = TypeVar("Name", str, bytes)

_TYPE_BITS = {
    FileType.REGULAR: stat.S_IFREG,
    FileType.DIRECTORY: stat.S_IFDIR,
    FileType.BLOCK_DEVICE: stat.S_IFBLK,
    FileType.CHARACTER_DEVICE: stat.S_IFCHR,
    FileType.SYMLINK: stat.S_IFLNK,
    FileType.SOCKET: stat.S_IFSOCK,
    FileType.FIFO: stat.S_IFIFO,
}
NANOSECONDS = 10**9
_SECTOR = 512  # the unit of `st_blocks`
_FRAGMENT = 4096  # NFS counts space in bytes, `statvfs` in blocks
_MAKEDEV_MASK = 0x7FFFFFFF  # `os.makedev` takes C ints


def device_number(attributes: Attributes) -> int:
    return os.makedev(attributes.major & _MAKEDEV_MASK, attributes.minor & _MAKEDEV_MASK)


def stat_result(attributes: Attributes, limits: Limits) -> os.stat_result:
    times = {
        "st_atime": attributes.atime_ns,
        "st_mtime": attributes.mtime_ns,
        "st_ctime": attributes.ctime_ns,
    }
    fields = (
        _TYPE_BITS[attributes.type] | attributes.mode,
        attributes.fileid,
        attributes.fsid,
        attributes.nlink,
        attributes.uid,
        attributes.gid,
        attributes.size,
        *(time // NANOSECONDS for time in times.values()),
    )
    extras = {
        "st_blksize": limits.max_write,
        "st_blocks": -(-attributes.used // _SECTOR),
        "st_rdev": device_number(attributes),
        **{name: time // NANOSECONDS + time % NANOSECONDS * 1e-9 for name, time in times.items()},
        **{f"{name}_ns": time for name, time in times.items()},
    }
    return os.stat_result(fields, extras)


def statvfs_result(usage: Usage, limits: Limits, fsid: int) -> os.statvfs_result:
    space = (usage.total_bytes, usage.free_bytes, usage.available_bytes)
    fields = (
        limits.max_write,
        _FRAGMENT,
        *(size // _FRAGMENT for size in space),
        usage.total_files,
        usage.free_files,
        usage.available_files,
        0,
        limits.max_name,
    )
    return os.statvfs_result(fields, {"f_fsid": fsid})


class DirEntry(Generic[Name]):
    """Like `os.DirEntry`, but it never asks the server, and so never follows a symbolic link."""

    __slots__ = ("_attributes", "_limits", "name", "path")

    def __init__(self, name: Name, path: Name, attributes: Attributes, limits: Limits) -> None:
        self.name: Name = name
        self.path: Name = path
        self._attributes = attributes
        self._limits = limits

    def __fspath__(self) -> Name:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self._attributes.fileid

    def is_dir(self) -> bool:
        return self._attributes.type is FileType.DIRECTORY

    def is_file(self) -> bool:
        return self._attributes.type is FileType.REGULAR

    def is_symlink(self) -> bool:
        return self._attributes.type is FileType.SYMLINK

    def stat(self) -> os.stat_result:
        return stat_result(self._attributes, self._limits)

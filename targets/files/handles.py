"""File handles, and the filesystems that their inodes live on.

Version 1 of a handle is 44 bytes:

    1  version
    7  the export: a keyed hash of its path
    4  the filesystem: 0 for that of the export's root, else a hash of its fsid
    8  inode number
    8  a hash of the inode's generation
    16 a keyed hash of all the above
"""

import enum
import hmac
import os
import stat
import struct
from dataclasses import dataclass
from hashlib import blake2b

from ulps.nfs.errors import Status, error_for
from ulps.nfs.export import HANDLE_PREFIX_SIZE
from ulps.nfs.model import Attributes, FileType, Handle

from .. import linux
from .revisions import Revisions

_VERSION = b"\x01"
_BODY = struct.Struct(f">{HANDLE_PREFIX_SIZE}sIQ8s")
_SIGNATURE_SIZE = 16
_BLOCK_SIZE = 512

FILE_TYPES = {
    stat.S_IFREG: FileType.REGULAR,
    stat.S_IFDIR: FileType.DIRECTORY,
    stat.S_IFBLK: FileType.BLOCK_DEVICE,
    stat.S_IFCHR: FileType.CHARACTER_DEVICE,
    stat.S_IFLNK: FileType.SYMLINK,
    stat.S_IFSOCK: FileType.SOCKET,
    stat.S_IFIFO: FileType.FIFO,
}


class Magic(enum.IntEnum):
    """Filesystem types, from statfs(2)."""

    BTRFS = 0x9123683E
    EXT4 = 0xEF53
    OVERLAY = 0x794C7630
    RAMFS = 0x858458F6
    TMPFS = 0x01021994
    XFS = 0x58465342


@dataclass(slots=True)
class Filesystem:
    tag: int
    in_memory: bool
    """Nothing can be made more stable than it is."""
    overlay: bool
    stable_offsets: bool
    """A directory offset keeps its meaning while entries come and go."""
    reads_without_waiting: bool = True
    """RWF_NOWAIT has not been refused."""

    def fileid(self, inode: int) -> int:
        """Clients see one filesystem, so inodes of those mounted below it are moved apart."""
        return inode ^ (self.tag << 32)


class Handles:
    """Makes and checks the handles of one export."""

    def __init__(self, key: bytes, path: bytes, root: int) -> None:
        self._signer = blake2b(key=key, digest_size=_SIGNATURE_SIZE)
        self._prefix = (_VERSION + self._sign(b"export " + path))[:HANDLE_PREFIX_SIZE]
        self._fsid = int.from_bytes(self._prefix)
        self._root_fsid = _fsid_of(root)
        self._root_tag = _tag_of(self._root_fsid)
        self._filesystems: dict[int, Filesystem] = {}
        self.revisions = Revisions()

    def _sign(self, message: bytes) -> bytes:
        signer = self._signer.copy()
        signer.update(message)
        return signer.digest()

    def cookie_for(self, name: bytes) -> int:
        """A 63-bit number that a client cannot make collide with another name's."""
        return int.from_bytes(self._sign(b"name " + name)[:8]) >> 1

    def filesystem_of(self, descriptor: int, status: os.stat_result) -> Filesystem:
        filesystem = self._filesystems.get(status.st_dev)
        if filesystem is None:
            fsid, magic = _fsid_of(descriptor), linux.filesystem_magic(descriptor)
            filesystem = self._filesystems[status.st_dev] = Filesystem(
                tag=0 if fsid == self._root_fsid else _tag_of(fsid),
                in_memory=magic in (Magic.TMPFS, Magic.RAMFS),
                overlay=magic == Magic.OVERLAY,
                stable_offsets=magic in (Magic.EXT4, Magic.XFS, Magic.BTRFS),
            )
        return filesystem

    def forget_filesystems(self) -> None:
        """A device number may pass to another filesystem once its files are closed."""
        self._filesystems = {}

    def make(self, descriptor: int, inode: int, filesystem: Filesystem) -> Handle:
        generation = linux.kernel_handle(descriptor) or linux.birth_time(descriptor) or b""
        digest = blake2b(generation, digest_size=8).digest()
        body = _BODY.pack(self._prefix, filesystem.tag, inode, digest)
        return body + self._sign(body)

    def identity(self, handle: Handle) -> bytes:
        """The part of a handle that does not depend on the export."""
        if len(handle) != _BODY.size + _SIGNATURE_SIZE:
            return handle
        _, tag, inode, generation = _BODY.unpack_from(handle)
        return _BODY.pack(b"", tag or self._root_tag, inode, generation)

    def check(self, handle: Handle) -> None:
        if len(handle) != _BODY.size + _SIGNATURE_SIZE or not handle.startswith(_VERSION):
            raise error_for(Status.BADHANDLE, "not a file handle of this server")
        if not hmac.compare_digest(self._sign(handle[: _BODY.size]), handle[_BODY.size :]):
            raise error_for(Status.STALE)

    def attributes(self, status: os.stat_result, fileid: int) -> Attributes:
        mode, device = status.st_mode, status.st_rdev
        # This is half of a GETATTR's time, and `Attributes(...)` would double it.
        return tuple.__new__(
            Attributes,
            (
                FILE_TYPES[mode & 0o170000],
                mode & 0o7777,
                status.st_nlink,
                status.st_uid,
                status.st_gid,
                status.st_size,
                status.st_blocks * _BLOCK_SIZE,
                device and os.major(device),
                device and os.minor(device),
                self._fsid,
                fileid,
                status.st_atime_ns,
                status.st_mtime_ns,
                status.st_ctime_ns,
                self.revisions.of(fileid),
            ),
        )


def inode_of(handle: Handle) -> int:
    inode: int = _BODY.unpack_from(handle)[2]
    return inode


def _tag_of(fsid: int) -> int:
    return int.from_bytes(blake2b(b"%d" % fsid, digest_size=4).digest())


def _fsid_of(descriptor: int) -> int:
    # Device numbers change between boots, so they are the last resort.
    return os.fstatvfs(descriptor).f_fsid or os.fstat(descriptor).st_dev

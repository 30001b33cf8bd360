"""An export's files by path, with the names and habits of `os` and `pathlib`."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, overload

from . import paths, xattrs
from .client import DEFAULT_TIMEOUT
from .connect import open_client
from .file import File, check_offset
from .listing import list_directory
from .model import MAX_XATTR, NOW, Entry, FileType, Handle, NewAttributes, NewTime, Node, XattrMode
from .opening import Mode, apply_umask, check_access, open_node
from .paths import AnyPath, naming, os_error
from .session import Session, open_session
from .status import NANOSECONDS, DirEntry, stat_result, statvfs_result
from .url import parse_source
from .writeback import Buffer

_DOTS = (b".", b"..")
_MAX_ID = (1 << 32) - 1


@asynccontextmanager
async def open_filesystem(url: str, /, **options: object) -> AsyncIterator["Filesystem"]:
    """Connect to the directory that `url` names. `options` are more of the URL's query keys."""
    source = parse_source(url, default_timeout=DEFAULT_TIMEOUT, **options)
    async with open_client(source) as client, open_session(client) as session:
        top = await paths.resolve_source(client, session.who, source)
        if top.attributes.type is not FileType.DIRECTORY:
            message = "Not a directory; end the URL at the file's directory"
            raise OSError(errno.ENOTDIR, message, os.fsdecode(source.path))
        yield Filesystem(session, top.handle)


class Filesystem:
    """What `open_filesystem` yields. Paths start at its directory, with or without a `/`."""

    def __init__(self, session: Session, top: Handle) -> None:
        self._session = session
        self._client = session.client
        self._who = session.who
        self._top = top

    @property
    def version(self) -> str:
        """The NFS version in use: `"4.2"`, `"4.1"` or `"3"`."""
        return self._client.version

    async def open(self, path: AnyPath, mode: str = "rb", *, permissions: int = 0o666) -> File:
        """Like the built-in `open`, in binary. A new file gets `permissions` less the umask."""
        parsed = Mode.parse(mode)
        with self._about(path):
            handle, size = await open_node(
                self._session, self._top, _encode(path), parsed, permissions
            )
        return File(self._session, handle, path, parsed, size)

    async def read_bytes(self, path: AnyPath) -> bytes:
        async with await self.open(path) as file:
            return await file.read()

    async def write_bytes(self, path: AnyPath, data: Buffer) -> int:
        """Replace the file's contents, and return once they are stable."""
        view = memoryview(data).cast("B")  # a wrong type must fail before the file is emptied
        with self._about(path):
            handle, _ = await open_node(
                self._session, self._top, _encode(path), Mode.parse("wb"), 0o666
            )
            await self._session.write_stably(handle, path, view)
        return len(view)

    async def stat(self, path: AnyPath, *, follow_symlinks: bool = True) -> os.stat_result:
        with self._about(path):
            node = await self._resolve(path, follow=follow_symlinks)
        return stat_result(self._session.corrected(*node), self._client.limits)

    async def lstat(self, path: AnyPath) -> os.stat_result:
        return await self.stat(path, follow_symlinks=False)

    async def exists(self, path: AnyPath, *, follow_symlinks: bool = True) -> bool:
        """A failure that leaves the answer unknown, such as a lost server, is raised."""
        try:
            await self.stat(path, follow_symlinks=follow_symlinks)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def statvfs(self, path: AnyPath = ".") -> os.statvfs_result:
        with self._about(path):
            node = await self._resolve(path)
            usage = await self._client.usage(self._who, node.handle)
        return statvfs_result(usage, self._client.limits, node.attributes.fsid)

    @overload
    async def listdir(self, path: str | os.PathLike[str] = ".") -> list[str]: ...
    @overload
    async def listdir(self, path: bytes | os.PathLike[bytes]) -> list[bytes]: ...
    async def listdir(self, path: AnyPath = ".") -> list[Any]:
        with self._about(path):
            _, entries = await self._list(path)
        return [_like(path, entry.name) for entry in entries]

    @overload
    async def scandir(self, path: str | os.PathLike[str] = ".") -> list[DirEntry[str]]: ...
    @overload
    async def scandir(self, path: bytes | os.PathLike[bytes]) -> list[DirEntry[bytes]]: ...
    async def scandir(self, path: AnyPath = ".") -> list[DirEntry[Any]]:
        """The names in a directory, each with its attributes."""
        found = []
        with self._about(path):
            directory, entries = await self._list(path)
            for entry in entries:
                attributes = entry.attributes
                if attributes is None:
                    try:
                        _, attributes = await self._client.lookup(self._who, directory, entry.name)
                    except FileNotFoundError:
                        continue
                name = _like(path, entry.name)
                whole = _like(path, os.path.join(os.fsencode(path), entry.name))
                found.append(DirEntry(name, whole, attributes, self._client.limits))
        return found

    async def mkdir(self, path: AnyPath, mode: int = 0o777) -> None:
        with self._about(path):
            directory, name = await self._parent(path, for_dots=errno.EEXIST)
            new = NewAttributes(mode=apply_umask(mode))
            await self._client.mkdir(self._who, directory, name, new)

    async def makedirs(self, path: AnyPath, mode: int = 0o777, exist_ok: bool = False) -> None:
        head = _like(path, os.path.dirname(_encode(path).rstrip(b"/")))
        if head and not await self.exists(head):
            with suppress(FileExistsError):
                await self.makedirs(head, exist_ok=True)
        try:
            await self.mkdir(path, mode)
        except OSError:
            # A server may put EACCES or EROFS before EEXIST.
            if not (exist_ok and await self._is_directory(path)):
                raise

    async def rmdir(self, path: AnyPath) -> None:
        with self._about(path):
            directory, name = await self._parent(path, for_dots=errno.EINVAL)
            await self._client.rmdir(self._who, directory, name)

    async def unlink(self, path: AnyPath) -> None:
        with self._about(path):
            directory, name = await self._parent(path, for_dots=errno.EISDIR)
            if _ends_in_slash(path):
                await self._require_directory(directory, name)
            await self._settle(directory, name)
            await self._client.remove(self._who, directory, name)

    async def rename(self, source: AnyPath, destination: AnyPath) -> None:
        """Replaces `destination` in one step, if it exists."""
        with self._about(source, destination):
            old = await self._parent(source, for_dots=errno.EBUSY)
            new = await self._parent(destination, for_dots=errno.EBUSY)
            if _ends_in_slash(source) or _ends_in_slash(destination):
                await self._require_directory(*old)
            await self._settle(*new)
            await self._client.rename(self._who, *old, *new)

    async def symlink(self, target: AnyPath, path: AnyPath) -> None:
        with self._about(target, path):
            text = _encode(target)
            if not 0 < len(text) < paths.MAX_PATH:
                raise os_error(errno.ENAMETOOLONG if text else errno.ENOENT)
            await self._client.symlink(self._who, *await self._place_for_link(path), text)

    @overload
    async def readlink(self, path: str | os.PathLike[str]) -> str: ...
    @overload
    async def readlink(self, path: bytes | os.PathLike[bytes]) -> bytes: ...
    async def readlink(self, path: AnyPath) -> Any:
        with self._about(path):
            node = await self._resolve(path, follow=False)
            if node.attributes.type is not FileType.SYMLINK:
                raise os_error(errno.EINVAL)
            return _like(path, await self._client.readlink(self._who, node.handle))

    async def link(self, source: AnyPath, destination: AnyPath) -> None:
        with self._about(source, destination):
            node = await self._resolve(source, follow=False)
            place = await self._place_for_link(destination)
            if node.attributes.type is FileType.DIRECTORY:
                taken = await self.exists(destination, follow_symlinks=False)
                raise os_error(errno.EEXIST if taken else errno.EPERM)
            await self._client.link(self._who, node.handle, *place)

    async def chmod(self, path: AnyPath, mode: int) -> None:
        await self._set(path, NewAttributes(mode=stat.S_IMODE(mode)))

    async def chown(
        self, path: AnyPath, uid: int, gid: int, *, follow_symlinks: bool = True
    ) -> None:
        """-1 leaves an ID as it is."""
        if not (-1 <= uid < _MAX_ID and -1 <= gid < _MAX_ID):
            raise OverflowError(f"uid and gid must be from -1 to {_MAX_ID - 1}")
        new = NewAttributes(uid=None if uid == -1 else uid, gid=None if gid == -1 else gid)
        await self._set(path, new, follow=follow_symlinks)

    async def utime(
        self,
        path: AnyPath,
        times: tuple[float, float] | None = None,
        *,
        ns: tuple[int, int] | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        """Set the access and modification times; by default to the server's clock."""
        atime: NewTime = NOW
        mtime: NewTime = NOW
        if times is not None and ns is not None:
            raise ValueError("give either times or ns, not both")
        if times is not None:
            atime, mtime = (int(t // 1) * NANOSECONDS + int(t % 1 * NANOSECONDS) for t in times)
        elif ns is not None:
            atime, mtime = ns
        await self._set(path, NewAttributes(atime_ns=atime, mtime_ns=mtime), follow=follow_symlinks)

    async def truncate(self, path: AnyPath, length: int) -> None:
        with self._about(path):
            check_offset(length)
            node = await self._resolve(path)
            await check_access(self._session, node, Mode.parse("ab"))
            await self._session.set_attributes(node.handle, NewAttributes(size=length))

    async def getxattr(
        self, path: AnyPath, attribute: AnyPath, *, follow_symlinks: bool = True
    ) -> bytes:
        with self._about(path):
            node = await self._resolve(path, follow=follow_symlinks)
            name = _xattr_name(node, attribute, otherwise=errno.ENODATA)
            return await self._client.getxattr(self._who, node.handle, name)

    async def setxattr(
        self,
        path: AnyPath,
        attribute: AnyPath,
        value: Buffer,
        flags: int = 0,
        *,
        follow_symlinks: bool = True,
    ) -> None:
        """`flags` is 0, `os.XATTR_CREATE` or `os.XATTR_REPLACE`."""
        data = bytes(memoryview(value))
        with self._about(path):
            if flags not in list(XattrMode):
                raise os_error(errno.EINVAL)
            if len(data) > MAX_XATTR:
                raise os_error(errno.E2BIG)
            node = await self._resolve(path, follow=follow_symlinks)
            name = _xattr_name(node, attribute, otherwise=errno.EPERM)
            await self._client.setxattr(self._who, node.handle, name, data, XattrMode(flags))

    async def listxattr(self, path: AnyPath = ".", *, follow_symlinks: bool = True) -> list[str]:
        with self._about(path):
            node = await self._resolve(path, follow=follow_symlinks)
            listed = await self._client.listxattr(self._who, node.handle)
        return [os.fsdecode(name) for name in xattrs.local_names(listed)]

    async def removexattr(
        self, path: AnyPath, attribute: AnyPath, *, follow_symlinks: bool = True
    ) -> None:
        with self._about(path):
            node = await self._resolve(path, follow=follow_symlinks)
            name = _xattr_name(node, attribute, otherwise=errno.EPERM)
            await self._client.removexattr(self._who, node.handle, name)

    @contextmanager
    def _about(self, path: AnyPath, other: AnyPath | None = None) -> Iterator[None]:
        if self._session.closed:
            raise ValueError("I/O operation on closed filesystem")
        with naming(path, other):
            yield

    async def _resolve(self, path: AnyPath, *, follow: bool = True) -> Node:
        return await paths.resolve(self._client, self._who, self._top, _encode(path), follow=follow)

    async def _parent(self, path: AnyPath, *, for_dots: int) -> tuple[Handle, bytes]:
        """`for_dots` is the errno for a path that ends in `.` or `..`."""
        place = await paths.resolve_parent(self._client, self._who, self._top, _encode(path))
        if place[1] in _DOTS:
            raise os_error(for_dots)
        return place

    async def _place_for_link(self, path: AnyPath) -> tuple[Handle, bytes]:
        place = await self._parent(path, for_dots=errno.EEXIST)
        if _ends_in_slash(path):
            await self._client.lookup(self._who, *place)
            raise os_error(errno.EEXIST)
        return place

    async def _is_directory(self, path: AnyPath) -> bool:
        return await self.exists(path) and stat.S_ISDIR((await self.stat(path)).st_mode)

    async def _require_directory(self, directory: Handle, name: bytes) -> None:
        node = await self._client.lookup(self._who, directory, name)
        if node.attributes.type is not FileType.DIRECTORY:
            raise os_error(errno.ENOTDIR)

    async def _list(self, path: AnyPath) -> tuple[Handle, list[Entry]]:
        node = await self._resolve(path)
        if node.attributes.type is not FileType.DIRECTORY:
            raise os_error(errno.ENOTDIR)
        return node.handle, await list_directory(self._client, self._who, node.handle)

    async def _set(self, path: AnyPath, new: NewAttributes, *, follow: bool = True) -> None:
        with self._about(path):
            node = await self._resolve(path, follow=follow)
            await self._session.set_attributes(node.handle, new)

    async def _settle(self, directory: Handle, name: bytes) -> None:
        """Commit an open file that is about to lose its name, so that closing it still works."""
        if self._session.written:
            # Removing a file is the cure for one that cannot be written, so it must go ahead.
            with suppress(OSError):
                node = await self._client.lookup(self._who, directory, name)
                await self._session.settle(node.handle)


def _encode(path: AnyPath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError("embedded null byte")
    return encoded


def _xattr_name(node: Node, attribute: AnyPath, *, otherwise: int) -> bytes:
    """`otherwise` is the errno for the kinds of file that have no user attributes."""
    name = xattrs.wire_name(_encode(attribute))
    if node.attributes.type not in (FileType.REGULAR, FileType.DIRECTORY):
        raise os_error(otherwise)
    return name


def _like(path: AnyPath, name: bytes) -> Any:
    """`name` as bytes or as text, whichever `path` is."""
    return name if isinstance(os.fspath(path), bytes) else os.fsdecode(name)


def _ends_in_slash(path: AnyPath) -> bool:
    return os.fsencode(path).endswith(b"/")

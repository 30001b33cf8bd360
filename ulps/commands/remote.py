"""Places on an NFS server."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NoReturn, Self

from ..nfs.connect import open_client
from ..nfs.filesystem import Filesystem
from ..nfs.model import Handle
from ..nfs.opening import Mode, open_node
from ..nfs.paths import naming, path_below_export
from ..nfs.session import Session, open_session
from ..nfs.url import parse_source
from ..pipeline import Consumer, read_to_end, write_behind
from .places import Origin, Place
from .server_copy import ServerCopier


@asynccontextmanager
async def open_remote_place(url: str) -> AsyncIterator["RemotePlace"]:
    source = parse_source(url)
    async with open_client(source) as client, open_session(client) as session:
        filesystem = Filesystem(session, client.root)
        path, copier = os.fsdecode(source.path), ServerCopier(client, session.who)
        yield RemotePlace(path, source.host, source.port, session, filesystem, copier)


@dataclass(frozen=True)
class RemotePlace(Place):
    """`path` is the server's own, and `filesystem` starts at the export."""

    host: str
    port: int
    session: Session
    filesystem: Filesystem
    copier: ServerCopier

    @property
    def label(self) -> str:
        return f"[{self.host}]:{self.path}" if ":" in self.host else f"{self.host}:{self.path}"

    async def stat(self, *, follow: bool) -> os.stat_result:
        with self._inside() as path:
            return await self.filesystem.stat(path, follow_symlinks=follow)

    async def entries(self) -> dict[str, os.stat_result]:
        with self._inside() as path:
            return {entry.name: entry.stat() for entry in await self.filesystem.scandir(path)}

    async def readlink(self) -> str:
        with self._inside() as path:
            return await self.filesystem.readlink(path)

    async def send(self, size: int, consume: Consumer) -> None:
        async def pread(count: int, offset: int) -> bytes:
            with naming(self.label):
                return await file.pread(count, offset)

        with self._inside() as path:
            file = await self.filesystem.open(path)
        async with file:
            await read_to_end(pread, consume, size=size, step=self.session.client.limits.max_read)

    @asynccontextmanager
    async def create(self, permissions: int) -> AsyncIterator[Consumer]:
        async def pwrite(data: bytes, offset: int) -> None:
            with naming(self.label):
                await file.pwrite(data, offset)

        with self._inside() as path:
            file = await self.filesystem.open(path, "xb", permissions=permissions)
        try:
            async with write_behind(pwrite) as consume:
                yield consume
        except BaseException:
            # Committing a file that is about to be removed would only hold up the exit.
            for written in self.session.written.values():
                written.writer.discard()
            raise
        with naming(self.label):
            await file.aclose()

    async def create_as_copy(
        self, source: Origin, permissions: int, advance: Callable[[int], None]
    ) -> bool:
        if not (isinstance(source, RemotePlace) and self._can_copy_from(source)):
            return False
        original = await source._open("rb")
        with naming(source.label):
            attributes = await source.session.client.getattr(source.session.who, original)
        with naming(self.label):
            if not (attributes.size and await self.copier.knows(original, attributes)):
                return False
            if await self.copier.copy(original, await self._open("xb", permissions), advance):
                return True
        await self.unlink()
        return False

    def open_special(self) -> NoReturn:
        raise OSError(errno.EINVAL, "not a regular file; choose another name", self.label)

    async def check_writable(self) -> None:
        with self._inside() as path:
            await (await self.filesystem.open(path, "ab")).aclose()

    async def mkdir(self, permissions: int) -> None:
        with self._inside() as path:
            try:
                await self.filesystem.mkdir(path, permissions)
            except FileExistsError:
                # A server that restarts runs the call twice.
                if not stat.S_ISDIR((await self.filesystem.lstat(path)).st_mode):
                    raise

    async def symlink_to(self, target: str) -> None:
        with self._inside() as path:
            await self.filesystem.symlink(target, path)

    async def chmod(self, permissions: int) -> None:
        with self._inside() as path:
            await self.filesystem.chmod(path, permissions)

    async def rename(self, to: Self) -> None:
        with to._inside() as destination, self._inside() as path:
            await self.filesystem.rename(path, destination)

    async def unlink(self) -> None:
        with self._inside() as path:
            await self.filesystem.unlink(path)

    def _can_copy_from(self, source: "RemotePlace") -> bool:
        versions = {self.filesystem.version, source.filesystem.version}
        same_server = (self.host, self.port) == (source.host, source.port)
        return same_server and versions == {"4.2"} and not self.copier.was_refused

    async def _open(self, mode: str, permissions: int = 0) -> Handle:
        with self._inside() as path:
            root = self.session.client.root
            handle, _ = await open_node(
                self.session, root, os.fsencode(path), Mode.parse(mode), permissions
            )
        return handle

    @contextmanager
    def _inside(self) -> Iterator[str]:
        """Yield the path from the export, and label any error."""
        with naming(self.label):
            yield os.fsdecode(path_below_export(self.session.client, os.fsencode(self.path)))

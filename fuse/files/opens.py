"""The table of open files."""

import errno
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ulps.nfs.client import Client
from ulps.nfs.writeback import Writeback
from ulps.rpc.credentials import Credentials

from ..readahead import ReadAhead
from .contents import Contents, OpenFile
from .hidden import HiddenNames
from .inodes import Inode

log = logging.getLogger(__name__)

LINGER_SECONDS = 0.05
"""How long a small write waits for the next, or for `close`."""


class OpenFiles:
    def __init__(self, client: Client, nursery: trio.Nursery) -> None:
        self.hidden = HiddenNames(client)
        self._client = client
        self._nursery = nursery
        self._writeback = Writeback(client, nursery, LINGER_SECONDS)
        self._read_ahead = ReadAhead(nursery)
        self._numbers = itertools.count(1)
        self._files: dict[int, OpenFile] = {}
        self._contents: dict[Inode, Contents] = {}
        self._losing_name: dict[Inode, trio.Event] = {}

    def __getitem__(self, number: int) -> OpenFile:
        return self._files[number]

    def contents(self, inode: Inode) -> Contents | None:
        return self._contents.get(inode)

    def is_open(self, inode: Inode) -> bool:
        return inode in self._contents and bool(self._contents[inode].opens)

    def is_written_by(self, inode: Inode, uid: int) -> bool:
        opens = self._contents[inode].opens if inode in self._contents else ()
        return any(file.writable and file.who.uid == uid for file in opens)

    async def open(self, inode: Inode, who: Credentials, flags: int) -> int:
        await self._wait_for_names(inode)
        contents = self._contents.get(inode)
        if contents is None:
            contents = self._contents[inode] = Contents(inode, self._writeback)
        number = next(self._numbers)
        file = self._files[number] = OpenFile(contents, who, flags, self._client, self._read_ahead)
        contents.opens.add(file)
        contents.users += 1
        return number

    async def close(self, number: int) -> None:
        file = self._files.pop(number)
        contents, inode = file.contents, file.contents.inode
        file.stop_reading()
        contents.opens.remove(file)
        hidden = [] if contents.opens else self.hidden.take(inode)
        if file.writable and not contents.clean:  # written through a mapping, after `close`
            try:
                await file.sync()
            except OSError as error:
                if error.errno != errno.ESTALE:
                    log.warning("writes to inode %d were lost: %s", inode.number, error.strerror)
        contents.users -= 1
        if not contents.users:
            contents.discard()
            del self._contents[inode]
        await self.hidden.remove(hidden)

    def close_later(self, number: int) -> None:
        """For a caller that cannot wait."""
        self._nursery.start_soon(self.close, number)

    @asynccontextmanager
    async def unnaming(self, inode: Inode | None) -> AsyncIterator[Inode | None]:
        """Hold back new opens while `inode` loses a name, and yield it if it is open."""
        if inode is None:
            yield None
            return
        await self._wait_for_names(inode)
        done = self._losing_name[inode] = trio.Event()
        try:
            yield inode if self.is_open(inode) else None
        finally:
            del self._losing_name[inode]
            done.set()
            inode.expire()
        if not self.is_open(inode):  # it may have been closed meanwhile
            await self.hidden.remove(self.hidden.take(inode))

    async def finish(self) -> None:
        async with trio.open_nursery() as nursery:
            for contents in self._contents.values():
                nursery.start_soon(contents.commit)
        await self.hidden.remove_all()
        failures = [file.failure for file in self._files.values() if file.failure]
        if failures:
            reason = failures[0].strerror
            raise OSError(
                failures[0].errno,
                f"writes were lost ({reason}); check the files that were still open",
            )

    async def _wait_for_names(self, inode: Inode) -> None:
        while inode in self._losing_name:
            await self._losing_name[inode].wait()

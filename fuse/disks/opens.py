"""The opens of the disk, and which of them has yet to hear of a failed write."""

import errno
import itertools
import logging
import os
from dataclasses import dataclass

import trio

from ulps import Disk

from ..handlers import refusal
from ..readahead import ReadAhead, Stream
from .writebehind import BufferedDisk

log = logging.getLogger(__name__)


@dataclass
class _Open:
    writable: bool
    direct: bool
    stream: Stream
    failure: OSError | None = None
    """It lasts until a sync has reported it."""


class OpenDisks:
    def __init__(self, disk: Disk, nursery: trio.Nursery) -> None:
        self._disk = BufferedDisk(disk, nursery, self._note_failure)
        self._read_ahead = ReadAhead(nursery)
        self._opens: dict[int, _Open] = {}
        self._numbers = itertools.count(1)
        self._unreported: OSError | None = None
        """A failure that no sync has reported, even if its writer has gone."""

    def open(self, *, writable: bool, flags: int) -> int:
        number = next(self._numbers)
        stream = Stream(self._read_ahead, self._disk)
        self._opens[number] = _Open(writable, bool(flags & os.O_DIRECT), stream)
        return number

    async def read(self, number: int, offset: int, count: int) -> bytes | memoryview:
        file = self._opens[number]
        return await (self._disk.read_exactly if file.direct else file.stream.read)(offset, count)

    async def write(self, number: int, offset: int, data: bytes) -> int:
        """As on a block device, a write across the end is short."""
        file = self._opens[number]
        if offset >= self._disk.size:
            raise refusal(errno.ENOSPC)
        data = data[: self._disk.size - offset]
        if file.failure is None:
            done = await self._disk.write(offset, data)
            if file.direct:
                await done.wait()
        if file.failure is not None:
            raise file.failure.with_traceback(None)
        return len(data)

    async def sync(self, number: int) -> None:
        await self._disk.flush()
        self._report(self._opens[number])

    async def close(self, number: int) -> None:
        """One descriptor of several, perhaps."""
        if self._opens[number].writable:
            await self._disk.flush_if_written()
            self._report(self._opens[number])

    def release(self, number: int) -> None:
        self._opens.pop(number).stream.clear()

    async def finish(self) -> None:
        await self._disk.flush_if_written()
        if failure := self._unreported:
            message = f"writes to the disk were lost ({failure.strerror}); check its contents"
            raise OSError(failure.errno, message)

    def _note_failure(self, error: OSError) -> None:
        if self._unreported is None:
            log.warning("writing to the disk failed: %s", error.strerror)
            self._unreported = error
        for file in self._opens.values():
            if file.writable:
                file.failure = file.failure or error

    def _report(self, file: _Open) -> None:
        failure, file.failure = file.failure or self._unreported, None
        if file.writable:
            self._unreported = None
        if failure is not None:
            raise failure.with_traceback(None)

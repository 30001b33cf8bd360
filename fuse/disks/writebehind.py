"""A disk whose writes return before the target has them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from ulps import Disk

MAX_WRITES = 32
"""Under way at once. Each holds up to 1 MiB."""


@dataclass(eq=False)
class _Write:
    start: int
    end: int
    done: trio.Event = field(default_factory=trio.Event)


class BufferedDisk:
    """SCSI runs commands in any order, so each waits here for the writes that it overlaps."""

    def __init__(
        self, disk: Disk, nursery: trio.Nursery, on_failure: Callable[[OSError], None]
    ) -> None:
        """`on_failure` hears of each write or flush that fails."""
        self.edition = 0
        self._disk = disk
        self._nursery = nursery
        self._on_failure = on_failure
        self._slots = trio.Semaphore(MAX_WRITES)
        self._writes: set[_Write] = set()
        self._flushed_edition = 0

    @property
    def size(self) -> int:
        return self._disk.size

    async def read_exactly(self, offset: int, count: int) -> bytes:
        await _wait_for(self._overlapping(offset, offset + count))
        count = min(count, self.size - offset)
        return await self._disk.pread(count, offset) if count > 0 else b""

    async def write(self, offset: int, data: bytes) -> trio.Event:
        """Start a write, and return the event of its end."""
        await self._slots.acquire()
        write = _Write(offset, offset + len(data))
        self._nursery.start_soon(self._send, write, data, self._overlapping(write.start, write.end))
        self._writes.add(write)
        self.edition += 1
        return write.done

    async def flush(self) -> None:
        edition = self.edition
        await _wait_for(list(self._writes))
        try:
            await self._disk.flush()
        except OSError as error:
            self._on_failure(error)
        else:
            self._flushed_edition = max(self._flushed_edition, edition)

    async def flush_if_written(self) -> None:
        if self._flushed_edition != self.edition:
            await self.flush()

    def _overlapping(self, start: int, end: int) -> list[_Write]:
        return [write for write in self._writes if write.start < end and start < write.end]

    async def _send(self, write: _Write, data: bytes, earlier: list[_Write]) -> None:
        await _wait_for(earlier)
        try:
            await self._disk.pwrite(data, write.start)
        except OSError as error:
            self._on_failure(error)
        self._writes.remove(write)
        self._slots.release()
        write.done.set()


async def _wait_for(writes: list[_Write]) -> None:
    for write in writes:
        await write.done.wait()

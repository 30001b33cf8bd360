"""Keeps several reads or writes in flight, for anything that has `pread` or `pwrite`."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import asynccontextmanager
from typing import TypeAlias, TypeVar

import trio

from rdma.nurseries import open_background_nursery

MAX_OFFSET = (1 << 63) - 1
DEPTH = 8

Pread: TypeAlias = Callable[[int, int], Awaitable[bytes]]
"""Takes a count and an offset, and comes back short only at the end."""
Consumer: TypeAlias = Callable[[bytes], Awaitable[object]]
Piece = TypeVar("Piece", bound=Sized)


class Collector(list[bytes]):
    """A `Consumer` that keeps everything."""

    async def __call__(self, data: bytes) -> None:
        self.append(data)


class _Read:
    """A read that is ahead of its consumer. If it fails, the failure waits its turn too."""

    def __init__(self, count: int, offset: int) -> None:
        self.count, self.offset = count, offset
        self._done = trio.Event()
        self._outcome: bytes | OSError = b""

    async def run(self, pread: Pread) -> None:
        try:
            self._outcome = await pread(self.count, self.offset)
        except OSError as error:
            self._outcome = error
        self._done.set()

    async def result(self) -> bytes:
        await self._done.wait()
        if isinstance(self._outcome, OSError):
            raise self._outcome
        return self._outcome


async def read_ahead(pread: Pread, consume: Consumer, *, offset: int, count: int, step: int) -> int:
    """Pass up to `count` bytes to `consume`, in order, and return how many there were."""
    if count <= step:
        data = await pread(count, offset)
        await consume(data)
        return len(data)
    ahead: deque[_Read] = deque()
    requested = length = 0
    async with open_background_nursery() as nursery:
        while length < count:
            while requested < count and len(ahead) < DEPTH:
                read = _Read(min(step, count - requested), offset + requested)
                nursery.start_soon(read.run, pread)
                ahead.append(read)
                requested += read.count
            read = ahead.popleft()
            data = await read.result()
            await consume(data)
            length += len(data)
            if len(data) < read.count:
                break
    return length


async def read_to_end(
    pread: Pread, consume: Consumer, *, offset: int = 0, size: int, step: int
) -> None:
    """Like `read_ahead`, to the end. The file's last known `size` saves reads beyond it."""
    # The extra byte arrives only if the file has grown.
    count = min(max(size - offset, 0) + 1, MAX_OFFSET - offset)
    if await read_ahead(pread, consume, offset=offset, count=count, step=step) == count:
        offset += count
        await read_ahead(pread, consume, offset=offset, count=MAX_OFFSET - offset, step=step)


@asynccontextmanager
async def write_behind(
    pwrite: Callable[[Piece, int], Awaitable[object]],
) -> AsyncIterator[Callable[[Piece], Awaitable[object]]]:
    """Yield a `Consumer` that writes from offset 0 on. Leaving the block waits for the writes."""
    slots = trio.Semaphore(DEPTH)
    failures: list[OSError] = []
    length = 0

    async def write(data: Piece, offset: int) -> None:
        try:
            await pwrite(data, offset)
        except OSError as error:
            failures.append(error)
        slots.release()

    async def take_slot() -> None:
        await slots.acquire()
        if failures:
            raise failures[0]

    async def consume(data: Piece) -> None:
        nonlocal length
        await take_slot()
        nursery.start_soon(write, data, length)
        length += len(data)

    async with open_background_nursery() as nursery:
        yield consume
        for _ in range(DEPTH):
            await take_slot()

"""Reads of any length, with several READs in flight when one is not enough."""

import errno
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from rdma.nurseries import open_background_nursery

from ..rpc.credentials import Credentials
from .client import Client
from .model import Handle

MAX_OFFSET = (1 << 63) - 1
READS_IN_FLIGHT = 8

Consumer: TypeAlias = Callable[[bytes], Awaitable[object]]


async def read_range(
    client: Client, who: Credentials, handle: Handle, offset: int, count: int
) -> bytes:
    """Read `count` bytes. Fewer come back only at the end of the file."""
    if count > client.limits.max_read:
        return await _read_pipelined(client, who, handle, offset, count)
    data, at_end = await client.read(who, handle, offset, count)
    if at_end or len(data) == count:
        return data
    whole = bytearray(data)
    while not at_end and len(whole) < count:
        if not data:
            raise OSError(errno.EIO, "the server sent no data before the file's end; see its log")
        data, at_end = await client.read(who, handle, offset + len(whole), count - len(whole))
        whole += data
    return bytes(whole)


async def read_to_end(
    client: Client, who: Credentials, handle: Handle, offset: int, size: int, consume: Consumer
) -> None:
    """Pass the rest of a file to `consume`, in order. Its last known `size` saves idle READs."""
    # The extra byte arrives only if the file has grown.
    count = min(max(size - offset, 0) + 1, MAX_OFFSET - offset)
    if count > client.limits.max_read:
        length = await _stream(client, who, handle, offset, count, consume)
    else:
        data = await read_range(client, who, handle, offset, count)
        await consume(data)
        length = len(data)
    if length == count:
        await _stream(client, who, handle, offset + count, MAX_OFFSET - offset - count, consume)


class Collector(list[bytes]):
    """A `Consumer` that keeps everything."""

    async def __call__(self, data: bytes) -> None:
        self.append(data)


class _Read:
    """One READ that is ahead of its consumer. Its failure waits its turn, too."""

    def __init__(self, offset: int, count: int) -> None:
        self.offset, self.count = offset, count
        self._done = trio.Event()
        self._outcome: bytes | OSError = b""

    async def run(self, client: Client, who: Credentials, handle: Handle) -> None:
        try:
            self._outcome = await read_range(client, who, handle, self.offset, self.count)
        except OSError as error:
            self._outcome = error
        self._done.set()

    async def result(self) -> bytes:
        await self._done.wait()
        if isinstance(self._outcome, OSError):
            raise self._outcome
        return self._outcome


async def _read_pipelined(
    client: Client, who: Credentials, handle: Handle, offset: int, count: int
) -> bytes:
    parts = Collector()
    await _stream(client, who, handle, offset, count, parts)
    return b"".join(parts)


async def _stream(
    client: Client, who: Credentials, handle: Handle, offset: int, count: int, consume: Consumer
) -> int:
    """Pass up to `count` bytes to `consume`, and return how many there were."""
    ahead: deque[_Read] = deque()
    requested = length = 0
    async with open_background_nursery() as nursery:
        while length < count:
            while requested < count and len(ahead) < READS_IN_FLIGHT:
                read = _Read(offset + requested, min(client.limits.max_read, count - requested))
                nursery.start_soon(read.run, client, who, handle)
                ahead.append(read)
                requested += read.count
            read = ahead.popleft()
            data = await read.result()
            await consume(data)
            length += len(data)
            if len(data) < read.count:
                break
    return length

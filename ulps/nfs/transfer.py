"""Reads of any length, with several READs in flight when one is not enough."""

import errno

from ..pipeline import Collector, read_ahead
from ..rpc.credentials import Credentials
from .client import Client
from .model import Handle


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


async def _read_pipelined(
    client: Client, who: Credentials, handle: Handle, offset: int, count: int
) -> bytes:
    parts = Collector()
    await read_ahead(
        lambda length, start: read_range(client, who, handle, start, length),
        parts,
        offset=offset,
        count=count,
        step=client.limits.max_read,
    )
    return b"".join(parts)

"""A disk that tells what is stable from what is only written."""

from functools import partial

import trio

from tests.support.transports import address_of, disk_url
from ulps.targets import BackingStore, serve_disks

NAME = "iqn.2026-12.test:volatile"


class VolatileStore(BackingStore):
    def __init__(self, size):
        self.size = size
        self.cached = bytearray(size)
        self.stable = bytes(size)
        self.flush_error = None

    async def read(self, offset, buffer):
        buffer[:] = self.cached[offset : offset + len(buffer)]

    async def write(self, offset, data):
        if data[:4] == b"slow":  # lets a later write overtake it, if one has been sent
            await trio.sleep(0.05)
        self.cached[offset : offset + len(data)] = data

    async def flush(self):
        error, self.flush_error = self.flush_error, None  # once, so that the server can stop
        if error:
            raise error
        self.stable = bytes(self.cached)

    async def serve(self, nursery, transport):
        """Return its URL."""
        server = await nursery.start(
            partial(serve_disks, self, listen="127.0.0.1:0", device=transport, iqn=NAME)
        )
        return disk_url(transport, address_of(server.urls[0]), NAME)

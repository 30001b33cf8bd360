from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from tests.nfs.v4.client_meddling import install_meddler
from tests.nfs.v4.speaking import connect
from tests.support.transports import address_of
from ulps.targets import serve_directory


class Bench:
    """Serves `export` in this process, and connects to it. Blocks last until the test ends."""

    def __init__(self, nursery, export, state_dir):
        self._nursery, self._export, self.state_dir = nursery, export, state_dir
        self.address = "127.0.0.1:0"
        self._stop_server = None

    async def hold(self, manager):
        """Enter `manager`, and return its value and an async function that leaves it."""
        scope, ended = trio.CancelScope(), trio.Event()

        async def run(task_status):
            with scope:
                async with manager as value:
                    task_status.started(value)
                    await trio.sleep_forever()
            ended.set()

        async def leave():
            scope.cancel()
            await ended.wait()

        return await self._nursery.start(run), leave

    @asynccontextmanager
    async def _serving(self, options):
        serve = partial(serve_directory, listen=self.address, device="tcp", **options)
        async with trio.open_nursery() as nursery:
            yield await nursery.start(serve, self._export)

    async def serve(self, **options):
        """Start the server with these keywords, or restart it on the same port."""
        if self._stop_server:
            await self._stop_server()
        options = {"no_root_squash": True, "state_dir": self.state_dir, **options}
        server, self._stop_server = await self.hold(self._serving(options))
        self.address = address_of(server.urls[0])

    async def stranger(self, name=None):
        """A `Speaker` on a connection of its own, with no session."""
        if not self._stop_server:
            await self.serve()
        speaker, speaker_leaves = await self.hold(connect(self.address, name))
        speaker.hang_up = speaker_leaves
        return speaker

    async def client(self, name=None, **options):
        return await (await self.stranger(name)).begin(**options)


@pytest.fixture
async def bench(nursery, export, tmp_path):
    return Bench(nursery, export, tmp_path / "state")


@pytest.fixture
async def speaker(bench):
    """A client with a session, on a server of `export` that does not squash root."""
    return await bench.client()


@pytest.fixture
def meddler(monkeypatch):
    """Sees, and may answer, the requests of every version 4 client in this process."""
    return install_meddler(monkeypatch)

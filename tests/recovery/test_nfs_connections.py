"""Connections that fall silent, and what is left on those that are given up."""

from contextlib import suppress

import trio

from tests.rpc.conftest import ECHO, GATED_OVERWRITE, Parcel, echo_server
from ulps.reconnecting import Link
from ulps.retries import Retries
from ulps.rpc.client import open_rpc_client
from ulps.rpc.credentials import NOBODY

SMALL = Parcel(b"", b"", 0)


class DeadLink(Link):
    def __init__(self):
        self.calls = []
        self.closed = trio.Event()

    def submit(self, call):
        self.calls.append(call)

    async def run(self):
        await self.closed.wait()

    def close(self):
        self.closed.set()


async def test_silent_peer_is_found_though_every_caller_gives_up(autojump_clock):
    links = []

    async def connect():
        links.append(DeadLink())
        return links[-1]

    async with open_rpc_client(connect, "nobody", 60) as rpc:
        while len(links) < 2:
            assert trio.current_time() < 40
            with trio.move_on_after(0.5):
                await rpc.call(ECHO, NOBODY, SMALL)


async def test_soft_call_is_retried_with_linear_backoff(autojump_clock, monkeypatch):
    async def never_ping(rpc):
        await trio.sleep_forever()

    monkeypatch.setattr("ulps.rpc.client.RpcClient.keep_alive", never_ping)
    times = []

    async def connect():
        times.append(round(trio.current_time()))
        return DeadLink()

    async with open_rpc_client(connect, "nobody", 60, Retries(10, 2)) as rpc:
        try:
            await rpc.call(ECHO, NOBODY, SMALL)
        except TimeoutError:
            times.append(round(trio.current_time()))
    assert times == [0, 10, 30, 60]


async def test_write_left_on_an_old_connection_does_not_run(nursery, transport):
    async with echo_server(nursery, transport) as server:
        server.gate.set()
        old, lost = await server.connect(), DeadLink()
        lost.submit = lambda call: (lost.calls.append(call), lost.close())
        links = [lost]

        async def connect():
            return links.pop() if links else await server.connect()

        async with open_rpc_client(connect, "the server", 30) as rpc:
            await rpc.call(GATED_OVERWRITE, NOBODY, None)
            old.submit(*lost.calls)
            with trio.fail_after(30), suppress(OSError):
                await old.run()  # until the server hangs up
            old.close()
        assert server.count == 1

"""The listeners that every protocol's server shares."""

from contextlib import asynccontextmanager

import pytest
import trio

import rdma
from rdma import Address
from ulps.targets import dispatching, listening


async def echo(connection):
    stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
    async for data in stream:
        if data == b"fault":
            raise RuntimeError("a fault in the handler")
        await stream.send_all(data)


async def turn_down(request):
    await request.reject(b"reached the handler")


@asynccontextmanager
async def listener(transports=("iwarp", "tcp"), serve_request=turn_down):
    addresses = [[Address("127.0.0.1", 0)]]
    handlers = dispatching.Handlers(echo, serve_request, unserved_stream=echo)
    async with listening.open_listeners(addresses, transports, handlers) as endpoints:
        (address,) = {endpoint.address for endpoint in endpoints}
        yield address


async def exchange(stream, data):
    await stream.send_all(data)
    try:
        return await stream.receive_some()
    except trio.BrokenResourceError:
        return b""


async def reason_for_rejection(open_device, address):
    async with open_device("iwarp") as device:
        domain = device.create_protection_domain()
        with pytest.raises(rdma.RejectedError) as caught:
            await rdma.connect(domain.create_queue_pair(device.create_completion_queue()), *address)
    return caught.value.private_data


async def test_one_port_serves_tcp_and_rdma():
    async with listener() as address, await trio.open_tcp_stream(*address) as stream:
        assert await exchange(stream, b"x") == b"x"
        assert await reason_for_rejection(rdma.open_device, address) == b"reached the handler"


async def test_rdma_client_is_told_what_the_port_serves():
    async with listener(["tcp"]) as address:
        assert await reason_for_rejection(rdma.open_device, address) == b"this port serves only tcp"


async def test_request_whose_handler_fails_is_rejected():
    async def fail(_):
        raise RuntimeError("a fault in the handler")

    async with listener(serve_request=fail) as address:
        assert await reason_for_rejection(rdma.open_device, address) == b"the server failed"


class SeparateDevice(rdma.Device):
    """iWARP, as a device that cannot share a TCP port."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def create_protection_domain(self):
        return self.inner.create_protection_domain()

    async def _connect(self, queue_pair, peer, private_data):
        return await rdma.connect(queue_pair, *peer, private_data=private_data)

    async def _listen(self, address):
        return await rdma.listen(self.inner, *address)


async def test_other_devices_listen_by_themselves(monkeypatch):
    open_device = rdma.open_device

    @asynccontextmanager
    async def open_separate(_):
        async with open_device("iwarp") as inner:
            yield SeparateDevice(inner)

    monkeypatch.setattr(rdma, "open_device", open_separate)
    async with listener(["iwarp"]) as address:
        assert await reason_for_rejection(open_device, address) == b"reached the handler"


async def test_start_that_resembles_a_greeting_reaches_the_stream_handler_whole():
    async with listener() as address, await trio.open_tcp_stream(*address) as stream:
        await stream.send_all(b"MPA ")
        async with await trio.open_tcp_stream(*address) as other:
            assert await exchange(other, b"x") == b"x"
        assert await exchange(stream, b"not") == b"MPA not"


@pytest.mark.parametrize("start", [b"", b"MPA ID"])
async def test_connection_that_shows_no_transport_is_closed(start, monkeypatch):
    monkeypatch.setattr(dispatching, "GREETING_SECONDS", 0.05)
    async with listener() as address, await trio.open_tcp_stream(*address) as stream:
        assert await exchange(stream, start) == b""


async def test_fault_in_a_handler_ends_only_its_connection(caplog):
    async with (
        listener() as address,
        await trio.open_tcp_stream(*address) as healthy,
        await trio.open_tcp_stream(*address) as faulty,
    ):
        assert await exchange(faulty, b"fault") == b""
        assert await exchange(healthy, b"x") == b"x"
    assert "a fault in the handler" in caplog.text


async def test_connections_beyond_the_limit_are_closed(monkeypatch):
    monkeypatch.setattr(dispatching, "MAX_CONNECTIONS", 1)
    async with listener() as address, await trio.open_tcp_stream(*address) as first:
        assert await exchange(first, b"x") == b"x"
        async with await trio.open_tcp_stream(*address) as second:
            assert await exchange(second, b"x") == b""
        assert await exchange(first, b"fault") == b""
        async with await trio.open_tcp_stream(*address) as third:
            assert await exchange(third, b"x") == b"x"

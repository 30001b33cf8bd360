"""UDP port 4791, which one program on an address can own."""

import errno
import socket

import pytest
import trio

import rdma
from tests.rdma.pairs import DatagramEnd, End, exercise, join
from tests.support.namespaces import ip, private_network
from tests.support.requirements import require_programs, require_root

NEAR, FAR = "10.9.0.1", "10.9.0.2"


@pytest.fixture
def busy_port():
    require_root()
    require_programs("ip")
    with private_network(), socket.socket(type=socket.SOCK_DGRAM) as owner:
        for host in (NEAR, FAR):
            ip("address", "add", host, "dev", "lo")
        ip("route", "replace", "local", FAR, "dev", "lo", "src", NEAR, "table", "local")
        owner.bind((NEAR, 4791))
        yield owner


async def test_a_client_explains_a_busy_port_and_may_try_again(busy_port):
    async with rdma.open_device("roce", direct=False) as near, rdma.open_device("roce") as far:
        client, server = End(near), End(far)
        with pytest.raises(OSError, match=f"UDP {NEAR}:4791 is in use.*another address") as caught:
            await rdma.connect(client.queue_pair, FAR, 7)
        assert caught.value.errno == errno.EADDRINUSE
        with pytest.raises(OSError, match="4791 is in use"):
            await DatagramEnd(near).queue_pair.resolve(FAR, 7)
        busy_port.close()
        await exercise(*await join(client, server, FAR), 10_000)


async def test_the_direct_port_serves_all_the_same(busy_port, caplog):
    async with rdma.open_device("roce") as near, rdma.open_device("roce") as far:
        for host in (NEAR, FAR):
            await exercise(*await join(End(near), End(far), host), 10_000)
    (warning,) = caplog.messages
    assert warning.startswith(f"only ulps can connect to {NEAR}:")
    assert "4791 is in use" in warning


async def test_a_service_on_every_address_shares_the_port_that_another_holds(busy_port, caplog):
    busy_port.close()
    async with rdma.open_device("roce", direct=False) as near, rdma.open_device("roce") as far:
        await rdma.listen(far, FAR, 7)
        listener, client, server = await rdma.listen(far, "0.0.0.0", 8), End(near), End(far)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(rdma.connect, client.queue_pair, FAR, 8)
            await (await listener.next_request()).accept(server.queue_pair)
        await exercise(client, server, 10_000)
    (warning,) = caplog.messages
    assert warning.startswith(f"standard RoCE peers reach 0.0.0.0:8 only at {FAR},")

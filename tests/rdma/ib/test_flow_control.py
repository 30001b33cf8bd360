"""Real sockets: no sender overruns a receiver's buffer, and unequal ends settle on their terms."""

import errno
import itertools
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import trio

import rdma
from rdma.ib import wire
from rdma.ib.roce import sockets
from tests.rdma.pairs import EVERY_RIGHT, End, exercise, join, pattern

DEFAULT_RMEM_MAX = 212992
SIZE = 2 << 20


def open_roce(**options):
    return rdma.open_device("roce", **{"buffer_size": DEFAULT_RMEM_MAX} | options)


def open_sockets():
    names = (link.resolve().name for link in Path("/proc/self/fd").iterdir())
    return {name for name in names if name.startswith("socket:")}


def kernel_drops():
    """The packets that have found one of this process's open UDP sockets full."""
    ours = open_sockets()
    tables = [Path("/proc/net", name).read_text().splitlines()[1:] for name in ("udp", "udp6")]
    rows = [line.split() for line in itertools.chain(*tables)]
    drops = [int(row[-1]) for row in rows if f"socket:[{row[9]}]" in ours]
    assert drops
    return sum(drops)


@pytest.fixture(params=["batched", "one by one"])
def segmentation(request, monkeypatch):
    """A packet that comes alone, as from a network card, costs the kernel most."""
    if request.param == "one by one":
        monkeypatch.setattr(sockets, "UDP_SEGMENT", 0x7FFF)  # as on a kernel without it


async def connect_clients(stack, count, host="127.0.0.1", listen_host=None, **server_options):
    """Pairs of a client on a device of its own, and its end at one listener."""
    server = await stack.enter_async_context(open_roce(**server_options))
    listener = await stack.enter_async_context(await rdma.listen(server, listen_host or host, 0))
    pairs = []
    for _ in range(count):
        client, served = End(await stack.enter_async_context(open_roce())), End(server)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rdma.connect, client.queue_pair, host, listener.address.port)
            await (await listener.next_request()).accept(served.queue_pair)
        pairs.append((client, served))
    return listener.address, pairs


async def flood(pairs):
    """Every end writes and reads at once. They share a thread, so none receives meanwhile."""
    data, sinks = pattern(SIZE), []
    directions = [*pairs, *(pair[::-1] for pair in pairs)]
    for end, peer in directions:
        sinks += (written := bytearray(SIZE), read := bytearray(SIZE))
        source = peer.domain.register(data, rdma.Access.REMOTE_READ)
        target = peer.domain.register(written, EVERY_RIGHT)
        if (end, peer) in pairs:  # so that requests and responses head for the server together
            end.queue_pair.post_write(data, target.key, target.address)
            end.queue_pair.post_read(read, source.key, source.address)
        else:
            end.queue_pair.post_read(read, source.key, source.address)
            end.queue_pair.post_write(data, target.key, target.address)
    for end, _ in directions * 2:
        await end.sent()
    assert all(sink == data for sink in sinks)


@pytest.mark.parametrize("mtu", wire.MTUS)
async def test_one_peer_never_fills_the_buffer(segmentation, mtu):
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 1, mtu=mtu)
        await flood(pairs)
        assert kernel_drops() == 0


async def test_the_smaller_buffer_sets_the_window(segmentation):
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 1, buffer_size=DEFAULT_RMEM_MAX // 4)
        await flood(pairs)
        assert kernel_drops() == 0


@pytest.mark.parametrize(
    ("host", "listen_host"), [("127.0.0.1", None), ("127.0.0.2", "0.0.0.0"), ("::1", None)]
)
async def test_many_peers_never_fill_the_buffer(segmentation, host, listen_host):
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 10, host, listen_host)
        await flood(pairs)
        assert kernel_drops() == 0


async def test_a_port_with_many_peers_is_exclusive_and_then_free():
    with socket.socket(type=socket.SOCK_DGRAM) as rival:
        async with AsyncExitStack() as stack:
            address, _ = await connect_clients(stack, 3)
            with pytest.raises(OSError, match="in use"):
                rival.bind((address.host, address.port))
        rival.bind((address.host, address.port))


async def test_peers_that_leave_give_back_their_sockets_and_disturb_no_other():
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 4)
        before = len(open_sockets())
        for client, served in pairs[1:3]:
            await client.queue_pair.disconnect()
            await served.queue_pair.wait_closed()
        await flood(pairs[::3])
        while len(open_sockets()) > before - 4:  # noqa: ASYNC110 - closing raises no event
            await trio.sleep(0.01)


async def test_peers_share_a_buffer_if_no_more_sockets_can_be_had(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(sockets.RoceSocket, "_open_lane", refuse)
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 3)
        await flood(pairs)
        assert pairs[0][1].device.counters()["shared_buffers"] == 2


@pytest.mark.parametrize("which", [0, 1])
async def test_a_closed_port_ends_only_its_own_connection(which):
    async with AsyncExitStack() as stack:
        _, pairs = await connect_clients(stack, 2)
        client, served = pairs.pop(which)
        client.device.close_sockets()
        served.queue_pair.post_send(b"anyone there?")
        assert (await served.failure()).errno != errno.ETIMEDOUT
        await flood(pairs)


async def test_a_send_is_delivered_to_a_receive_that_comes_late():
    async with open_roce() as device:
        sender, receiver = await join(End(device), End(device))
        sender.queue_pair.post_send(pattern(10_000))
        await trio.sleep(0.2)
        assert sender.sends.poll() == []
        receiver.queue_pair.post_receive(sink := bytearray(10_000))
        await receiver.received()
        await sender.sent()
        assert sink == pattern(10_000)


@pytest.mark.parametrize(("near", "far"), list(itertools.product(wire.MTUS, repeat=2)))
async def test_ends_with_different_mtus_use_the_smaller(near, far, monkeypatch):
    used, send = set(), sockets.RocePath.send

    def watched(path, trains, mtu):
        used.update(mtu for train in trains if train[0] & wire.SERVICE_MASK == wire.RC)
        send(path, trains, mtu)

    monkeypatch.setattr(sockets.RocePath, "send", watched)
    async with open_roce(mtu=near) as first, open_roce(mtu=far) as second:
        pair = await join(End(first), End(second))
        for mtu in (near, far):
            for size in (0, 1, mtu - 1, mtu, mtu + 1, 3 * mtu + 3):
                await exercise(*pair, size)
                await exercise(*pair[::-1], size)
    assert used == {min(near, far)}

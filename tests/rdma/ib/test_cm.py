"""The connection manager, when its messages are lost, repeated or stale."""

import errno
import math

import pytest
import trio

import rdma
from rdma import QueuePairState
from rdma.ib.cm import passive, wire
from rdma.ib.cm.wire import Reason
from tests.rdma.ib.cabling import HANDSHAKE_TIMEOUT, SERVER, cabled_devices
from tests.rdma.pairs import DatagramEnd, End, exercise

LONG_AFTER = 200
"""Seconds in which every retry has run out."""


async def serve(device, nursery, *, delay=0, rejects=False):
    """Answer every request. Return a list that gets an end for each."""
    listener, ends = await rdma.listen(device, *SERVER), []

    async def answer():
        while True:
            try:
                request = await listener.next_request()
            except trio.ClosedResourceError:
                return
            ends.append(end := End(device))
            await trio.sleep(delay)
            await (request.reject(b"no") if rejects else request.accept(end.queue_pair, b"yes"))

    nursery.start_soon(answer)
    return ends


async def connect(device):
    end = End(device)
    assert (await rdma.connect(end.queue_pair, *SERVER)).rstrip(b"\0") == b"yes"
    return end


async def connection(devices, nursery, **manner):
    near, far = devices
    servers = await serve(far, nursery, **manner)
    client = await connect(near)
    await trio.sleep(LONG_AFTER)
    (server,) = servers
    return client, server, servers


async def check_nothing_is_left(devices):
    await trio.sleep(LONG_AFTER)
    assert [device.holds_nothing() for device in devices] == [True, True]


def sender_of(kind, devices):
    return devices[kind in (wire.Reply, wire.Disconnected, wire.ServiceReply)]


def reasons(device):
    return [rejection.reason for rejection in device.said(wire.Rejection)]


LIFE = [wire.Request, wire.Reply, wire.Ready, wire.Disconnect, wire.Disconnected]


async def test_a_good_wire_carries_each_message_once(autojump_clock, devices, nursery):
    client, _, _ = await connection(devices, nursery)
    await client.queue_pair.disconnect()
    await check_nothing_is_left(devices)
    assert [[each.attribute for each in device.mads()] for device in devices] == [
        [0x10, 0x14, 0x15],
        [0x13, 0x16],
    ]


@pytest.mark.parametrize("kind", LIFE)
async def test_a_lost_message_is_sent_again(autojump_clock, devices, nursery, kind):
    sender = sender_of(kind, devices)
    sender.lose(kind, 2)
    client, server, _ = await connection(devices, nursery)
    await exercise(client, server, 100)
    await client.queue_pair.disconnect()
    assert await server.failure() is None
    await check_nothing_is_left(devices)
    assert len(sender.said(kind)) >= 3


@pytest.mark.parametrize("kind", LIFE[:3])
async def test_a_late_copy_leaves_the_connection_alone(autojump_clock, devices, nursery, kind):
    client, server, servers = await connection(devices, nursery)
    sender_of(kind, devices).repeat(kind)
    await trio.sleep(LONG_AFTER)
    await exercise(client, server, 100)
    assert servers == [server]


@pytest.mark.parametrize("kind", LIFE)
async def test_a_stale_message_neither_revives_a_connection_nor_harms_the_next(
    autojump_clock, devices, nursery, kind
):
    near, far = devices
    client, _, servers = await connection(devices, nursery)
    await client.queue_pair.disconnect()
    client = await connect(near)
    sender_of(kind, devices).repeat(kind)
    await trio.sleep(LONG_AFTER)
    _, server = servers
    await exercise(client, server, 100)
    assert reasons(far) == [Reason.STALE_CONNECTION] * (kind is wire.Request)
    assert reasons(near) == [Reason.INVALID_COMMUNICATION_ID] * (kind is wire.Reply)


@pytest.mark.parametrize("seed", range(10))
async def test_connections_come_and_go_on_a_bad_wire(autojump_clock, nursery, seed):
    async with cabled_devices(seed=seed, trouble=0.1) as devices:
        servers = await serve(devices[1], nursery)
        for count in range(1, 6):
            client = await connect(devices[0])
            assert len(servers) == count
            await exercise(client, servers[-1], 100)
            await client.queue_pair.disconnect()
            assert await servers[-1].failure() is None
        await check_nothing_is_left(devices)


async def test_an_mra_gains_a_slow_server_time(autojump_clock, devices, nursery):
    devices[1].lose(wire.Receipt, 2)
    client, server, _ = await connection(devices, nursery, delay=4 * HANDSHAKE_TIMEOUT)
    await exercise(client, server, 100)


@pytest.mark.parametrize(("lost", "patience"), [(math.inf, HANDSHAKE_TIMEOUT), (0, 30)])
async def test_a_client_that_tires_of_waiting_withdraws(autojump_clock, devices, lost, patience):
    near, far = devices
    far.lose(wire.Receipt, lost)
    listener, client = await rdma.listen(far, *SERVER), End(near)
    with pytest.raises(TimeoutError, match="no answer"):
        await rdma.connect(client.queue_pair, *SERVER)
    assert trio.current_time() == pytest.approx(patience, abs=1)
    assert client.queue_pair.state is QueuePairState.IDLE
    await check_nothing_is_left(devices)
    assert reasons(near) == [Reason.TIMEOUT]
    with trio.move_on_after(1) as waiting:
        await listener.next_request()
    assert waiting.cancelled_caught


async def test_a_lost_withdrawal_is_made_up_for_when_the_reply_comes(
    autojump_clock, devices, nursery
):
    near, far = devices
    near.lose(wire.Rejection)
    servers = await serve(far, nursery, delay=2)
    with trio.move_on_after(1):
        await connect(near)
    assert "withdrew" in (await servers[0].failure()).strerror
    await check_nothing_is_left(devices)


async def test_a_lost_rejection_is_repeated_without_asking_again(autojump_clock, devices, nursery):
    near, far = devices
    far.lose(wire.Rejection, 2)
    asked = await serve(far, nursery, rejects=True)
    with pytest.raises(rdma.RejectedError, match='"no"'):
        await connect(near)
    assert (len(asked), reasons(far)) == (1, [Reason.CONSUMER] * 3)
    await check_nothing_is_left(devices)


async def test_a_port_without_a_listener_refuses(autojump_clock, devices):
    with pytest.raises(ConnectionRefusedError):
        await connect(devices[0])
    assert reasons(devices[1]) == [8]
    await check_nothing_is_left(devices)


async def test_a_full_listener_refuses(autojump_clock, devices, nursery, monkeypatch):
    near, far = devices
    monkeypatch.setattr(passive, "MAX_WAITING", 1)
    await rdma.listen(far, *SERVER)
    nursery.start_soon(connect, near)
    await trio.sleep(1)
    with pytest.raises(rdma.RdmaError, match="no resources"):
        await connect(near)


async def test_a_connection_that_is_never_confirmed_ends(autojump_clock, devices, nursery):
    devices[0].lose(wire.Ready, math.inf)
    client, server, _ = await connection(devices, nursery)
    assert "never confirmed" in (await server.failure()).strerror
    await client.queue_pair.wait_closed()
    await check_nothing_is_left(devices)


@pytest.mark.parametrize("kind", LIFE[3:])
async def test_a_farewell_that_is_never_answered_ends(autojump_clock, devices, nursery, kind):
    client, server, _ = await connection(devices, nursery)
    sender_of(kind, devices).lose(kind, math.inf)
    await client.queue_pair.disconnect()
    await server.queue_pair.wait_closed()
    await check_nothing_is_left(devices)


async def test_both_ends_may_disconnect_at_once(autojump_clock, devices, nursery):
    client, server, _ = await connection(devices, nursery)
    client.queue_pair.close()
    server.queue_pair.close()
    await check_nothing_is_left(devices)
    assert [len(device.said(wire.Disconnect)) for device in devices] == [1, 1]


@pytest.mark.parametrize("field", wire.Disconnect._fields)
async def test_a_disconnect_must_name_the_connection_exactly(
    autojump_clock, devices, nursery, field
):
    near, far = devices
    client, server, _ = await connection(devices, nursery)
    (reply,) = far.said(wire.Reply)
    right = wire.Disconnect(reply.remote_id, reply.local_id, reply.number)
    near.say(right._replace(**{field: getattr(right, field) ^ 1}))
    await trio.sleep(1)
    await exercise(client, server, 100)
    near.say(right)
    assert await server.failure() is None


async def test_a_new_request_from_a_connected_queue_pair_ends_the_stale_connection(
    autojump_clock, devices, nursery
):
    near, far = devices
    _, server, servers = await connection(devices, nursery)
    (request,) = near.said(wire.Request)
    near.say(request._replace(local_id=request.local_id ^ 1))
    assert "restarted" in (await server.failure()).strerror
    await check_nothing_is_left(devices)
    assert (servers, reasons(far)) == ([server], [Reason.STALE_CONNECTION])


async def test_a_client_that_vanishes_frees_the_server(autojump_clock, devices, nursery):
    near, far = devices
    _, server, _ = await connection(devices, nursery)
    server.queue_pair.post_receive(bytearray(1))
    near.wire.loses = lambda packet: True
    with trio.fail_after(50):
        assert (await server.failure()).errno == errno.ETIMEDOUT
    assert [done.status for done in server.receives.poll()] == [rdma.Status.FLUSHED]
    await check_nothing_is_left(devices)
    assert far.counters()["timeouts"]


@pytest.mark.parametrize(("ours", "theirs", "codes"), [(4096, 512, [5, 2]), (512, 4096, [2])])
async def test_the_smaller_mtu_wins(autojump_clock, devices, nursery, ours, theirs, codes):
    near, far = devices
    near.mtu, far.mtu = ours, theirs
    client, server, _ = await connection(devices, nursery)
    await exercise(client, server, 5000)
    assert [request.mtu_code for request in near.said(wire.Request)] == codes
    for device in devices:
        assert 512 < max(map(len, device.wire.log)) < 600


async def test_a_late_rejection_of_the_larger_mtu_changes_nothing(autojump_clock, devices, nursery):
    near, far = devices
    far.mtu = 512
    client, server, servers = await connection(devices, nursery)
    near.repeat(wire.Request)
    far.repeat(wire.Rejection)
    await trio.sleep(LONG_AFTER)
    await exercise(client, server, 5000)
    assert servers == [server]


@pytest.mark.parametrize("kind", [wire.ServiceRequest, wire.ServiceReply])
async def test_a_lookup_survives_loss_and_late_copies(autojump_clock, devices, kind):
    client, server = map(DatagramEnd, devices)
    sender = sender_of(kind, devices)
    sender.lose(kind, 2)
    await server.queue_pair.bind(*SERVER)
    assert (await client.queue_pair.resolve(*SERVER)).number == server.queue_pair.number
    assert len(sender.said(kind)) == 3
    sender.repeat(kind)
    await check_nothing_is_left(devices)
    assert devices[0].counters() == {"stale_cm_messages": 1}


async def test_a_stale_reply_does_not_answer_the_next_lookup(autojump_clock, devices):
    near, far = devices
    client, old, new = DatagramEnd(near), DatagramEnd(far), DatagramEnd(far)
    await old.queue_pair.bind(*SERVER)
    await client.queue_pair.resolve(*SERVER)
    old.queue_pair.close()
    await new.queue_pair.bind(*SERVER)
    near.lose(wire.ServiceRequest)
    far.repeat(wire.ServiceReply)
    assert (await client.queue_pair.resolve(*SERVER)).number == new.queue_pair.number


async def test_a_lookup_that_is_never_answered_times_out(autojump_clock, devices):
    devices[0].lose(wire.ServiceRequest, math.inf)
    with pytest.raises(TimeoutError, match="no answer"):
        await DatagramEnd(devices[0]).queue_pair.resolve(*SERVER)
    await check_nothing_is_left(devices)


async def test_closing_ends_a_lookup(autojump_clock, devices, nursery):
    devices[0].lose(wire.ServiceRequest, math.inf)
    queue_pair = DatagramEnd(devices[0]).queue_pair

    async def close_soon():
        await trio.sleep(1)
        queue_pair.close()

    nursery.start_soon(close_soon)
    with pytest.raises(rdma.RdmaError, match="was closed while"):
        await queue_pair.resolve(*SERVER)
    await check_nothing_is_left(devices)

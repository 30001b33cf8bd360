"""The InfiniBand transport, on a simulated wire and a simulated clock."""

import errno
import random
import sys

import pytest
import trio

from rdma import Access, Opcode, QueuePairState, Status
from rdma.ib import responder, wire
from rdma.ib.queue_pair import UnreliableQueuePair
from tests.rdma.ib.simulation import simulated_pair
from tests.rdma.pairs import EVERY_RIGHT, Guarded, pattern

WORD_RIGHTS = Access.REMOTE_ATOMIC


def word(buffer):
    return int.from_bytes(buffer, sys.byteorder)


def opcodes(end):
    return [packet[0] for packet in end.wire.log]


async def run_mixed_load(sender, receiver, seed, count):
    """Post every kind of request at once, and check each completion at both ends."""
    generator, post = random.Random(seed), sender.queue_pair
    counter, total = bytearray(8), 0
    atomic = receiver.domain.register(counter, WORD_RIGHTS)
    sends, receives = [], []

    def expect_receive(opcode, data, sink, immediate=None, key=None):
        buffer = sink if opcode is Opcode.RECEIVE else bytearray(0)
        receiver.queue_pair.post_receive(buffer, context=len(receives))
        receives.append((opcode, data, sink, immediate, key))

    for number in range(count):
        data = pattern(generator.choice([0, 1, 255, 256, 257, 771, 5000, 20_000]), number)
        sink, result = bytearray(len(data)), bytearray(8)
        kind = generator.randrange(8)
        region = receiver.domain.register(data if kind == 0 else sink, EVERY_RIGHT if kind else 1)
        target = (region.key, region.address)
        if kind == 0:
            post.post_read(sink, *target, context=number)
        elif kind == 1:
            post.post_write(data, *target, context=number)
        elif kind == 2:
            expect_receive(Opcode.RECEIVE_WRITE, data, sink, immediate=number)
            post.post_write(data, *target, context=number, immediate=number)
        elif kind <= 5:
            immediate, key = number if kind == 4 else None, region.key if kind == 5 else None
            expect_receive(Opcode.RECEIVE, data, sink, immediate, key)
            post.post_send(data, context=number, immediate=immediate, invalidate=key)
        else:
            data, sink, before = total.to_bytes(8, sys.byteorder), result, total
            total += number
            if kind == 6:
                post.post_fetch_add(result, atomic.key, atomic.address, number, context=number)
            else:
                post.post_compare_swap(
                    result, atomic.key, atomic.address, before, total, context=number
                )
        sends.append((data, sink))
    for number, (data, sink) in enumerate(sends):
        assert (await sender.sent()).context == number
        assert sink == data
    for number, (opcode, data, sink, immediate, key) in enumerate(receives):
        done = await receiver.received()
        assert (done.context, done.opcode, done.length) == (number, opcode, len(data))
        assert (done.immediate, done.invalidated_key, sink) == (immediate, key, data)
    await trio.sleep(1)  # for any straggler
    assert word(counter) == total
    assert sender.sends.poll() == receiver.receives.poll() == []


@pytest.mark.parametrize("seed", range(15))
async def test_loss_duplication_and_reordering_change_nothing(autojump_clock, seed):
    start, mtu = wire.PSN_SPACE - 13 * seed - 1, wire.MTUS[seed % len(wire.MTUS)]
    async with simulated_pair(seed=seed, trouble=0.05, psn=start, mtu=mtu) as (first, second):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_mixed_load, first, second, seed, 150)
            nursery.start_soon(run_mixed_load, second, first, seed + 100, 150)
        for counter in ("retransmissions", "duplicates", "out_of_sequence"):
            assert first.counters[counter]
        psns = {wire.BTH.parse(packet).psn for packet in first.wire.log + second.wire.log}
        assert {wire.PSN_MASK, 0} <= psns


async def test_a_good_wire_carries_each_packet_once(autojump_clock):
    async with simulated_pair() as (sender, receiver):
        await run_mixed_load(sender, receiver, 0, 150)
        assert not sender.counters + receiver.counters


@pytest.mark.parametrize("mtu", wire.MTUS)
async def test_sizes_around_the_mtu(autojump_clock, mtu):
    async with simulated_pair(mtu=mtu) as (sender, receiver):
        for size in (0, 1, mtu - 1, mtu, mtu + 1, 3 * mtu + 3):
            data = pattern(size, size)
            received, written, read = (Guarded(bytes(size)) for _ in range(3))
            region = receiver.domain.register(written.view, EVERY_RIGHT)
            receiver.queue_pair.post_receive(received.view)
            sender.queue_pair.post_send(data)
            sender.queue_pair.post_write(data, region.key, region.address)
            sender.queue_pair.post_read(read.view, region.key, region.address)
            assert [(await sender.sent()).length for _ in range(3)] == [size] * 3
            assert (await receiver.received()).length == size
            assert all(buffer.holds(data) for buffer in (received, written, read))
        assert max(map(len, sender.wire.log)) == wire.BTH.size + wire.RETH.size + mtu


@pytest.mark.parametrize("verb", ["post_write", "post_read"])
async def test_no_more_than_a_window_is_ever_under_way(autojump_clock, verb):
    async with simulated_pair(window=32) as (sender, receiver):
        region = receiver.domain.register(bytearray(1 << 20), EVERY_RIGHT)
        receiver.wire.loses = lambda packet: True
        getattr(sender.queue_pair, verb)(bytearray(1 << 20), region.key, region.address)
        await trio.sleep(0.01)
        assert max(len(sender.wire.log), len(receiver.wire.log)) == 32


async def test_a_send_waits_for_its_receive(autojump_clock):
    async with simulated_pair() as (sender, receiver):
        sender.queue_pair.post_send(pattern(5000))
        await trio.sleep(0.5)
        receiver.queue_pair.post_receive(sink := bytearray(5000))
        await receiver.received()
        await sender.sent()
        assert sink == pattern(5000)
        assert sender.counters["rnr_naks_received"] > 7


@pytest.mark.parametrize("seed", range(4))
async def test_late_receives_on_a_bad_wire_get_each_message_once(autojump_clock, seed):
    async with simulated_pair(seed=seed, trouble=0.05, psn=wire.PSN_MASK - 20) as ends:
        sender, receiver = ends
        for number in range(30):
            sender.queue_pair.post_send(pattern(700, number), context=number)
        for number in range(30):
            await trio.sleep(0.02)
            receiver.queue_pair.post_receive(sink := bytearray(700))
            await receiver.received()
            assert sink == pattern(700, number)
        assert [(await sender.sent()).context for _ in range(30)] == list(range(30))
        assert receiver.counters["rnr_naks_sent"] > 30


async def test_a_swap_that_finds_another_value_leaves_it(autojump_clock):
    async with simulated_pair() as (sender, receiver):
        counter, result = bytearray((7).to_bytes(8, sys.byteorder)), bytearray(8)
        region = receiver.domain.register(counter, WORD_RIGHTS)
        sender.queue_pair.post_compare_swap(result, region.key, region.address, 6, 9)
        await sender.sent()
        assert (word(result), word(counter)) == (7, 7)


async def test_rnr_retries_run_out(autojump_clock):
    async with simulated_pair(rnr_retries=2) as (sender, _):
        sender.queue_pair.post_send(b"early")
        assert (await sender.sends.next()).status is Status.RECEIVER_NOT_READY
        assert opcodes(sender).count(wire.SEND_ONLY) == 3
        assert "no receive posted" in (await sender.failure()).strerror


async def test_retries_run_out_and_flush_the_rest(autojump_clock):
    async with simulated_pair(retries=3) as (sender, _):
        sender.wire.loses = lambda packet: True
        for _ in range(2):
            sender.queue_pair.post_send(b"lost")
        assert (await sender.failure()).errno == errno.ETIMEDOUT
        statuses = [completion.status for completion in sender.sends.poll()]
        assert statuses == [Status.RETRIES_EXCEEDED, Status.FLUSHED]
        assert len(sender.wire.log) == 2 + 3


async def test_an_idle_connection_lasts_until_the_peer_vanishes(autojump_clock):
    async with simulated_pair() as (first, second):
        await trio.sleep(600)
        assert first.queue_pair.state is second.queue_pair.state is QueuePairState.CONNECTED
        second.wire.loses = lambda packet: True
        with trio.fail_after(60):
            assert (await first.failure()).errno == errno.ETIMEDOUT
        assert first.sends.poll() == []


async def test_an_atomic_whose_answer_is_lost_runs_once(autojump_clock):
    async with simulated_pair() as (sender, receiver):
        counter, result = bytearray(b"\xff" * 8), bytearray(8)
        region = receiver.domain.register(counter, WORD_RIGHTS)
        receiver.wire.loses = lambda packet: len(receiver.wire.log) <= 2
        sender.queue_pair.post_fetch_add(result, region.key, region.address, 3)
        assert (await sender.sent()).opcode is Opcode.FETCH_ADD
        assert (word(result), word(counter)) == (2**64 - 1, 2)
        assert opcodes(sender) == [wire.FETCH_ADD] * 3


@pytest.mark.parametrize(
    ("rights", "offset", "status"),
    [
        (WORD_RIGHTS, 4, Status.REMOTE_INVALID_REQUEST),
        (WORD_RIGHTS, 16, Status.REMOTE_ACCESS_ERROR),
        (EVERY_RIGHT, 0, Status.REMOTE_ACCESS_ERROR),
    ],
)
async def test_a_forbidden_atomic_changes_nothing(autojump_clock, rights, offset, status):
    async with simulated_pair() as (sender, receiver):
        memory = Guarded(bytes(16))
        region = receiver.domain.register(memory.view, rights)
        sender.queue_pair.post_fetch_add(bytearray(8), region.key, region.address + offset, 1)
        assert (await sender.sends.next()).status is status
        assert memory.holds(bytes(16))


@pytest.mark.parametrize(
    ("opcode", "headers", "size"),
    [
        (wire.SEND_FIRST, b"", 255),
        (wire.SEND_ONLY, b"", 260),
        (wire.SEND_MIDDLE, b"", 256),
        (wire.WRITE_LAST, b"", 4),
        (wire.WRITE_ONLY, wire.RETH.build(wire.RdmaHeader(0, 0, 4)), 8),
        (wire.READ_REQUEST, wire.RETH.build(wire.RdmaHeader(0, 0, 0)), 4),
    ],
)
async def test_a_malformed_request_draws_a_nak_and_is_counted(
    autojump_clock, opcode, headers, size
):
    async with simulated_pair() as (sender, receiver):
        receiver.queue_pair.post_receive(sink := bytearray(1000))
        train = (opcode, 0, receiver.queue_pair.number, 0, headers, b"x" * size, 0, size)
        sender.wire.send([train], 512)
        assert (await receiver.failure()).errno == errno.EPROTO
        await trio.sleep(0.001)
        assert wire.AETH.parse(receiver.wire.log[-1], wire.BTH.size)[:2] == (wire.NAK, 1)
        assert (receiver.counters["invalid_requests"], sink) == (1, bytes(1000))


async def test_an_unreliable_connection_drops_only_the_damaged_message(autojump_clock):
    async with simulated_pair(kind=UnreliableQueuePair) as (sender, receiver):
        sender.wire.loses = lambda packet: len(sender.wire.log) == 6
        sinks = [bytearray(1000) for _ in range(3)]
        region = receiver.domain.register(written := bytearray(700), EVERY_RIGHT)
        for number, sink in enumerate(sinks):
            receiver.queue_pair.post_receive(sink)
            sender.queue_pair.post_send(pattern(1000, number))
        sender.queue_pair.post_write(pattern(700), region.key, region.address, immediate=9)
        for _ in range(4):
            await sender.sent()
        assert [(await receiver.received()).immediate for _ in range(3)] == [None, None, 9]
        assert (sinks[:2], written) == ([pattern(1000, 0), pattern(1000, 2)], pattern(700))
        assert receiver.wire.log == []
        sender.queue_pair.post_read(bytearray(1), region.key, region.address)
        assert (await sender.failure()).errno == errno.EOPNOTSUPP


def test_rnr_timers_follow_the_specifications_table():
    milliseconds = [round(wire.rnr_seconds(code) * 1000, 2) for code in (0, 1, 2, 3, 13, 14, 31)]
    assert milliseconds == [655.36, 0.01, 0.02, 0.03, 0.96, 1.28, 491.52]


@pytest.mark.parametrize("verb", ["post_write", "post_read"])
async def test_a_network_that_drops_jumbo_frames_is_suspected(autojump_clock, verb):
    async with simulated_pair(mtu=4096) as (sender, receiver):
        sender.wire.loses = receiver.wire.loses = lambda packet: len(packet) > 1500
        region = receiver.domain.register(bytearray(10_000), EVERY_RIGHT)
        getattr(sender.queue_pair, verb)(bytearray(10_000), region.key, region.address)
        assert "carries packets with 4,096 bytes" in (await sender.failure()).strerror


async def test_repeated_reads_do_not_pile_up_behind_a_full_link(autojump_clock):
    async with simulated_pair(psn=5000) as (sender, receiver):
        receiver.wire.is_clear = lambda when_clear: False
        empty, number = wire.RETH.build(wire.RdmaHeader(0, 0, 0)), receiver.queue_pair.number
        trains = [(wire.READ_REQUEST, 0, number, psn, empty, b"", 0, 0) for psn in range(2000)]
        sender.wire.send(trains, 256)
        await trio.sleep(0.01)
        del receiver.wire.is_clear
        receiver.device.port.wake(receiver.queue_pair)
        await trio.sleep(0.01)
        assert opcodes(receiver) == [wire.RESPONSE_ONLY] * responder.MAX_RESPONSES


async def test_a_repeated_read_cannot_reach_a_revoked_region(autojump_clock):
    async with simulated_pair() as (sender, receiver):
        memory, sink = bytearray(b"public"), bytearray(6)
        region = receiver.domain.register(memory, EVERY_RIGHT)
        receiver.wire.loses = lambda packet: len(receiver.wire.log) == 1
        sender.queue_pair.post_read(sink, region.key, region.address)
        await trio.sleep(0.001)
        region.invalidate()
        memory[:] = b"secret"
        assert (await sender.sends.next()).status is not Status.SUCCESS
        assert (opcodes(receiver).count(wire.RESPONSE_ONLY), sink) == (1, bytes(6))

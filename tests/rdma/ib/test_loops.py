"""RoCE's per-packet loop in C does just what its twin in Python does, on real sockets."""

import select
import socket
import sys
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma.ib import wire
from rdma.ib.roce import icrc
from rdma.ib.roce.datagrams import UDP_SEGMENT, Datagrams
from rdma.ib.roce.sockets import configure
from rdma.ip import Flow, packed
from tests.rdma.pairs import Guarded, c_loop, pattern

DATA = pattern(100_000)
END = b"the end"
"""Too short for a packet."""
LAST_QUEUE_PAIR = 0xE0F

hosts = st.sampled_from(["127.0.0.1", "::1"])
psns = st.integers(0, wire.PSN_MASK) | st.integers(wire.PSN_MASK - 9, wire.PSN_MASK)
opcodes = st.sampled_from(sorted(wire.HEADER_SIZES)) | st.sampled_from(sorted(wire.MIDDLES))


@contextmanager
def open_sockets(host):
    """A sender and a receiver, with different addresses where the family has several."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.socket(family, socket.SOCK_DGRAM) as near,
        socket.socket(family, socket.SOCK_DGRAM) as far,
    ):
        for sock, address in ((near, host), (far, host.replace(".1", ".2"))):
            assert configure(sock, 1 << 20)
            sock.bind((address, 0))
        (source, source_port, *_), (destination, port, *_) = near.getsockname(), far.getsockname()
        yield near, far, Flow(packed(source), packed(destination), source_port, port)


def open_loop(kind, sock, segments=True):
    counters = Counter()
    return kind(sock, counters, lambda *path: path, segments), counters


def send(loop, flow, trains, mtu):
    return loop.send(flow.source, flow.destination, flow.destination_port, 0, trains, mtu)


def wait_readable(sock):
    assert select.select([sock], [], [], 10)[0]


@st.composite
def trains(draw):
    opcode, start = draw(opcodes), draw(st.integers(0, 300))
    length = draw(st.integers(0, 600) | st.sampled_from([256, 4096, 4097, 8192, 18_000]))
    cuts = [0, *sorted(draw(st.lists(st.integers(0, start + length), max_size=3))), len(DATA)]
    pieces = tuple(memoryview(DATA)[a:b] for a, b in pairwise(cuts))
    flags, queue_pair = draw(st.integers(0, 3)), draw(st.integers(0, wire.PSN_MASK))
    headers, source = DATA[: wire.HEADER_SIZES[opcode]], draw(st.sampled_from([DATA, pieces]))
    return opcode, flags, queue_pair, draw(psns), headers, source, start, length


def transmitted(kind, sockets, segments, queue, mtu):
    """What each send of the loop's put on the wire, and its segment size."""
    near, far, flow = sockets
    loop, counters = open_loop(kind, near, segments)
    assert send(loop, flow, queue, mtu)
    assert not counters
    near.sendto(END, far.getsockname())
    sends = []
    while True:
        wait_readable(far)
        data, control, _, _ = far.recvmsg(1 << 16, 128)
        if data == END:
            return sends
        sends.append((data, control))


@given(hosts, st.booleans(), st.lists(trains(), max_size=3), st.sampled_from(wire.MTUS))
def test_both_send_the_same_bytes_in_the_same_batches(host, segments, queue, mtu):
    with open_sockets(host) as sockets:
        expected = transmitted(Datagrams, sockets, segments, queue, mtu)
        assert transmitted(c_loop().Datagrams, sockets, segments, queue, mtu) == expected
        assert bool(expected) == bool(queue)


@pytest.mark.parametrize(("mtu", "sends"), [(256, 7), (1024, 2), (4096, 2)])
def test_both_fill_a_batch_to_the_kernels_limits(mtu, sends):
    queue = [(wire.SEND_MIDDLE, 0, 5, 0, b"", DATA, 0, len(DATA))]
    with open_sockets("127.0.0.1") as sockets:
        expected = transmitted(Datagrams, sockets, True, queue, mtu)
        assert transmitted(c_loop().Datagrams, sockets, True, queue, mtu) == expected
        assert len(expected) == sends


def seal(flow, packet, identification=0):
    if len(packet) < wire.BTH.size:
        return packet
    return packet + icrc.compute(flow, packet, identification).to_bytes(icrc.SIZE, "little")


def packet_of(opcode, psn, body, queue_pair=5):
    base = wire.BaseHeader(opcode, False, True, 0, 0, 0xFFFF, queue_pair, False, psn)
    return wire.BTH.build(base) + body


@st.composite
def batches(draw, flow):
    """Datagrams for one send: mostly a run, with faults put in before the ICRC or after it."""
    opcode, psn, datagrams = draw(opcodes | st.integers(0, 255)), draw(psns), []
    size = draw(st.sampled_from([0, 4, 16, 28, 32, 256, 1024]) | st.integers(0, 40))
    for index in range(count := draw(st.integers(1, 6))):
        packet = bytearray(packet_of(opcode, psn + index & wire.PSN_MASK, DATA[index:][:size]))
        fault = draw(st.sampled_from(["header", "damage", "cut", "short", None, None, None]))
        cut = draw(st.integers(0, len(packet))) if index == count - 1 else None
        if fault == "header":
            packet[draw(st.integers(0, wire.BTH.size - 1))] ^= 1 << draw(st.integers(0, 7))
        identification = draw(st.just(index) | st.integers(0, 0xFFFF))
        datagram = seal(flow, packet[: cut if fault == "short" else None], identification)
        if fault == "damage":
            datagram[draw(st.integers(0, len(datagram) - 1))] ^= draw(st.integers(1, 255))
        datagrams.append(bytes(datagram[: cut if fault == "cut" else None]))
    return datagrams


def received(kind, sockets, sends, skip=0):
    """The runs, each with its payload from `skip` on, and the counters."""
    near, far, flow = sockets
    loop, counters = open_loop(kind, far)
    for datagrams in [*sends, [seal(flow, packet_of(wire.SEND_ONLY, 0, b"", LAST_QUEUE_PAIR))]]:
        size = (socket.IPPROTO_UDP, UDP_SEGMENT, len(datagrams[0]).to_bytes(2, sys.byteorder))
        near.sendmsg(datagrams, [size] if len(datagrams) > 1 else [], 0, far.getsockname())
    results = []
    while not results or results[-1][0][1] != LAST_QUEUE_PAIR:
        wait_readable(far)
        for run in loop.receive()[0]:
            length = max(run[7] - skip, 0)
            sink = Guarded(bytes(3 + length))
            loop.place(run[8], skip, length, (sink.view[:5], sink.view[5:]), 3)
            payload = bytes(sink.view[3:])
            assert sink.holds(bytes(3) + payload)
            results.append((run, payload))
    return results[:-1], counters


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_both_judge_doubtful_packets_alike(host):
    seen = Counter()

    @given(st.data(), st.integers(0, 300))
    def compare(data, skip):
        with open_sockets(host) as sockets:
            sends = data.draw(st.lists(batches(sockets[2]), min_size=1, max_size=20))
            runs, counters = received(Datagrams, sockets, sends, skip)
            assert received(c_loop().Datagrams, sockets, sends, skip) == (runs, counters)
        seen.update(counters, joined=sum(run[5] > 1 for run, _ in runs))

    compare()
    assert set(+seen) == {"bad_length", "bad_icrc", "bad_opcode", "bad_partition_key", "joined"}


def test_both_know_the_same_opcodes():
    with open_sockets("127.0.0.1") as sockets:
        for opcode in range(256):
            sends = [[seal(sockets[2], packet_of(opcode, psn, DATA[:64])) for psn in range(2)]]
            expected = received(Datagrams, sockets, sends)
            assert received(c_loop().Datagrams, sockets, sends) == expected
            assert bool(expected[0]) == (opcode in wire.HEADER_SIZES)


@pytest.mark.parametrize("language", ["c", "python"])
def test_a_refused_send_is_counted_and_the_next_goes_through(language):
    train = (wire.SEND_MIDDLE, 0, 5, 0, b"", DATA, 0, 512)
    with open_sockets("127.0.0.1") as (near, far, flow):
        loop, counters = open_loop(
            c_loop().Datagrams if language == "c" else Datagrams, near, False
        )
        assert send(loop, flow._replace(destination_port=0), [train], 256)
        assert send(loop, flow, [train], 512)
        wait_readable(far)
        assert far.recv(1000)[wire.BTH.size : -icrc.SIZE] == DATA[:512]
        assert counters == {"send_errors": 2}


def test_c_stays_within_the_callers_buffers():
    with open_sockets("127.0.0.1") as (near, far, flow):
        sender, receiver = (open_loop(c_loop().Datagrams, sock)[0] for sock in (near, far))
        good = (wire.SEND_ONLY, 0, 5, 0, b"", DATA, 0, 100)
        for start, length in [(1, len(DATA)), (2**64 - 1, 1), (0, 2**64 - 1)]:
            with pytest.raises(ValueError, match="too short"):
                send(sender, flow, [good, (*good[:6], start, length)], 256)
        send(sender, flow, [good], 256)
        wait_readable(far)
        assert [run[7] for run in receiver.receive()[0]] == [100]
        sink = Guarded(bytes(50))
        for position, skip, length, offset in [
            (0, 0, 51, 0),
            (0, 0, 1, 2**64 - 1),
            (0, 99, 2, 0),
            (1, 2**64 - 1, 1, 0),
        ]:
            with pytest.raises(ValueError, match=r"too short|no payload"):
                receiver.place(position, skip, length, sink.view, offset)
        assert sink.holds(bytes(sink.view))

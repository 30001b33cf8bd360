"""The C loop against its Python twin."""

import socket
from contextlib import contextmanager, suppress

import google_crc32c
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma.iwarp import fpdu as twin
from rdma.iwarp import wire
from tests.rdma.iwarp.raw import fpdu, tagged
from tests.rdma.pairs import c_loop, pattern

DATA = pattern(800_000)

words = st.sampled_from([0, 1, 2**32 - 1])
sizes = st.integers(0, 300) | st.integers(8100, 8300) | st.integers(0, 200_000)
max_ulpdus = st.integers(128, 2000) | st.integers(8000, 64768)


@st.composite
def messages(draw):
    pieces = [memoryview(DATA)[size : 2 * size] for size in draw(st.lists(sizes, max_size=4))]
    total = sum(map(len, pieces))
    start = draw(st.integers(0, min(total, 10_000)))
    length = total - start - draw(st.integers(0, min(total - start, 5)))
    control = draw(st.sampled_from(wire.CONTROL_WORDS))
    offset = draw(st.sampled_from([0, 12345, 2**64 - 200])) if control & wire.TAGGED else 0
    buffers = bytes(pieces[0]) if len(pieces) == 1 else tuple(pieces)
    return (control, draw(words), draw(words), draw(words), offset, buffers, start, length)


@st.composite
def streams(draw):
    """FPDUs that often adjoin, among some that are too short, damaged or cut off."""
    stream, offset = b"", 0
    for _ in range(draw(st.integers(0, 8))):
        payload = DATA[: draw(st.integers(0, 40))]
        offset = draw(st.sampled_from([offset, offset, offset, 0, 2**64 - 1])) % 2**64
        control = draw(st.sampled_from([b"\x81\x40", b"\xc1\x40", b"\x01\x43", b"\x41\x43"]))
        identity = draw(st.sampled_from([bytes(8), bytes(8), b"\1" + bytes(7), bytes(7) + b"\1"]))
        header = control + identity[: 4 if control[0] & 0x80 else 8] + offset.to_bytes(8)
        good = fpdu(header + payload)
        stream += draw(st.just(good) | st.sampled_from([good, good[:-1], fpdu(payload), payload]))
        offset += len(payload)
    return stream


@contextmanager
def socket_pair():
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        yield near, far


def transmitted(loop, crc, queue, max_ulpdu):
    transmitter, queue, progress, blocked, output = loop.Transmitter(crc), list(queue), 0, False, []
    with socket_pair() as (near, far):
        while queue or blocked:
            done, progress, blocked = transmitter.transmit(
                near.fileno(), queue, progress, max_ulpdu
            )
            del queue[:done]
            with suppress(BlockingIOError):
                output.append(far.recv(1 << 20))
    return b"".join(output)


def received(loop, crc, stream, cut):
    receiver, log = loop.Receiver(crc), []
    with socket_pair() as (near, far):
        for start in [*range(0, len(stream), cut), None]:
            if start is None:
                near.shutdown(socket.SHUT_WR)
            else:
                near.sendall(stream[start : start + cut])
            runs, status = receiver.receive(far.fileno())
            for *fields, length, position in runs:
                head, tail = bytearray(length // 3 + 2), bytearray(length - length // 3 + 1)
                receiver.place(position, length, (memoryview(head), memoryview(tail)), 2)
                log.append((*fields, receiver.header(position), bytes(head + tail)))
            log.append(status)
            if status > wire.DRAINED:
                break
    return log


@given(st.booleans(), st.lists(messages(), max_size=5), max_ulpdus, st.integers(5000, 100_000))
def test_both_send_the_same_bytes_and_receive_them_alike(crc, queue, max_ulpdu, cut):
    stream = transmitted(twin, crc, queue, max_ulpdu)
    assert transmitted(c_loop(), crc, queue, max_ulpdu) == stream
    log = received(twin, crc, stream, cut)
    assert received(c_loop(), crc, stream, cut) == log
    payloads = b"".join(entry[-1][2:-1] for entry in log if isinstance(entry, tuple))
    assert payloads == b"".join(
        (buffers if isinstance(buffers, bytes) else b"".join(buffers))[start : start + length]
        for *_, buffers, start, length in queue
    )


@given(st.booleans(), streams() | st.binary(max_size=100), st.integers(1, 500))
def test_both_judge_a_doubtful_stream_alike(crc, stream, cut):
    assert received(c_loop(), crc, stream, cut) == received(twin, crc, stream, cut)


def test_crc_matches_the_library_at_every_length_and_alignment():
    crcs = c_loop().crc32c_by_each_method
    assert set(crcs(bytes(32))) == {0x8A9136AA}  # RFC 3720, appendix B.4
    for size in [*range(1700), *range(6100, 8000, 7), 65536, 700_001]:
        view = memoryview(DATA)[size % 67 : size % 67 + size]
        assert set(crcs(view)) == {google_crc32c.value(bytes(view))}


def test_most_borrowed_pieces_that_a_batch_can_hold():
    queue = [(wire.CONTROL_WORDS[wire.WRITE], 1, 0, 0, 0, (DATA[:8192],) * 200, 0, 8192 * 200)]
    for max_ulpdu in (8192 + 14, 7 * 8192 + 14, 64768):
        expected = transmitted(twin, True, queue, max_ulpdu)
        assert transmitted(c_loop(), True, queue, max_ulpdu) == expected


@given(st.integers(0, 60) | st.integers(-1, 2**64), st.integers(0, 99), st.integers(0, 2**64 - 1))
def test_c_stays_inside_its_buffers_whatever_it_is_told(position, length, start):
    receiver, memory = c_loop().Receiver(True), bytearray(30)
    with socket_pair() as (near, far):
        near.sendall(tagged(0, 1, 0, b"\xff" * 20))
        receiver.receive(far.fileno())
    with suppress(ValueError, OverflowError):
        receiver.place(position, length, memoryview(memory)[10:20], start)
    with suppress(ValueError, OverflowError):
        receiver.header(position)
    assert memory[:10] == memory[20:] == bytes(10)


@pytest.mark.parametrize(
    ("message", "progress", "max_ulpdu"),
    [
        ((0, 0, 0, 0, 0, b"abc", 0, 4), 0, 128),
        ((0, 0, 0, 0, 0, (DATA[:9000], b"x"), 0, 9002), 0, 64768),
        ((0, 0, 0, 0, 0, b"abc", 2**64 - 1, 2), 1, 128),
        ((0, 0, 0, 0, 0, b"abc", 0, 3), 4, 128),
        ((0, 0, 0, 0, 0, b"abc", 0, 3), 0, 65535),
        ((0, 0, 0, 0, 0, ["abc"], 0, 3), 0, 128),
        ((0, 0, 0), 0, 128),
    ],
    ids=range(7),
)
def test_c_sends_nothing_of_a_bad_message(message, progress, max_ulpdu):
    with socket_pair() as (near, far):
        with pytest.raises((ValueError, TypeError)):
            c_loop().Transmitter(True).transmit(near.fileno(), [message], progress, max_ulpdu)
        with pytest.raises(BlockingIOError):
            far.recv(1)

"""iWARP: MPA's handshake, markers, FPDUs, RDMAP and Terminate, in C and in Python."""

import struct
from contextlib import suppress

import rdma
from rdma.iwarp import fpdu as twin
from rdma.iwarp import link, markers, wire
from rdma.iwarp.terminate import Cause, ViolationError, build_terminate
from tests.fuzz.inputs import RAW, Scenario, bits, messages_of
from tests.fuzz.sandbox import await_turn, key_and_address, replaced, settle, socket_pair
from tests.rdma.iwarp import raw
from tests.rdma.iwarp.test_loops import received
from tests.rdma.pairs import EVERY_RIGHT, End, Guarded, c_loop

SIZE = 40_000
CUTS = (61, 509, 4099, 65536)
MAX_STREAM = 100_000


def _frame(message, marker=None):
    if message.flags & RAW:
        return message.body
    framed = raw.fpdu(message.body[: twin.MAX_ULPDU])
    if marker is None:
        return framed
    framed = marker._frame(framed[: -twin.CRC_SIZE])
    return framed + twin.crc32c(framed).to_bytes(twin.CRC_SIZE, "little")


def compare_loops(options, messages):
    stream = b"".join(map(_frame, messages))[:MAX_STREAM]
    crc, cut = bool(options & 1), max(CUTS[options >> 1 & 3], len(stream) // 32)
    assert received(c_loop(), crc, stream, cut) == received(twin, crc, stream, cut)


async def converse(options, messages):
    """Each request completes once, and memory that was not offered stays as it was."""
    active, in_python, marked, no_crc = bits(options, 4)
    greeting, *messages = messages or messages_of(b"")
    marker = markers.MarkingTransmitter(True) if marked else None
    offered, private = Guarded(bytes(SIZE)), Guarded(bytes(64))
    fastest = (lambda kind: kind) if in_python else (lambda kind: getattr(c_loop(), kind.__name__))
    with replaced(link, fastest=fastest), socket_pair() as (near, far):
        async with rdma.open_device("iwarp", markers=marked, crc=not no_crc) as device:
            end = End(device)
            post = end.queue_pair
            end.domain.register(offered.view, EVERY_RIGHT)
            end.domain.register(private.view, rdma.Access.REMOTE_READ)
            for _ in range(4):
                post.post_receive([offered.view[:10], offered.view[10:]])
            far.offer(greeting.body)
            with suppress(OSError):
                if active:
                    await device.connect_over_socket(post, near)
                else:
                    await (await device.request_from_socket(near)).accept(post)
            if post.state is not rdma.QueuePairState.CONNECTED:
                return
            post.post_read(offered.view[:16], 5, 0, context=0)
            post.post_send(b"hello", context=1)
            post.post_read(offered.view[:0], 5, 0, context=2)
            for message in messages:
                await await_turn(message, 1)
                far.drain()
                if post.error or not far.offer(_frame(message, marker)):
                    break
            await settle()
            far.close()
            await post.wait_closed()
            assert [done.context for done in end.sends.poll()] == [0, 1, 2]
            assert len(end.receives.poll()) == 4
    assert offered.holds(bytes(offered.view))
    assert private.holds(bytes(64))


def _ulpdus():
    key, address = key_and_address(1)
    framed = [
        raw.tagged(wire.WRITE, key, address, b"a" * 600, last=False),
        raw.tagged(wire.WRITE, key, address + 600, b"b" * 7),
        raw.untagged(wire.SEND, 0, 1, b"first", last=False),
        raw.untagged(wire.SEND, 0, 1, b"second", offset=5),
        raw.read_request(1, key, address, 20_000),
        raw.read_request(2, *key_and_address(2), 0),
        raw.tagged(wire.READ_RESPONSE, 1, 0, bytes(8), last=False),
        raw.tagged(wire.READ_RESPONSE, 1, 8, bytes(8)),
    ]
    invalidating = struct.pack(">BBIIII", 0x41, 0x40 | wire.SEND_INVALIDATE, key, 0, 2, 0)
    violation = ViolationError(Cause.READ_KEY, rdmap_header=bytes(28))
    terminate = build_terminate(violation, raw.read_request(2, 5, 0, 0)[:20])[5]
    return messages_of(
        *map(_unframed, framed),
        invalidating,
        _unframed(raw.untagged(wire.TERMINATE, wire.TERMINATE_QUEUE, 1, terminate)),
    )


def _unframed(fpdu):
    return fpdu[2 : 2 + int.from_bytes(fpdu[:2])]


def _loop_seeds():
    yield 1, _ulpdus()
    yield 7, [message._replace(flags=0xD0) for message in _ulpdus()[:3]]
    yield 2, [message._replace(body=_frame(message), flags=RAW) for message in _ulpdus()[1:]]


def _conversation_seeds():
    for options in range(16):
        key = raw.REPLY if options & 1 else raw.REQUEST
        flags = raw.MARKERS * (options % 3 == 0) | raw.CRC * (options < 8)
        if options % 5:
            greeting = raw.mpa_frame(key, flags | raw.ENHANCED, 2, raw.depths(0x8004, 0x8004))
        else:
            greeting = raw.mpa_frame(key, flags, 1, b"private")
        yield options, messages_of(greeting, *_ulpdus())


SCENARIOS = [Scenario(compare_loops, _loop_seeds), Scenario(converse, _conversation_seeds)]

"""The server against messages that our own client never sends."""

import random
import struct

import pytest
import trio

import rdma
from ulps.rpc.codec import Message
from ulps.rpc.credentials import NOBODY
from ulps.rpc.rdma_wire import CHUNKS, HEADER, Chunks, Header, Kind, Offer, ReadSegment, Segment

from .conftest import ECHO, PARCEL, PROGRAM, Parcel

DATA = random.Random(1).randbytes(10_001)
ERR_VERS, ERR_CHUNK = 1, 2


def words(*values):
    return struct.pack(f">{len(values)}I", *values)


def echo_call(parcel, rpc_version=2, flavor=0):
    return words(9, 0, rpc_version, PROGRAM, 1, 1, flavor, 0, 0, 0) + PARCEL.to_bytes(parcel)


def echo_reply(parcel):
    return words(9, 1, 0, 0, 0, 0) + PARCEL.to_bytes(parcel)


class Caller:
    async def connect(self, server, private_data=b""):
        self.domain = server.device.create_protection_domain()
        self.completions = server.device.create_completion_queue()
        self.queue_pair = self.domain.create_queue_pair(self.completions)
        await rdma.connect(self.queue_pair, *server.address, private_data=private_data)
        return self

    def segment(self, buffer, access=rdma.Access.REMOTE_READ):
        region = self.domain.register(buffer, access)
        return Segment(region.key, region.length, region.address)

    async def exchange(self, data):
        buffer = bytearray(8192)
        self.queue_pair.post_receive(buffer)
        self.queue_pair.post_send(data, signaled=False)
        self.completion = await self.completions.next()
        return memoryview(buffer)[: self.completion.length]

    async def call(self, body, kind=Kind.MSG, reads=(), writes=(), reply=None):
        message = Message()
        HEADER.encode(Header(9, 1, 1, kind), message)
        CHUNKS.encode(Chunks(reads, writes, reply), message)
        answer = await self.exchange(message + body)
        header, at = HEADER.decode(answer)
        if header.kind == Kind.ERROR:
            return bytes(answer[at:])
        chunks, at = CHUNKS.decode(answer, at)
        return header.kind, chunks, bytes(answer[at:])


@pytest.fixture
async def caller(rdma_echo):
    return await Caller().connect(rdma_echo)


async def test_chunks_of_many_segments_without_padding(caller):
    whole = echo_call(Parcel(b"", DATA, 7))
    inline = whole[:48] + whole[-4:]
    reads = [
        ReadSegment(48, caller.segment(part)) for part in (DATA[:1], DATA[1:4097], DATA[4097:])
    ]
    sinks = [bytearray(size) for size in (4096, 8192, 4)]
    chunk = [caller.segment(sink, rdma.Access.REMOTE_WRITE) for sink in sinks]
    kind, chunks, body = await caller.call(inline, reads=reads, writes=[chunk])
    assert kind == Kind.MSG
    assert [segment.length for segment in chunks.writes[0]] == [4096, 5905, 0]
    assert b"".join(sinks) == DATA.ljust(4096 + 8192 + 4, b"\0")
    assert body == words(9, 1, 0, 0, 0, 0, 0, len(DATA), 7)
    assert caller.completion.invalidated_key is None


async def test_a_long_call_with_a_payload_chunk_of_its_own(caller):
    parcel = Parcel(b"name", DATA, 7)
    whole = echo_call(parcel)
    reads = [
        ReadSegment(0, caller.segment(whole[:10])),
        ReadSegment(0, caller.segment(whole[10:52] + whole[-4:])),
        ReadSegment(52, caller.segment(DATA)),
    ]
    sink = bytearray(20_000)
    reply = [caller.segment(sink, rdma.Access.REMOTE_WRITE)]
    kind, chunks, _ = await caller.call(b"", Kind.NOMSG, reads, reply=reply)
    assert kind == Kind.NOMSG
    assert sink[: chunks.reply[0].length] == echo_reply(parcel)


async def test_remote_invalidation_takes_the_first_segment_if_both_ends_can(rdma_echo):
    offer = b"junk" + Offer(4096, 4096, True).to_private_data()
    caller = await Caller().connect(rdma_echo, offer)
    able = rdma_echo.device.capabilities.remote_invalidation
    access = rdma.Access.REMOTE_WRITE | (rdma.Access.REMOTE_INVALIDATE if able else 0)
    chunk = [caller.segment(bytearray(size), access) for size in (5, 4)]
    await caller.call(echo_call(Parcel(b"", b"hello", 0)), writes=[chunk])
    assert caller.completion.invalidated_key == (chunk[0].key if able else None)


async def test_unusable_chunks_draw_an_error_and_keep_their_credit(caller):
    small, source = Parcel(b"", b"", 0), caller.segment(DATA)
    call = echo_call(small)
    for _ in range(15):
        for bad in (
            {"kind": 2},
            {"kind": Kind.NOMSG},
            {"reads": [ReadSegment(0, source)]},
            {"reads": [ReadSegment(47, source)]},
            {"reads": [ReadSegment(4000, source)]},
            {"reads": [ReadSegment(48, source), ReadSegment(44, source)]},
            {"reads": [ReadSegment(48, source._replace(length=0xFFFFFFFF))]},
        ):
            assert await caller.call(call, **bad) == words(ERR_CHUNK)
    assert await caller.call(echo_call(Parcel(b"", b"a", 0)), writes=[[]]) == words(ERR_CHUNK)
    assert await caller.exchange(words(9, 1, 1, 0, 1)) == words(9, 1, 64, 4, ERR_CHUNK)
    assert (await caller.call(call))[2] == echo_reply(small)


async def test_a_segment_that_wraps_the_address_space_draws_an_error(caller):
    source = caller.segment(DATA)
    reads = [ReadSegment(0, source._replace(address=2**64 - 1)), ReadSegment(48, source)]
    assert await caller.call(b"", Kind.NOMSG, reads) == words(ERR_CHUNK)


async def test_another_version_draws_the_range_that_works(caller):
    assert await caller.exchange(words(9, 2, 1, 0, 0, 0, 0)) == words(9, 2, 64, 4, ERR_VERS, 1, 1)


@pytest.mark.parametrize("garbage", [b"", b"short", words(9, 1, 1, 0, 0, 0, 0) + b"no call"])
async def test_garbage_over_rdma_closes_that_connection_only(rdma_echo, caller, garbage):
    async with rdma_echo.client() as rpc:
        caller.queue_pair.post_send(garbage)
        await caller.queue_pair.wait_closed()
        assert (await rpc.call(ECHO, NOBODY, Parcel(b"", b"", 4))).after == 4
    assert rdma_echo.connections == 2


@pytest.mark.parametrize("stage", ["fetch", "answer"])
async def test_an_internal_error_closes_that_connection_only(rdma_echo, caller, monkeypatch, stage):
    def fail(*_):
        raise MemoryError

    message = Message()
    HEADER.encode(Header(9, 1, 1, Kind.NOMSG), message)
    source = caller.segment(echo_call(Parcel(b"", b"", 0)))
    CHUNKS.encode(Chunks([ReadSegment(0, source)], [], None), message)
    async with rdma_echo.client() as rpc:
        with monkeypatch.context() as patch:
            if stage == "fetch":
                patch.setattr(rdma_echo.service.pool, "take", fail)
            else:
                patch.setattr(rdma_echo.service, "answer", fail)
            caller.queue_pair.post_send(message)
            await caller.queue_pair.wait_closed()
        assert (await rpc.call(ECHO, NOBODY, Parcel(b"", b"", 4))).after == 4
    assert rdma_echo.connections == 2


async def over_tcp(server, data, answer_size=None):
    """What comes back: `answer_size` bytes, or all until the server hangs up."""
    received = b""
    async with await trio.open_tcp_stream(*server.address) as stream:
        await stream.send_all(data)
        while len(received) != answer_size and (more := await stream.receive_some()):
            received += more
    return received


def record(data):
    return words(1 << 31 | len(data)) + data


async def test_a_record_in_fragments(tcp_echo):
    parcel = Parcel(DATA * 9, b"", 1)
    call, expected = echo_call(parcel), record(echo_reply(parcel))
    fragments = words(3) + call[:3] + words(0, 80_000) + call[3:80_003] + record(call[80_003:])
    assert await over_tcp(tcp_echo, fragments, len(expected)) == expected


@pytest.mark.parametrize(
    ("change", "answer"),
    [({"rpc_version": 3}, (0, 2, 2)), ({"flavor": 6}, (1, 1)), ({"flavor": 1}, (1, 1))],
)
async def test_denials(tcp_echo, change, answer):
    expected = record(words(9, 1, 1, *answer))
    call = record(echo_call(Parcel(b"", b"", 0), **change))
    assert await over_tcp(tcp_echo, call, len(expected)) == expected


@pytest.mark.parametrize("garbage", [b"GET / HTTP/1.1\r\n\r\n", record(b"no call"), record(b"")])
async def test_garbage_over_tcp_closes_that_connection_only(tcp_echo, garbage):
    async with tcp_echo.client() as rpc:
        assert await over_tcp(tcp_echo, garbage) == b""
        assert (await rpc.call(ECHO, NOBODY, Parcel(b"", b"", 4))).after == 4
    assert tcp_echo.connections == 2

"""A client that keeps the server waiting loses its connection, and the server gets its memory."""

import socket

import pytest
import trio

from tests.iscsi.scripted import READ, WRITE, on_rdma, on_tcp
from tests.rpc.conftest import ECHO, GATED_ECHO, MIB, Parcel, echo_server
from tests.rpc.test_foreign_callers import Caller, echo_call, record, words
from ulps.iscsi import pdus
from ulps.rpc import budget
from ulps.rpc.codec import Message
from ulps.rpc.credentials import NOBODY
from ulps.rpc.rdma_wire import CHUNKS, HEADER, Chunks, Header, Kind, ReadSegment

from .conftest import until

SMALL, LARGE = Parcel(b"", b"", 1), Parcel(b"", bytes(MIB), 1)
STALLED = "it has kept a transfer waiting for {} seconds"


@pytest.fixture
async def echo(nursery, transport):
    async with echo_server(nursery, transport) as server:
        yield server


async def stream_to(server):
    stream = await trio.open_tcp_stream(*server.address)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return stream


async def check_closed_after_a_minute(hurry, caplog):
    await hurry(50)
    assert "waiting for" not in caplog.text
    await hurry(25)
    assert STALLED.format(60) in caplog.text


def ignore_reads(monkeypatch, queue_pair):
    """As if the peer never answered. Returns the Reads that were posted."""
    reads = []
    monkeypatch.setattr(type(queue_pair), "post_read", lambda *read, **_: reads.append(read))
    return reads


@on_tcp
@pytest.mark.parametrize("size", [100, MIB])
async def test_a_call_that_never_ends(echo, hurry, caplog, size):
    async with await stream_to(echo) as stream:
        await stream.send_all(record(echo_call(SMALL)) + words(1 << 31 | size) + b"begun")
        await stream.receive_some()
        await check_closed_after_a_minute(hurry, caplog)
        assert await stream.receive_some() == b""
    assert echo.service.budget.held == 0


@on_tcp
async def test_replies_that_are_never_read(echo, nursery, hurry, caplog):
    async def keep_calling():
        with pytest.raises(trio.BrokenResourceError):  # noqa: PT012
            while True:
                await stream.send_all(record(echo_call(LARGE)))
        ended.set()

    ended = trio.Event()
    async with await stream_to(echo) as stream:
        nursery.start_soon(keep_calling)
        while "waiting for" not in caplog.text:
            await hurry(5)
        await ended.wait()
    assert STALLED.format(60) in caplog.text
    assert echo.service.budget.held == 0


@on_rdma
async def test_a_read_that_is_never_answered(echo, hurry, caplog, monkeypatch):
    caller = await Caller().connect(echo)
    reads, message = ignore_reads(monkeypatch, caller.queue_pair), Message()
    HEADER.encode(Header(9, 1, 1, Kind.NOMSG), message)
    CHUNKS.encode(Chunks([ReadSegment(0, caller.segment(echo_call(LARGE)))], [], None), message)
    caller.queue_pair.post_send(message)
    await until(lambda: reads)
    assert echo.service.budget.held > MIB
    await check_closed_after_a_minute(hurry, caplog)
    await caller.queue_pair.wait_closed()
    assert echo.service.budget.held == 0


@on_rdma
async def test_a_connection_that_makes_no_call(echo, hurry, caplog):
    caller = await Caller().connect(echo)
    await check_closed_after_a_minute(hurry, caplog)
    await caller.queue_pair.wait_closed()


@on_tcp
async def test_neither_idleness_nor_slow_storage_is_a_stall(echo, hurry, caplog):
    call = bytearray(echo_call(LARGE))
    call[20:24] = words(GATED_ECHO.number)
    async with await stream_to(echo) as idle, await stream_to(echo) as patient:
        await idle.send_all(record(echo_call(SMALL)))
        await idle.receive_some()
        await patient.send_all(record(call))
        await echo.arrivals.acquire()
        await hurry(200)
        echo.gate.set()
        assert await patient.receive_some()
    assert "waiting for" not in caplog.text


@on_tcp
async def test_a_stalled_client_gives_way_sooner_to_one_that_waits(
    echo, hurry, caplog, monkeypatch
):
    monkeypatch.setattr(budget, "MAX_HOST_HELD", MIB)
    async with await stream_to(echo) as stalled, await stream_to(echo) as waiting:
        await stalled.send_all(words(1 << 31 | MIB))
        await until(lambda: echo.service.budget.held)
        await waiting.send_all(record(echo_call(SMALL)))
        await until(lambda: echo.service.budget.starved)
        await hurry(25)
        assert STALLED.format(15) in caplog.text
        assert await waiting.receive_some()


async def test_many_connections_keep_within_the_budget_and_all_finish(echo, monkeypatch):
    monkeypatch.setattr(budget, "MAX_TOTAL_HELD", 3 * MIB)
    memory, peaks, charge = echo.service.budget, [], budget.Share.charge

    def watch(share, size):
        charge(share, size)
        peaks.append(memory.held)

    async def client():
        async with echo.client() as rpc, trio.open_nursery() as calls:
            for _ in range(3):
                calls.start_soon(lambda: rpc.call(ECHO, NOBODY, LARGE, payload_size=MIB))

    monkeypatch.setattr(budget.Share, "charge", watch)
    async with trio.open_nursery() as clients:
        for _ in range(8):
            clients.start_soon(client)
    assert MIB < max(peaks) < 4.1 * MIB
    await until(lambda: memory.held == 0)


@on_tcp
@pytest.mark.parametrize("fields", [{}, {"final": False, "sent": 512}], ids=["asked", "unasked"])
async def test_a_write_whose_data_is_withheld(hurry, bench, caplog, fields):
    script = await bench.session({"InitialR2T": "No"})
    await script.start(WRITE, 4096, out=bytes(4096), **fields)
    if not fields:
        assert type((await script.receive())[0]) is pdus.R2t
    await script.ping()
    await check_closed_after_a_minute(hurry, caplog)
    await script.expect_end()


@on_rdma
async def test_a_write_whose_read_is_never_answered(hurry, bench, caplog, monkeypatch):
    script = await bench.session()
    reads = ignore_reads(monkeypatch, script.wire.queue_pair)
    await script.start(WRITE, MIB, out=bytes(MIB))
    await until(lambda: reads)
    await check_closed_after_a_minute(hurry, caplog)
    await script.expect_end()


@on_tcp
async def test_data_in_that_is_never_read(hurry, bench, caplog):
    script, healthy = await bench.session(), await bench.session(isid=b"ISID-2")
    for _ in range(16):
        await script.start(READ, 4 * MIB)
    await healthy.run(READ, 4096)
    while "waiting for" not in caplog.text:
        await hurry(5)
    await hurry(100)
    await healthy.ping()
    assert len(bench.server.sessions) == 1

"""Malformed and oversized compounds, and the limits on what clients hold."""

import random

import pytest

from tests.nfs.v4.speaking import ME, TERMS, locking, opening, wait
from ulps.nfs.errors import Status
from ulps.nfs.model import Stability
from ulps.nfs.v4.server import limits
from ulps.nfs.v4.wire import compound as wire
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import ANONYMOUS, CURRENT, Packed
from ulps.nfs.v4.wire.state import CreateHow, LockType
from ulps.rpc.codec import VERBATIM, WORD, Message
from ulps.rpc.messages import Procedure

ROOT = ops.PUTROOTFH
RAW = Procedure(wire.PROGRAM, wire.VERSION, 1, VERBATIM, VERBATIM)
CREATING = CreateHow.GUARDED, Packed(0, b"")


@pytest.fixture(autouse=True)
def file(export):
    (export / "file").write_bytes(bytes(9000))


def encoded(operation, arguments=None):
    return WORD.to_bytes(operation.number) + operation.arguments.to_bytes(arguments)


async def raw_status(speaker, message):
    reply = await speaker.rpc.call(RAW, ME, Message(message))
    return wire.REPLY_HEAD.decode(reply)[0].status


async def status_after_sequence(speaker, count, rest):
    head = wire.CALL_HEAD.to_bytes(wire.CallHead(b"", 2, 1 + count))
    return await raw_status(speaker, head + encoded(*speaker.sequence()) + rest)


@pytest.mark.parametrize(
    ("count", "rest", "status"),
    [
        (1, b"", Status.BADXDR),
        (1, encoded(ops.LOOKUP, b"longer name")[:-4], Status.BADXDR),
        (1, WORD.to_bytes(ops.LOOKUP.number) + b"\xff" * 8, Status.BADXDR),
        (1, encoded(ops.PUTFH, bytes(128)).replace(b"\x80", b"\x84") + bytes(4), Status.BADXDR),
        (1, WORD.to_bytes(2), Status.OP_ILLEGAL),
        (1, WORD.to_bytes(76), Status.OP_ILLEGAL),
        (1, WORD.to_bytes(35), Status.NOTSUPP),  # SETCLIENTID, of 4.0
        (1, WORD.to_bytes(50), Status.NOTSUPP),  # LAYOUTGET
        (0xFFFFFFFE, b"", Status.TOO_MANY_OPS),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
async def test_malformed_compounds_draw_the_standard_errors(speaker, count, rest, status):
    assert await status_after_sequence(speaker, count, rest) == status


async def test_a_compound_cut_anywhere_is_bad_xdr(speaker):
    whole = wire.CALL_HEAD.to_bytes(wire.CallHead(b"tag", 1, 1)) + encoded(*speaker.sequence())
    for size in range(0, len(whole), 4):
        assert await raw_status(speaker, whole[:size]) == Status.BADXDR
    assert await raw_status(speaker, whole) == Status.OK


async def test_every_operation_answers_nonsense_with_a_status(speaker):
    chance, words = random.Random(5), [0, 0, 0, 0, 1, 1, 2, 3, 4, 1 << 31, 0xFFFFFFFF]
    places = [encoded(ROOT), encoded(ops.PUTFH, await speaker.handle(b"file"))]
    for number in range(ops.LAST_OPERATION[2] + 1):
        for place in places * 6:
            nonsense = b"".join(map(WORD.to_bytes, [number, *chance.choices(words, k=24)]))
            status = await status_after_sequence(speaker, 3, place + encoded(ops.SAVEFH) + nonsense)
            assert status in set(Status) - {Status.SERVERFAULT, Status.SEQ_MISORDERED}


async def test_a_session_gets_no_more_than_the_limits(bench):
    speaker = await bench.client(terms=TERMS._make([*[0xFFFFFFFF] * 6, []]))
    most = limits.MAX_REQUEST, limits.MAX_RESPONSE, limits.MAX_CACHED, wire.MAX_OPERATIONS
    assert speaker.terms == (0, *most, limits.MAX_SLOTS, [])
    tiny = speaker.creation(2, TERMS._replace(max_request=20))
    assert (await speaker.send(tiny)).status == Status.TOOSMALL


async def test_a_session_holds_its_client_to_its_terms(bench):
    terms = TERMS._replace(max_request=2000, max_response=2000, max_cached=500, max_operations=30)
    speaker = await bench.client(terms=terms)
    at = ops.PUTFH, await speaker.handle(b"file")
    write = ops.WRITE, (ANONYMOUS, 0, Stability.UNSTABLE, memoryview(bytes(2000)))
    assert await speaker.status(at, write, slot=1) == Status.REQ_TOO_BIG
    assert await speaker.status(*[ROOT] * 30, slot=2) == Status.TOO_MANY_OPS
    assert await speaker.status(at, *[(ops.GETATTR, 0xFFFFFF)] * 20) == Status.REP_TOO_BIG
    assert await speaker.status(at, *[ops.GETFH] * 20, cache=True) == Status.REP_TOO_BIG_TO_CACHE


async def test_sessions_of_one_client_are_limited(speaker):
    for sequence in range(2, limits.MAX_SESSIONS + 1):
        await speaker.alone(speaker.creation(sequence))
    assert (await speaker.send(speaker.creation(sequence + 1))).status == Status.NOSPC


async def test_sessions_shrink_when_there_are_many_slots(bench, speaker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_SLOTS", TERMS.slots)
    assert (await bench.client()).terms.slots == limits.FEW_SLOTS


@pytest.mark.parametrize("limit", ["MAX_CLIENTS", "MAX_CLIENTS_PER_HOST"])
async def test_new_clients_displace_only_the_unconfirmed(bench, speaker, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    unconfirmed = await bench.stranger()
    await unconfirmed.alone(unconfirmed.introduction())
    await bench.client()
    assert (await unconfirmed.send(unconfirmed.introduction())).status == Status.JUKEBOX
    assert await speaker.status() == Status.OK


async def test_opens_of_one_client_are_limited(bench, speaker, export, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATES", 2)
    await speaker.open(b"file", owner=b"first")
    at, opened = await speaker.open(b"file")
    assert await speaker.status(ROOT, opening(b"file", owner=b"third")) == Status.NOSPC
    assert await speaker.status(at, locking(opened)) == Status.NOSPC
    assert await speaker.status(ROOT, opening(b"new", create=CREATING)) == Status.NOSPC
    assert not (export / "new").exists()
    await (await bench.client()).open(b"file")
    await speaker.ok(at, (ops.CLOSE, (0, opened)), ROOT, opening(b"new", create=CREATING))


async def test_locked_ranges_of_one_client_are_limited(speaker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RANGES", 2)
    at, opened = await speaker.open(b"file")
    await speaker.ok(at, locking(opened, 0), locking(opened, 20))
    assert await speaker.status(at, locking(opened, 40)) == Status.NOSPC
    split = ops.LOCKU, (LockType.WRITE, 0, CURRENT, 4, 1)
    assert await speaker.status(at, locking(opened, 0), split) == Status.NOSPC
    await speaker.ok(at, locking(opened, 10), locking(opened, 40))  # the first merges all three


async def test_a_full_server_drops_a_lapsed_client(bench, mock_clock, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_STATES", 1)
    await bench.serve(lease_time=10)
    silent, other = await bench.client(), await bench.client()
    await silent.open(b"file")
    assert await other.status(ROOT, opening(b"file")) == Status.NOSPC
    await wait(mock_clock, 11, other)
    assert await other.when_not(Status.NOSPC, ROOT, opening(b"file")) == Status.OK
    assert await silent.status() == Status.BADSESSION


async def test_opens_of_removed_files_do_not_pile_up(speaker, export, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATES", 6)
    at_kept, kept = await speaker.open(b"file")
    for _ in range(8):
        at, opened = await speaker.open(b"new", create=CREATING)
        await speaker.ok(ROOT, (ops.REMOVE, b"new"))
        # Linux closes in this way, and then forgets the open.
        assert await speaker.status(at, (ops.GETATTR, 8), (ops.CLOSE, (0, opened))) == Status.STALE
        assert await speaker.status(at, (ops.READ, (opened, 0, 1))) == Status.STALE
    await speaker.ok(at_kept, (ops.CLOSE, (0, kept)))
    await speaker.alone((ops.DESTROY_SESSION, speaker.session))
    await speaker.alone((ops.DESTROY_CLIENTID, speaker.client_id))

"""Byte-range locks, and the leases that they depend on."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulps
from tests.nfs.v4.speaking import locking, opening, results_of, wait
from tests.support.commands import Server
from ulps.nfs.errors import Status
from ulps.nfs.v4.ranges import Range, locked, unlocked
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import CURRENT, TO_THE_END, Owner
from ulps.nfs.v4.wire.state import READING, Claim, Conflict, Delegation, LockType

READ, WRITE = LockType.READ, LockType.WRITE


@pytest.fixture(autouse=True)
def file(export):
    (export / "file").touch()


def asking(offset, length, kind=WRITE, owner=b"asker"):
    return ops.LOCKT, (kind, offset, length, Owner(0, owner))


def unlocking(state, offset, length):
    return ops.LOCKU, (WRITE, 0, state, offset, length)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 8), st.none() | st.booleans())))
def test_ranges_behave_as_a_lock_on_each_byte(requests):
    held, each_byte = [], {}
    for start, length, exclusive in requests:
        end = start + length
        if exclusive is None:
            held = unlocked(held, start, end)
        else:
            held = locked(held, Range(start, end, exclusive))
        each_byte |= dict.fromkeys(range(start, end), exclusive)
    spelled_out = [(at, lock.exclusive) for lock in held for at in range(lock.start, lock.end)]
    assert spelled_out == sorted(item for item in each_byte.items() if item[1] is not None)
    for left, right in itertools.pairwise(held):
        assert (left.end, left.exclusive) != (right.start, right.exclusive)


async def test_a_refusal_describes_the_lock_in_the_way(bench, speaker):
    rival = await bench.client()
    at, mine = await speaker.open(b"file")
    _, theirs = await rival.open(b"file")
    await speaker.ok(at, locking(mine, 10, TO_THE_END, READ, owner=b"holder"))
    for step in (locking(theirs, 0, 11, owner=b"holder"), asking(1 << 63, 1)):
        reply = await rival.reply(at, step)
        assert reply.status == Status.DENIED
        assert results_of(reply)[-1] == Conflict(10, TO_THE_END, READ, Owner(0, b"holder"))
    await rival.ok(at, locking(theirs, 0, 10), locking(theirs, 10, 10, READ))


async def test_owners_of_one_client_exclude_each_other_but_not_themselves(speaker):
    at, opened = await speaker.open(b"file")
    first = await speaker.ok(at, locking(opened, kind=READ))
    upgraded = await speaker.ok(at, (ops.LOCK, (WRITE, False, 0, 10, (False, (first, 0)))))
    assert upgraded == first._replace(sequence=2)
    assert await speaker.status(at, asking(0, 10, owner=b"o")) == Status.OK
    assert await speaker.status(at, locking(opened, kind=READ, owner=b"other")) == Status.DENIED


async def test_unlocking_the_middle_leaves_both_ends(speaker):
    at, opened = await speaker.open(b"file")
    await speaker.ok(at, locking(opened, 0, 30), unlocking(CURRENT, 10, 10))
    statuses = [await speaker.status(at, asking(offset, 1)) for offset in (9, 10, 19, 20)]
    assert statuses == [Status.DENIED, Status.OK, Status.OK, Status.DENIED]


async def test_closing_releases_locks(speaker):
    at, opened = await speaker.open(b"file")
    held = await speaker.ok(at, locking(opened))
    await speaker.ok(at, (ops.CLOSE, (0, opened)), asking(0, 10))
    assert await speaker.status(at, unlocking(held, 0, 10)) == Status.BAD_STATEID


async def test_a_state_id_is_freed_only_when_it_holds_nothing(speaker):
    at, opened = await speaker.open(b"file")
    held = await speaker.ok(at, locking(opened))
    for busy in (opened, held):
        assert await speaker.status((ops.FREE_STATEID, busy)) == Status.LOCKS_HELD
    held = await speaker.ok(at, unlocking(held, 0, TO_THE_END))
    await speaker.ok((ops.FREE_STATEID, held))
    assert await speaker.status((ops.FREE_STATEID, held)) == Status.BAD_STATEID


async def test_bad_locks_draw_the_standard_errors(speaker):
    at, opened = await speaker.open(b"file", READING)
    held = await speaker.ok(at, locking(opened, kind=READ))
    for step, status in [
        (locking(opened), Status.OPENMODE),
        (locking(opened, 0, 0, READ), Status.INVAL),
        (locking(opened, 2, TO_THE_END - 1, READ), Status.INVAL),
        (locking(opened, kind=READ, reclaim=True), Status.NO_GRACE),
        (locking(held, kind=READ), Status.BAD_STATEID),
        (unlocking(opened, 0, 10), Status.BAD_STATEID),
        ((ops.CLOSE, (0, held)), Status.BAD_STATEID),
    ]:
        assert await speaker.status(at, step) == status
    assert await speaker.status(ops.PUTROOTFH, asking(0, 1)) == Status.ISDIR


async def test_only_the_silent_client_loses_its_locks(bench, mock_clock):
    await bench.serve(lease_time=10)
    silent, renewing, rival = [await bench.client() for _ in range(3)]
    for holder, offset in ((renewing, 10), (silent, 0)):
        at, opened = await holder.open(b"file")
        await holder.ok(at, locking(opened, offset))
    await wait(mock_clock, 9, renewing, rival)
    assert await rival.status(at, asking(0, 10)) == Status.DENIED
    await wait(mock_clock, 2, renewing, rival)
    assert await rival.when_not(Status.DENIED, at, asking(0, 10)) == Status.OK
    assert await rival.status(at, asking(10, 10)) == Status.DENIED
    assert await silent.status() == Status.BADSESSION
    await silent.begin(reclaiming=True)
    assert await silent.status(at, locking(opened, reclaim=True)) == Status.BAD_STATEID


async def test_a_lapsed_client_keeps_what_nobody_asked_for(bench, mock_clock):
    await bench.serve(lease_time=10)
    idle, holder = await bench.client(), await bench.client()
    at, opened = await holder.open(b"file")
    held = await holder.ok(at, locking(opened))
    await wait(mock_clock, 30)
    assert await idle.status() == Status.BADSESSION
    assert await holder.ok((ops.TEST_STATEID, [opened, held])) == [Status.OK] * 2
    assert await (await bench.client()).status(at, asking(0, 10)) == Status.DENIED
    await bench.serve()
    await (await bench.client(holder.name, reclaiming=True)).ok(
        at, opening((Claim.PREVIOUS, Delegation.NONE)), locking(CURRENT, reclaim=True)
    )


async def test_a_lock_belongs_to_the_open_that_it_was_last_taken_through(speaker):
    at, first = await speaker.open(b"file", READING, owner=b"first")
    _, second = await speaker.open(b"file", owner=b"second")
    shared = await speaker.ok(at, locking(first, 0, 30, READ))
    await speaker.ok(at, locking(second, 10, 10), unlocking(CURRENT, 0, 5))
    assert await speaker.status(at, asking(0, 5)) == Status.OK
    assert await speaker.ok((ops.TEST_STATEID, [shared])) == [Status.OK]
    await speaker.ok(at, (ops.CLOSE, (0, first)))
    statuses = [await speaker.status(at, asking(offset, 1, READ)) for offset in (9, 10, 19, 20)]
    assert statuses == [Status.OK, Status.DENIED, Status.DENIED, Status.OK]


async def test_our_client_says_why_it_cannot_lock_a_read_only_file(export):
    with Server(export, ordinary_user=True, devices=["tcp"]) as server:
        async with (
            ulps.open_filesystem(server.url("tcp")) as filesystem,
            await filesystem.open("new", "wb", permissions=0o444) as new,
        ):
            with pytest.raises(PermissionError, match="to lock it; check its mode"):
                await new.lock()
            await filesystem.chmod("new", 0o644)
            await new.lock()
            await filesystem.chmod("new", 0o444)
            await new.write(b"data")
    assert (export / "new").read_bytes() == b"data"

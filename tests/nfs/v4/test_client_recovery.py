"""Leases, and what becomes of locks when the server forgets them."""

import errno

import pytest
import trio

from tests.api.servers import raises_errno
from tests.nfs.v4.client_meddling import alter, client_of, fail_at, refuse
from tests.targets.helpers import ME, create, walk, write
from ulps.nfs.errors import Status
from ulps.nfs.model import NewAttributes
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.sessions import Notice
from ulps.nfs.v4.wire.state import BOTH, WANT_NO_DELEGATION, Claim


@pytest.fixture(autouse=True)
def file(export):
    (export / "f").write_bytes(b"old")
    return export / "f"


async def owner_on(client):
    return client.locks(ME, await walk(client, "f"), reads=True, writes=True)


async def is_free(bench, offset, length=1, *, exclusive=True):
    async with client_of(bench) as rival:
        try:
            await (await owner_on(rival)).lock(offset, length, exclusive=exclusive)
        except BlockingIOError:
            return False
        return True


async def wait_until_free(bench):
    while not await is_free(bench, 0, 0):  # noqa: ASYNC110 (the server tells nobody)
        await trio.sleep(0.1)


async def test_idle_client_keeps_its_locks(bench, meddler):
    renewals = trio.Semaphore(0)

    async def count(request, send):
        renewals.release()
        return await send(request)

    await bench.serve(lease_time=2)
    async with client_of(bench) as client:
        locks = await owner_on(client)
        await locks.lock(0, 0, exclusive=True)
        meddler.on(ops.SEQUENCE, count, times=4)
        for _ in range(4):  # over a whole lease
            await renewals.acquire()
        assert not await is_free(bench, 0)
        locks.check()


async def test_suspended_client_goes_on_and_reports_its_lost_lock(bench, meddler, file):
    suspended, resumed = trio.Event(), trio.Event()

    async def suspend(request, send):
        suspended.set()
        await resumed.wait()
        return await send(request)

    await bench.serve(lease_time=1)
    async with client_of(bench) as client:
        handle, locks = await walk(client, "f"), await owner_on(client)
        await locks.lock(0, 0, exclusive=True)
        meddler.on(ops.SEQUENCE, suspend)
        await suspended.wait()
        await wait_until_free(bench)
        with raises_errno(errno.ENOLCK):
            await write(client, handle, b"bad")
        resumed.set()
        await create(client, b"new")
        assert await client.read(ME, handle, 0, 9) == (b"old", True)
        for call in (
            locks.lock(0, 1, exclusive=True),
            locks.unlock(0, 1),
            client.setattr(ME, handle, NewAttributes(size=0)),
        ):
            with raises_errno(errno.ENOLCK):
                await call
        assert file.read_bytes() == b"old"
        await locks.released()
        await (await owner_on(client)).lock(0, 0, exclusive=True)
        await write(client, handle, b"new")
    assert file.read_bytes() == b"new"


async def test_locks_are_reclaimed_after_each_restart(bench, file):
    async with client_of(bench) as client:
        handle, locks = await walk(client, "f"), await owner_on(client)
        await locks.lock(0, 0, exclusive=True)
        await locks.unlock(10, 10)
        await locks.lock(30, 10, exclusive=False)
        for data in (b"one", b"two"):
            await bench.serve()
            await write(client, handle, data)
            assert file.read_bytes() == data
        free = [await is_free(bench, at, exclusive=False) for at in (9, 10, 20, 30, 1 << 50)]
        assert free == [False, True, False, True, False]


async def test_reclaim_declines_a_delegation_like_any_open(bench, meddler):
    async with client_of(bench) as client:
        await (await owner_on(client)).lock(0, 0, exclusive=True)
        await bench.serve()
        await client.getattr(ME, client.root)
    opens = [request[ops.OPEN.number] for request in meddler.sent(ops.OPEN)]
    assert {each.claim[0] for each in opens} == {Claim.HANDLE, Claim.PREVIOUS}
    assert {each.access for each in opens} == {BOTH | WANT_NO_DELEGATION}


async def test_refused_reclaim_loses_every_lock_of_the_owner(bench, meddler, file):
    async with client_of(bench) as client:
        handle, locks = await walk(client, "f"), await owner_on(client)
        for at in (0, 10):
            await locks.lock(at, 1, exclusive=True)
        await bench.serve()
        meddler.on(ops.LOCK, lambda request, send: send(request))
        meddler.on(ops.LOCK, fail_at(2, Status.RECLAIM_BAD))
        with raises_errno(errno.ENOLCK):
            await write(client, handle, b"bad")
        await wait_until_free(bench)
    assert file.read_bytes() == b"old"


async def test_release_during_a_reclaim_leaves_nothing(bench, meddler):
    async def release_first(request, send):
        locks.release()
        return await send(request)

    async with client_of(bench) as client:
        locks = await owner_on(client)
        await locks.lock(0, 0, exclusive=True)
        await bench.serve()
        meddler.on(ops.OPEN, release_first)
        await client.getattr(ME, client.root)
        await locks.released()
        assert await is_free(bench, 0)


async def test_lost_session_alone_costs_no_lock(bench, meddler):
    async with client_of(bench) as client:
        handle, locks = await walk(client, "f"), await owner_on(client)
        await locks.lock(0, 0, exclusive=True)
        meddler.on(ops.WRITE, refuse(Status.BADSESSION))
        await write(client, handle, b"new")
        assert len(meddler.sent(ops.LOCK)) == 1
        assert not await is_free(bench, 0)


async def test_notice_of_revocation_finds_the_lost_lock(bench, meddler):
    freed = trio.Event()

    async def note(request, send):
        freed.set()
        return await send(request)

    async with client_of(bench) as client:
        revoked, kept = await owner_on(client), await owner_on(client)
        await revoked.lock(0, 1, exclusive=True)
        await kept.lock(1, 1, exclusive=True)
        notice = Notice.ADMIN_STATE_REVOKED
        meddler.on(ops.ACCESS, alter(ops.SEQUENCE, lambda answer: answer._replace(notices=notice)))
        meddler.on(ops.TEST_STATEID, alter(ops.TEST_STATEID, lambda _: [Status.ADMIN_REVOKED, 0]))
        meddler.on(ops.FREE_STATEID, note)
        await client.access(ME, client.root)
        await freed.wait()
        with raises_errno(errno.ENOLCK):
            revoked.check()
        await kept.lock(2, 1, exclusive=True)


@pytest.mark.parametrize("ending", [trio.TooSlowError, TimeoutError])
async def test_lock_granted_after_its_caller_gave_up_is_given_back(bench, meddler, ending):
    gave_up = trio.Event()

    async def answer_late(request, send):
        reply = await send(request)
        if ending is TimeoutError:
            raise OSError(errno.ETIMEDOUT, "silence")
        scope.deadline = trio.current_time()
        await gave_up.wait()
        return reply

    async with client_of(bench) as client:
        locks = await owner_on(client)
        await locks.lock(10, 10, exclusive=False)
        meddler.on(ops.LOCK, answer_late)
        with pytest.raises(ending), trio.fail_after(60) as scope:
            await locks.lock(0, 0, exclusive=True)
        gave_up.set()
        await locks.unlock(99, 1)  # takes its turn after the undoing
        assert await is_free(bench, 0, 10)
        assert await is_free(bench, 20, 0)
        assert await is_free(bench, 10, exclusive=False)
        assert not await is_free(bench, 10)

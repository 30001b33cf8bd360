"""Slots and retries, when replies are lost and when the server misbehaves."""

import errno
import os

import pytest
import trio

from tests.api.servers import Wrapper, raises_errno, serving
from tests.nfs.v4.client_meddling import alter, client_of, fail_at, refuse, terms
from tests.nfs.v4.client_tours import connect
from tests.targets.helpers import ME, create, walk, write
from ulps.nfs.client import Cursor
from ulps.nfs.errors import Status
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import Packed
from ulps.nfs.v4.wire.compound import Reply


def slots_used(requests):
    return {request[ops.SEQUENCE.number][2] for request in requests}


async def ask_together(client, count):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(client.access, ME, client.root)


async def test_change_whose_reply_is_lost_happens_once(export, transport, meddler):
    class Cutting(Wrapper):
        runs = 0

        async def _cut_after(self, call):
            self.runs += 1
            results = await call
            meddler.link.close()
            return results

        async def rename(self, *arguments):
            return await self._cut_after(self.tree.rename(*arguments))

        async def remove(self, *arguments):
            return await self._cut_after(self.tree.remove(*arguments))

    (export / "a").touch()
    async with (
        serving(Cutting, export, transport) as server,
        connect(server.url, version=4) as client,
    ):
        first_link = meddler.link
        await client.rename(ME, client.root, b"a", client.root, b"b")
        await client.remove(ME, client.root, b"b")
        assert meddler.link is not first_link
    assert (server.runs, os.listdir(export)) == (2, [])


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.parametrize("ending", [trio.TooSlowError, TimeoutError])
async def test_only_slot_survives_an_unanswered_call(bench, export, meddler, arrives, ending):
    async def lose(request, send):
        if arrives:
            await send(request)
        if ending is TimeoutError:
            raise OSError(errno.ETIMEDOUT, "silence")
        scope.deadline = trio.current_time()
        await trio.sleep_forever()

    for name in "ab":
        (export / name).touch()
    meddler.on(ops.CREATE_SESSION, terms(slots=1))
    meddler.on(ops.REMOVE, lose)
    meddler.on(ops.SEQUENCE, alter(ops.SEQUENCE, lambda s: s._replace(target_slot=0)), times=20)
    async with client_of(bench) as client:
        with pytest.raises(ending), trio.fail_after(60) as scope:
            await client.remove(ME, client.root, b"a")
        await client.remove(ME, client.root, b"b")
    assert os.listdir(export) == ([] if arrives else ["a"])
    assert slots_used(meddler.sent(ops.REMOVE)) == {0}
    assert len(meddler.sent(ops.CREATE_SESSION)) == 1


async def test_number_of_slots_follows_the_server(bench, meddler):
    async with client_of(bench) as client:
        meddler.on(ops.ACCESS, alter(ops.SEQUENCE, lambda s: s._replace(target_slot=2)), times=21)
        await ask_together(client, 1)
        await ask_together(client, 20)
        assert slots_used(meddler.sent(ops.ACCESS)) == {0, 1, 2}
        await ask_together(client, 20)
        assert len(slots_used(meddler.sent(ops.ACCESS))) > 3


async def test_small_session_is_not_exceeded(bench, export, meddler):
    meddler.on(ops.CREATE_SESSION, terms(max_operations=8, max_request=9000, max_response=11000))
    async with client_of(bench) as client:
        assert (client.limits.max_write, client.limits.max_read) == (4096, 8192)
        file = (await create(client, b"a")).handle
        assert (await write(client, file, bytes(10000))).length == 4096
        await client.rename(ME, client.root, b"a", client.root, b"b")
    assert max(map(len, meddler.requests)) <= 8
    assert os.listdir(export) == ["b"]


@pytest.mark.parametrize(
    ("script", "sessions"),
    [
        (refuse(Status.JUKEBOX), 1),
        (fail_at(2, Status.JUKEBOX), 1),
        (fail_at(6, Status.GRACE), 1),
        (refuse(Status.SEQ_MISORDERED), 3),
        (refuse(Status.BADSLOT), 3),
        (refuse(Status.BADSESSION), 3),
        (refuse(Status.EXPIRED), 3),
    ],
)
async def test_passing_refusal_is_ridden_out(bench, export, meddler, script, sessions):
    (export / "a").touch()
    meddler.on(ops.REMOVE, script, times=2)
    async with client_of(bench) as client:
        await client.remove(ME, client.root, b"a")
    assert not os.listdir(export)
    assert len(meddler.sent(ops.CREATE_SESSION)) == sessions


@pytest.mark.parametrize("status", [Status.JUKEBOX, Status.BADSESSION, Status.SEQ_MISORDERED])
async def test_lasting_refusal_ends_with_the_timeout(bench, meddler, status):
    async with client_of(bench, timeout=0.5) as client:
        meddler.on(ops.ACCESS, refuse(status), times=1000)
        with pytest.raises(OSError, check=lambda error: error.status == status):
            await client.access(ME, client.root)
        await client.getattr(ME, client.root)


async def test_grace_outlasts_the_timeout(bench, export, meddler):
    async with client_of(bench, timeout=0.5) as client:
        meddler.on(ops.OPEN, fail_at(3, Status.GRACE), times=6)
        await create(client, b"a")
    assert os.listdir(export) == ["a"]


@pytest.mark.parametrize("index", [0, 1])
async def test_uncached_reply_repeats_only_what_is_harmless(bench, export, meddler, index):
    async def forget(request, send):
        results = (await send(request)).results
        failure = results[index][0], (Status.RETRY_UNCACHED_REP, None)
        return Reply(Status.RETRY_UNCACHED_REP, b"", [*results[:index], failure])

    (export / "a").write_bytes(b"data")
    async with client_of(bench) as client:
        meddler.on(ops.READ, forget)
        meddler.on(ops.REMOVE, forget)
        assert await client.read(ME, await walk(client, "a"), 0, 9) == (b"data", True)
        with pytest.raises(OSError, match="check whether the change was made"):
            await client.remove(ME, client.root, b"a")
        await client.getattr(ME, client.root)
    assert len(meddler.sent(ops.REMOVE)) == len(meddler.sent(ops.CREATE_SESSION)) == 1


async def test_failure_after_the_change_neither_repeats_nor_denies_it(bench, export, meddler):
    async with client_of(bench) as client:
        meddler.on(ops.OPEN, fail_at(4, Status.JUKEBOX))
        meddler.on(ops.REMOVE, fail_at(7, Status.JUKEBOX))
        assert (await create(client, b"a")).handle == await walk(client, "a")
        assert ops.CLOSE.number in meddler.requests[-2]
        assert (await client.remove(ME, client.root, b"a")).after is None
    assert len(meddler.sent(ops.OPEN)) == len(meddler.sent(ops.REMOVE)) == 1


async def test_change_that_slips_in_between_voids_the_earlier_version(bench, meddler):
    async with client_of(bench) as client:
        await create(client, b"a")
        meddler.on(ops.REMOVE, alter(ops.REMOVE, lambda info: info._replace(after=1)))
        assert (await client.remove(ME, client.root, b"a")).before is None


def renamed(name):
    return alter(
        ops.READDIR, lambda page: page._replace(entries=[page.entries[0]._replace(name=name)])
    )


def rearranged(change):
    async def script(request, send):
        reply = await send(request)
        return reply._replace(results=change(reply.results))

    return script


@pytest.mark.parametrize(
    "script",
    [
        *map(renamed, [b"../x", b"", b"a\0"]),
        alter(ops.READDIR, lambda page: page._replace(entries=[], at_end=False)),
        alter(ops.GETATTR, lambda packed: packed._replace(values=packed.values[:-4])),
        alter(ops.GETATTR, lambda packed: packed._replace(mask=1 << 200)),
        alter(ops.GETATTR, lambda _: Packed(0, b"")),
        alter(ops.SEQUENCE, lambda answer: answer._replace(slot=1 << 30)),
        rearranged(lambda results: results[:-1]),
        rearranged(lambda results: results[::-1]),
        rearranged(lambda results: []),
    ],
)
async def test_nonsense_is_an_error_and_harms_no_later_call(bench, export, meddler, script):
    (export / "a").touch()
    async with client_of(bench) as client:
        meddler.on(ops.READDIR, script)
        with raises_errno(errno.EPROTO):
            await client.readdir(ME, client.root, Cursor())
        [entry] = (await client.readdir(ME, client.root, Cursor())).entries
        assert entry.name == b"a"

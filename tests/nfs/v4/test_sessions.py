"""Client IDs, sessions, and requests that run exactly once."""

import errno
import os

import pytest
import trio
import trio.testing

from tests.api.servers import Wrapper, serving
from tests.nfs.v4.speaking import ME, TERMS, connect, locking, results_of
from tests.support.transports import address_of
from ulps.nfs.errors import Status
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import ANONYMOUS
from ulps.nfs.v4.wire.sessions import Direction, ExchangeFlag, Protection, SessionFlag
from ulps.targets import serve_directory

SOMEONE_ELSE = ME._replace(uid=ME.uid + 1)
REMOVAL = ops.PUTROOTFH, (ops.REMOVE, b"file")


@pytest.fixture(autouse=True)
def file(export):
    (export / "file").write_bytes(b"x" * 8000)
    return export / "file"


def altered(step, **changes):
    return step[0], step[1]._replace(**changes)


@pytest.mark.parametrize("minor", [0, 3])
async def test_other_minor_versions_are_refused(speaker, minor):
    reply = await speaker.send(ops.PUTROOTFH, minor=minor, tag=b"tag")
    assert reply == (Status.MINOR_VERS_MISMATCH, b"tag", [])


async def test_4_2_operations_are_illegal_in_4_1(speaker):
    assert await speaker.status((ops.SEEK, (ANONYMOUS, 0, 0)), minor=1) == Status.OP_ILLEGAL


async def test_sequence_must_come_first_and_only_there(speaker):
    assert (await speaker.send(ops.PUTROOTFH)).status == Status.OP_NOT_IN_SESSION
    assert await speaker.status(speaker.sequence(slot=1)) == Status.SEQUENCE_POS
    assert (await speaker.send(speaker.introduction(), ops.PUTROOTFH)).status == Status.NOT_ONLY_OP


async def test_backchannel_persistence_and_pnfs_are_declined(bench):
    speaker = await bench.stranger()
    known = await speaker.alone(speaker.introduction(flags=ExchangeFlag.USE_PNFS_MDS))
    assert known.flags == ExchangeFlag.USE_NON_PNFS
    speaker.client_id = known.client_id
    made = await speaker.alone(speaker.creation(known.sequence, flags=sum(SessionFlag)))
    assert made.flags == 0
    either = ops.BIND_CONN_TO_SESSION, (made.session, Direction.FORE_OR_BOTH, False)
    assert (await speaker.alone(either)).direction == Direction.FORE
    back = ops.BIND_CONN_TO_SESSION, (made.session, Direction.BACK, False)
    assert (await speaker.send(back)).status == Status.INVAL


async def test_a_flag_of_4_2_is_refused_in_4_1(speaker):
    step = speaker.introduction(flags=ExchangeFlag.SUPP_FENCE_OPS)
    assert (await speaker.send(step, minor=1)).status == Status.INVAL
    assert (await speaker.send(step, minor=2)).status == Status.OK


async def test_protection_that_needs_kerberos_is_refused(speaker):
    protection = Protection.MACHINE_CREDENTIALS, (0, 0)
    reply = await speaker.send((ops.EXCHANGE_ID, (bytes(8), b"name", 0, protection, [])))
    assert reply.status == Status.INVAL


async def test_a_host_that_may_use_no_export_gets_no_client_id(bench):
    await bench.serve(allow="192.0.2.1")
    speaker = await bench.stranger()
    assert (await speaker.send(speaker.introduction())).status == Status.ACCES


async def test_create_session_runs_once(bench):
    speaker = await bench.stranger()
    known = await speaker.alone(speaker.introduction())
    speaker.client_id = known.client_id
    first = await speaker.alone(speaker.creation(known.sequence))
    assert await speaker.alone(speaker.creation(known.sequence)) == first
    assert (
        await speaker.send(speaker.creation(known.sequence + 2))
    ).status == Status.SEQ_MISORDERED
    assert (await speaker.alone(speaker.creation(known.sequence + 1))).session != first.session


async def test_another_user_cannot_take_a_name_in_use(speaker):
    reply = await speaker.send(speaker.introduction(b"restart!"), who=SOMEONE_ELSE)
    assert reply.status == Status.CLID_INUSE
    assert await speaker.status() == Status.OK


async def test_a_restarted_client_loses_its_locks_once_it_is_confirmed(bench, speaker):
    at, opened = await speaker.open(b"file")
    await speaker.ok(at, locking(opened))
    rival, again = await bench.client(), await bench.stranger(speaker.name)
    _, rivals = await rival.open(b"file")
    await again.alone(again.introduction(b"restart!"))
    assert await rival.status(at, locking(rivals)) == Status.DENIED
    await again.begin(verifier=b"restart!")
    assert await rival.status(at, locking(rivals)) == Status.OK
    assert await speaker.status() == Status.BADSESSION


async def test_a_client_id_ends_only_after_its_sessions(bench, speaker):
    leave, end = (ops.DESTROY_CLIENTID, speaker.client_id), (ops.DESTROY_SESSION, speaker.session)
    assert (await speaker.send(leave)).status == Status.CLIENTID_BUSY
    elsewhere = await bench.stranger()
    assert (await elsewhere.send(end)).status == Status.CONN_NOT_BOUND_TO_SESSION
    await speaker.alone(end)
    assert await speaker.status() == Status.BADSESSION
    await speaker.alone(leave)
    assert (await speaker.send(leave)).status == Status.STALE_CLIENTID


async def test_a_retry_on_a_new_connection_gets_the_first_reply(bench, speaker, file):
    steps = speaker.sequence(cache=True), *REMOVAL
    first = await speaker.send(*steps)
    assert first.status == Status.OK
    file.touch()
    await speaker.hang_up()
    assert await (await bench.stranger()).send(*steps) == first
    assert file.exists()


async def test_a_retry_gets_the_first_failure_too(speaker, file):
    file.unlink()
    steps = speaker.sequence(cache=True), *REMOVAL
    assert (await speaker.send(*steps)).status == Status.NOENT
    file.touch()
    assert (await speaker.send(*steps)).status == Status.NOENT


async def test_a_retry_waits_for_the_first_copy(export):
    class Slow(Wrapper):
        calls, began, may_end = 0, trio.Event(), trio.Event()

        async def remove(self, *arguments):
            self.calls += 1
            self.began.set()
            await self.may_end.wait()
            return await self.tree.remove(*arguments)

    async def retry(second):
        assert (await second.send(*steps)).status == Status.OK

    async with serving(Slow, export, "tcp") as tree:
        async with connect(address_of(tree.url)) as first, trio.open_nursery() as lost:
            await first.begin()
            steps = first.sequence(cache=True), *REMOVAL
            lost.start_soon(first.send, *steps)
            await tree.began.wait()
            lost.cancel_scope.cancel()
        async with connect(address_of(tree.url)) as second, trio.open_nursery() as nursery:
            nursery.start_soon(retry, second)
            await trio.testing.wait_all_tasks_blocked()
            await second.send(first.sequence(slot=1))  # answered only after the retry has arrived
            tree.may_end.set()
    assert (tree.calls, os.listdir(export)) == (1, [])


async def test_an_uncached_reply_is_not_made_again(speaker):
    at = ops.PUTFH, await speaker.handle(b"file")
    steps = speaker.sequence(), at, (ops.READ, (ANONYMOUS, 0, 8000))
    assert (await speaker.send(*steps)).status == Status.OK
    reply = await speaker.send(*steps)
    assert [status for _, (status, _) in reply.results] == [Status.OK, Status.RETRY_UNCACHED_REP]


async def test_a_cached_read_keeps_its_own_bytes(speaker, file):
    at = ops.PUTFH, await speaker.handle(b"file")
    steps = speaker.sequence(cache=True), at, (ops.READ, (ANONYMOUS, 0, 99))
    await speaker.send(*steps)
    file.write_bytes(b"y" * 99)
    await speaker.ok(*steps[1:], slot=1)
    assert results_of(await speaker.send(*steps))[-1].data == b"x" * 99


async def test_a_lone_sequence_is_always_cached(speaker):
    step, tag = speaker.sequence(), b"t" * 1000
    assert await speaker.send(step, tag=tag) == await speaker.send(step, tag=tag)


async def test_bad_sequences_leave_the_slot_alone(speaker):
    step = speaker.sequence()
    first = await speaker.send(step, ops.PUTROOTFH)
    number = step[1].sequence
    for changes, status in [
        ({"sequence": number + 2}, Status.SEQ_MISORDERED),
        ({"sequence": number - 1}, Status.SEQ_MISORDERED),
        ({"slot": 1, "sequence": 0}, Status.SEQ_MISORDERED),
        ({"slot": TERMS.slots}, Status.BADSLOT),
        ({"session": bytes(16)}, Status.BADSESSION),
    ]:
        assert (await speaker.send(altered(step, **changes), ops.PUTROOTFH)).status == status
    for false_retry in (speaker.send(step, ops.PUTROOTFH, who=SOMEONE_ELSE), speaker.send(step)):
        assert (await false_retry).status == Status.SEQ_FALSE_RETRY
    assert await speaker.send(step, ops.PUTROOTFH) == first


@pytest.mark.parametrize("seconds", [0, 3601, 1.5])
async def test_an_unusable_lease_time_is_refused(export, seconds):
    with pytest.raises(OSError, match="give 1 to 3600 seconds") as caught:
        await serve_directory(export, listen="127.0.0.1:0", lease_time=seconds)
    assert caught.value.errno == errno.EINVAL


async def test_a_restarted_client_keeps_its_locks_until_its_old_writes_end(export):
    class Slow(Wrapper):
        began, may_end = trio.Event(), trio.Event()

        async def write(self, *arguments):
            self.began.set()
            await self.may_end.wait()
            return await self.tree.write(*arguments)

    async with serving(Slow, export, "tcp") as tree, connect(address_of(tree.url)) as speaker:
        at, opened = await (await speaker.begin()).open(b"file")
        held = await speaker.ok(at, locking(opened))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(speaker.ok, at, (ops.WRITE, (held, 0, 0, b"old")))
            await tree.began.wait()
            known = await speaker.alone(speaker.introduction(b"rebooted"))
            speaker.client_id = known.client_id
            early = await speaker.send(speaker.creation(known.sequence))
            tree.may_end.set()
        assert early.status == Status.JUKEBOX
        await speaker.alone(speaker.creation(known.sequence))

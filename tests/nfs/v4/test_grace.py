"""Reclaiming after a restart, and the record that decides who may."""

import logging
import shutil
import signal
from contextlib import AsyncExitStack

import pytest
import trio

from tests.nfs.v4.speaking import connect, locking, opening, wait
from tests.support.commands import Server
from ulps.nfs.errors import Status
from ulps.nfs.v4.server import grace
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.attributes import Attribute, pack, unpack
from ulps.nfs.v4.wire.basics import ANONYMOUS, CURRENT
from ulps.nfs.v4.wire.state import BOTH, READING, WRITING, Claim, CreateHow, Delegation
from ulps.targets.register import open_register

ROOT, COMPLETE = ops.PUTROOTFH, (ops.RECLAIM_COMPLETE, False)
PREVIOUS = Claim.PREVIOUS, Delegation.NONE
RECLAIM = opening(PREVIOUS), locking(CURRENT, reclaim=True)
TAKE = opening((Claim.HANDLE, None)), locking(CURRENT)


@pytest.fixture(autouse=True)
def file(export):
    (export / "file").touch()


async def lock_file(speaker):
    at = ops.PUTFH, await speaker.handle(b"file")
    await speaker.ok(at, *TAKE)
    return at


async def return_of(bench, speaker):
    return await bench.client(speaker.name, reclaiming=True)


async def name_of_server(speaker):
    return (await speaker.alone(speaker.introduction())).major_owner


def record_in(state_dir):
    [path] = state_dir.glob("nfs-*/clients")
    return path


async def test_new_state_needs_reclaim_complete_once(bench):
    speaker = await bench.client(reclaiming=True)
    assert await speaker.status(ROOT, opening(b"file")) == Status.GRACE
    await speaker.ok(COMPLETE, ROOT, opening(b"file"))
    assert await speaker.status(COMPLETE) == Status.COMPLETE_ALREADY


async def test_a_lock_outlives_a_killed_server(export):
    with Server(export, "--no-root-squash", "--lease-time", "77", devices=["tcp"]) as server:
        async with connect(server.address) as holder:
            at = await lock_file(await holder.begin())
            name = await name_of_server(holder)
            lease = await holder.ok(at, (ops.GETATTR, Attribute.LEASE_TIME.bit))
            assert unpack(lease) == (77,)
        server.stop(signal.SIGKILL)
        server.start()
        async with connect(server.address, holder.name) as holder, connect(server.address) as rival:
            assert await name_of_server(holder) == name
            await rival.begin(reclaiming=True)
            assert await rival.status(at, *RECLAIM) == Status.NO_GRACE
            assert await rival.status(COMPLETE, at, *TAKE) == Status.GRACE
            await holder.begin(reclaiming=True)
            await holder.ok(at, *RECLAIM, COMPLETE)
            assert await rival.status(at, *TAKE) == Status.DENIED
            assert await holder.status(at, *RECLAIM) == Status.NO_GRACE


async def test_nobody_waits_when_nobody_can_reclaim(bench, speaker):
    at = await lock_file(speaker)
    await speaker.ok(at, TAKE[0], (ops.CLOSE, (0, CURRENT)))
    await speaker.alone((ops.DESTROY_SESSION, speaker.session))
    await speaker.alone((ops.DESTROY_CLIENTID, speaker.client_id))
    passer_by = await bench.client()
    await passer_by.ok(at, TAKE[0], (ops.CLOSE, (0, CURRENT)))
    await bench.serve()
    await (await bench.client()).ok(at, opening((Claim.HANDLE, None), BOTH, BOTH), TAKE[1])


@pytest.mark.parametrize(("deny", "status"), [(0, Status.OK), (WRITING, Status.GRACE)])
async def test_only_what_a_reclaim_could_conflict_with_waits(bench, speaker, deny, status):
    at, _ = await speaker.open(b"file", READING, deny)
    await bench.serve()
    rival = await bench.client()
    assert await rival.status(ROOT, opening(b"file", READING, READING)) == Status.GRACE
    assert await rival.status(at, (ops.READ, (ANONYMOUS, 0, 1))) == status
    assert await rival.status(at, *TAKE) == status


async def test_a_client_that_held_no_lock_reclaims_none(bench, speaker):
    at, _ = await speaker.open(b"file")
    await bench.serve()
    assert await (await return_of(bench, speaker)).status(at, *RECLAIM) == Status.RECLAIM_BAD


async def test_a_creator_reclaims_its_read_only_file(export):
    create = CreateHow.GUARDED, pack(Attribute.MODE.bit, [0o444])
    with Server(export, ordinary_user=True, devices=["tcp"]) as server:
        async with connect(server.address) as speaker:
            at, _ = await (await speaker.begin()).open(b"new", create=create)
        server.restart()
        async with connect(server.address, speaker.name) as speaker:
            await speaker.begin(reclaiming=True)
            assert await speaker.status(at, opening(PREVIOUS)) == Status.OK


async def test_a_restart_during_grace_forgets_nobody(bench, speaker):
    at = await lock_file(speaker)
    await bench.serve()
    await (await bench.client()).open(b"file")
    await bench.serve()
    assert await (await return_of(bench, speaker)).status(at, *RECLAIM) == Status.OK


@pytest.mark.parametrize("began_to_reclaim", [False, True])
async def test_whoever_missed_one_grace_period_gets_no_second(bench, mock_clock, began_to_reclaim):
    await bench.serve(lease_time=10)
    late = await bench.client()
    at = await lock_file(late)
    await bench.serve(lease_time=10)
    rival, late = await bench.client(), await return_of(bench, late)
    if began_to_reclaim:
        await late.ok(at, opening(PREVIOUS))
    await wait(mock_clock, 9, late, rival)
    assert await rival.status(at, *TAKE) == Status.GRACE
    await wait(mock_clock, 2, late, rival)
    assert await rival.when_not(Status.GRACE, at, *TAKE) == Status.OK
    await bench.serve()
    assert await (await return_of(bench, late)).status(at, opening(PREVIOUS)) == Status.NO_GRACE
    assert await (await return_of(bench, rival)).status(at, *RECLAIM) == Status.OK


async def test_a_lapsed_client_cannot_reclaim(bench, mock_clock):
    await bench.serve(lease_time=10)
    silent = await bench.client()
    at = await lock_file(silent)
    await wait(mock_clock, 11)
    assert await (await bench.client()).when_not(Status.DENIED, at, *TAKE) == Status.OK
    await bench.serve()
    assert await (await return_of(bench, silent)).status(at, *RECLAIM) == Status.NO_GRACE


async def test_grace_lasts_for_the_longer_lease_and_while_reclaims_come(autojump_clock):
    register = grace.Register()
    register.previous, register.previous_lease = {b"name": grace.Stake.OPENS}, 30
    period, start = grace.Grace(register, lease=5), trio.current_time()
    period.begin()
    assert period.ends == start + 30
    while trio.current_time() < period.ends:
        period.admit_reclaim(b"name", grace.Stake.OPENS)
        await trio.sleep(1)
    assert period.ends == start + 60


@pytest.mark.parametrize("damage", [b"", b"ulps-nfs-clients 1\n{", b"ulps-nfs-clients 1\n[]\n"])
async def test_a_damaged_record_allows_no_reclaim(bench, speaker, caplog, damage):
    at = await lock_file(speaker)
    record_in(bench.state_dir).write_bytes(damage)
    await bench.serve()
    assert "is damaged, so NFSv4 clients cannot reclaim" in caplog.text
    assert await (await return_of(bench, speaker)).status(at, *RECLAIM) == Status.NO_GRACE
    await lock_file(await bench.client())


async def test_a_record_that_cannot_be_updated_is_removed(bench, speaker, caplog):
    record = record_in(bench.state_dir)
    record.with_suffix(".new").mkdir()
    with caplog.at_level(logging.ERROR):
        await lock_file(speaker)
    assert "cannot record clients" in caplog.text
    assert not record.exists()


async def test_a_state_directory_that_is_read_only_costs_only_the_record(export):
    with Server(export, ordinary_user=True, devices=["tcp"]) as server:
        server.stop()
        shutil.rmtree(record_in(server.state_dir).parent)
        server.state_dir.chmod(0o500)
        server.start()
        server.state_dir.chmod(0o700)
        assert "NFSv4 locks will not survive a restart: cannot keep state in" in server.log
        async with connect(server.address) as speaker:
            await lock_file(await speaker.begin())


async def test_a_newer_record_is_refused_and_left_alone(tmp_path, export):
    async with open_register(tmp_path / "state", export, []):
        record = record_in(tmp_path / "state")
    record.write_bytes(b"ulps-nfs-clients 2\n")
    with pytest.raises(OSError, match=r"from a newer ulps.*--state-dir"):
        async with open_register(tmp_path / "state", export, []):
            pass
    assert record.read_bytes() == b"ulps-nfs-clients 2\n"


async def test_servers_that_share_a_state_directory_keep_their_own_names(tmp_path, export):
    async def names(*servers):
        async with AsyncExitStack() as stack:
            registers = [open_register(tmp_path / "state", *server) for server in servers]
            return [(await stack.enter_async_context(each)).server_name for each in registers]

    one, two, other = (export, ["[::1]:1"]), (export, ["[::1]:2"]), (tmp_path, ["[::1]:0"])
    first = await names(one, two, other, other)
    assert len(set(first)) == 4
    assert await names(other, two, one) == [first[2], first[1], first[0]]
    assert await names((tmp_path, ["[::1]:40000"])) == [first[2]]

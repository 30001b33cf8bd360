"""Lost connections, restarted targets and cancelled calls."""

import errno
import random
import signal

import pytest
import trio

import ulps
from tests.api.servers import raises_errno
from tests.initiator.portals import MIB, SIZE, Device, Store, offering
from tests.support.targets import Target
from ulps.iscsi.chap import Account
from ulps.scsi.commands import Opcode

READ_6 = bytes([0x08, 0, 0, 0, 1, 0])


async def cancel_when(event, function, *arguments):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(function, *arguments)
        await event.wait()
        nursery.cancel_scope.cancel()


async def test_unanswered_write_is_sent_again_in_the_same_session(portal, store, device):
    async with ulps.open_disk(portal.url()) as disk:
        async with trio.open_nursery() as nursery:
            hold = store.hold_next()
            nursery.start_soon(disk.pwrite, b"x" * MIB, 0)
            await hold.reached.wait()
            portal.cut()
            hold.released.set()
        assert await disk.pread(MIB, 0) == b"x" * MIB
    first, second = device.ports
    assert first == second
    assert device.seen.count(Opcode.WRITE_16) == 2


async def test_raw_command_is_not_sent_again(portal, store, device):
    async def cut_it():
        await hold.reached.wait()
        portal.cut()
        hold.released.set()

    async with ulps.open_disk(portal.url()) as disk, trio.open_nursery() as nursery:
        hold = store.hold_next()
        nursery.start_soon(cut_it)
        with raises_errno(errno.ECONNRESET):
            await disk.command(READ_6, read=512)
        assert await disk.pread(512, 0) == bytes(512)
    assert device.seen.count(Opcode.READ_6) == 1


@pytest.mark.parametrize(
    ("change", "number"),
    [
        ({"accounts": [Account("user", b"another secret")]}, errno.EACCES),
        ({"denial": "a rule"}, errno.EACCES),
    ],
)
async def test_a_denied_reconnection_fails_calls_with_its_cause(portal, device, change, number):
    async with ulps.open_disk(portal.url()) as disk:
        portal.server.offer(offering(device, **change))
        with raises_errno(number):
            await disk.pread(512, 0)
        portal.server.offer(offering(device))
        assert await disk.pread(512, 0) == bytes(512)


async def test_calls_wait_for_a_target_that_its_portal_does_not_have_yet(portal, device, caplog):
    async with ulps.open_disk(portal.url()) as disk, trio.open_nursery() as nursery:
        portal.server.offer(offering(device, names=[]))
        caplog.clear()
        nursery.start_soon(disk.pwrite, b"x" * 512, 0)
        while len(caplog.records) < 2:  # noqa: ASYNC110 (each refused login is logged)
            await trio.sleep(0.01)
        portal.server.offer(offering(device))
    assert device.seen.count(Opcode.WRITE_16) == 1


async def test_no_call_goes_to_a_disk_that_took_the_place_of_ours(portal):
    other = Device(Store(), identity=b"2" * 16)
    async with ulps.open_disk(portal.url(timeout=1)) as disk:
        portal.server.offer(offering(other))
        with raises_errno(errno.ESTALE):
            await disk.pread(512, 0)
    assert other.seen
    assert Opcode.READ_16 not in other.seen


async def test_cancelled_write_ends_before_an_overlapping_one_starts(portal, store, device):
    async with ulps.open_disk(portal.url()) as disk:
        hold, buffer = store.hold_next(), bytearray(b"a" * 65536)
        await cancel_when(hold.reached, disk.pwrite, buffer, 0)
        buffer[:] = b"?"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(disk.pwrite, b"b" * 512, 512)
            await disk.pwrite(b"c" * 512, 65536)
            await disk.flush()
            assert device.seen.count(Opcode.WRITE_16) == 2
            hold.released.set()
        assert await disk.pread(1536, 0) == b"a" * 512 + b"b" * 512 + b"a" * 512


async def test_cancelled_read_leaves_the_connection_usable(portal, store, device):
    async with ulps.open_disk(portal.url()) as disk:
        await disk.pwrite(b"x" * MIB, 0)
        hold = store.hold_next()
        await cancel_when(hold.reached, disk.pread, MIB, MIB)
        hold.released.set()
        assert await disk.pread(MIB, 0) == b"x" * MIB
    assert len(device.ports) == 1


async def test_cancellation_at_any_moment(portal, device):
    async def interrupt(turns, function, *arguments):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(function, *arguments)
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()

    async def open_and_close():
        async with ulps.open_disk(portal.url()):
            pass

    async with ulps.open_disk(portal.url()) as disk:
        for turns in range(60):
            await interrupt(turns, open_and_close)
            await interrupt(turns, disk.pread, 2 * MIB, 1)
            await interrupt(turns, disk.pwrite, b"?" * 2 * MIB, 1)
            await disk.pwrite(bytes([turns]) * 4096, MIB)
            assert await disk.pread(4096, MIB) == bytes([turns]) * 4096


async def test_idle_session_answers_pings(serve, device):
    async with (
        serve(offering(device, ping_interval=0.4)) as portal,
        ulps.open_disk(portal.url()) as disk,
    ):
        await trio.sleep(2)
        assert await disk.pread(512, 0) == bytes(512)
    assert len(device.ports) == 1


async def test_target_is_killed_and_restarted_under_load(tmp_path, transport):
    image, model, done = tmp_path / "image", bytearray(SIZE), [0] * 8

    async def work(number):
        chance = random.Random(number)
        while restarting:
            length = chance.choice([100, 4096, 300_000])
            offset = number * MIB + chance.randrange(MIB - length)
            model[offset : offset + length] = data = chance.randbytes(length)
            await disk.pwrite(data, offset)
            assert await disk.pread(length, offset) == data
            done[number] += 1

    async def wait_for_progress():
        before = done.copy()
        while any(now < then + 3 for now, then in zip(done, before, strict=True)):
            await trio.lowlevel.checkpoint()

    with Target(image, "--size", SIZE) as target:
        async with ulps.open_disk(target.url(transport)) as disk, trio.open_nursery() as nursery:
            restarting = True
            for number in range(8):
                nursery.start_soon(work, number)
            for how in signal.SIGKILL, signal.SIGTERM:
                await wait_for_progress()
                await trio.to_thread.run_sync(target.stop, how)
                await trio.to_thread.run_sync(target.start)
            await wait_for_progress()
            restarting = False
    assert image.read_bytes() == model


async def test_calls_time_out_while_the_target_is_away_and_work_once_it_is_back(
    tmp_path, transport
):
    with Target(tmp_path / "image", "--size", SIZE) as target:
        async with ulps.open_disk(target.url(transport, timeout=3)) as disk:
            target.stop()
            with pytest.raises(TimeoutError, match="refused"):
                await disk.pread(512, 0)
            target.start()
            assert await disk.pread(512, 0) == bytes(512)
            target.stop()
        with pytest.raises(ConnectionRefusedError, match="check that the server is running"):
            async with ulps.open_disk(target.url(transport)):
                pass

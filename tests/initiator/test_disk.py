"""A disk holds what a bytearray would, and refuses what it cannot do."""

import array
import errno
import random

import pytest
import trio

import ulps
from tests.api.servers import raises_errno
from tests.initiator.portals import MIB, SIZE, Device, Store, check_condition, offering
from tests.support.targets import Target
from ulps.scsi.commands import Opcode
from ulps.scsi.device import Outcome
from ulps.scsi.status import Reason, SenseKey, Status

LENGTHS = [0, 1, 100, 511, 512, 4096, 4097, 8192, 8704, 65536, MIB, MIB + 1, 3 * MIB + 513]


@pytest.mark.parametrize("block_size", [512, 4096])
async def test_disk_behaves_like_a_bytearray(serve, store, block_size):
    chance, model = random.Random(block_size), bytearray(SIZE)
    async with (
        serve(offering(Device(store, block_size=block_size))) as portal,
        ulps.open_disk(portal.url()) as disk,
    ):
        assert (disk.size, disk.block_size, disk.read_only) == (SIZE, block_size, False)
        assert disk.serial
        for _ in range(120):
            length = chance.choice(LENGTHS)
            anywhere = chance.randrange(SIZE - length)
            offset = chance.choice([0, SIZE - length, anywhere, anywhere & ~4095])
            place = slice(offset, offset + length)
            match chance.randrange(5):
                case 0:
                    await disk.discard(offset, length)
                    model[place] = bytes(length)
                case 1 | 2:
                    model[place] = chance.randbytes(length)
                    await disk.pwrite(model[place], offset)
                case _:
                    assert await disk.pread(length, offset) == model[place]
        assert await disk.pread(SIZE, 0) == model


async def test_small_writes_to_one_block_all_survive(serve, store):
    async with (
        serve(offering(Device(store, block_size=4096))) as portal,
        ulps.open_disk(portal.url()) as disk,
    ):
        await disk.pwrite(b"." * 12288, 0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(disk.pwrite, b"x" * 100, 4090)
            for number in range(50):
                nursery.start_soon(disk.pwrite, bytes([number]), 4190 + number)
        expected = b"." * 4090 + b"x" * 100 + bytes(range(50))
        assert await disk.pread(12288, 0) == expected.ljust(12288, b".")


async def test_whole_block_write_waits_for_a_read_modify_write(portal, store):
    async with ulps.open_disk(portal.url()) as disk:
        async with trio.open_nursery() as nursery:
            hold = store.hold_next()
            nursery.start_soon(disk.pwrite, b"a", 0)
            await hold.reached.wait()
            nursery.start_soon(disk.pwrite, b"b" * 512, 0)
            await disk.pwrite(b"c" * 512, 512)
            hold.released.set()
        assert await disk.pread(1024, 0) == b"b" * 512 + b"c" * 512


async def test_more_tasks_than_the_window_holds(portal):
    async def there_and_back(number):
        await disk.pwrite(number.to_bytes(4) * 1024, number * 4096)
        assert await disk.pread(4096, number * 4096) == number.to_bytes(4) * 1024

    async with ulps.open_disk(portal.url()) as disk, trio.open_nursery() as nursery:
        for number in range(500):
            nursery.start_soon(there_and_back, number)


async def test_any_contiguous_buffer_can_be_written(portal):
    words = array.array("I", range(4096))
    async with ulps.open_disk(portal.url()) as disk:
        await disk.pwrite(words, 512)
        assert await disk.pread(16384, 512) == words.tobytes()
        with pytest.raises(TypeError):
            await disk.pwrite(512, 0)


async def test_range_past_the_end_is_refused_and_nothing_is_written(portal, device):
    async with ulps.open_disk(portal.url()) as disk:
        for attempt in (
            lambda: disk.pwrite(b"x" * 2 * MIB, SIZE - MIB),
            lambda: disk.pread(2, SIZE - 1),
            lambda: disk.pread(0, SIZE + 1),
            lambda: disk.discard(0, SIZE + 1),
        ):
            with raises_errno(errno.EINVAL) as caught:
                await attempt()
            assert "past the end" in caught.value.strerror
        with raises_errno(errno.EINVAL):
            await disk.pread(1, -1)
    assert not {Opcode.WRITE_16, Opcode.UNMAP} & set(device.seen)


@pytest.mark.parametrize("failure", [None, KeyError])
async def test_leaving_flushes_and_closes(portal, device, failure):
    try:
        async with ulps.open_disk(portal.url()) as disk:
            await disk.pwrite(b"x", 0)
            if failure:
                raise failure
    except KeyError:
        assert failure
    assert device.seen[-1] == Opcode.SYNCHRONIZE_CACHE_10
    with pytest.raises(ValueError, match="closed"):
        await disk.pread(512, 0)


async def test_failed_flush_on_leaving_is_raised(portal, device):
    failure = check_condition(SenseKey.MEDIUM_ERROR, Reason.WRITE_ERROR)
    device.script[Opcode.SYNCHRONIZE_CACHE_10] = [failure]
    with raises_errno(errno.EIO):
        async with ulps.open_disk(portal.url()) as disk:
            await disk.pwrite(b"x", 0)


async def test_raw_command_returns_what_came_and_keeps_sense(portal):
    async with ulps.open_disk(portal.url()) as disk:
        assert await disk.command(bytes(6)) == b""
        assert len(await disk.command(bytes([0x12, 0, 0, 0, 36, 0]), read=255)) == 36
        await disk.command(bytes([0x0A, 0, 0, 1, 1, 0]), b"r" * 512)
        assert await disk.pread(512, 512) == b"r" * 512
        with pytest.raises(ulps.ScsiError) as caught:
            await disk.command(bytes([0x08, 0x1F, 0, 0, 1, 0]), read=512)
        assert caught.value.status == Status.CHECK_CONDITION
        assert caught.value.sense[:2] == (5, 0x2100)
        with pytest.raises(ValueError, match="one way"):
            await disk.command(bytes(6), b"x", read=1)


async def test_read_only_disk_says_so(serve, store):
    async with (
        serve(offering(Device(store, read_only=True))) as portal,
        ulps.open_disk(portal.url()) as disk,
    ):
        assert disk.read_only
        with raises_errno(errno.EROFS) as caught:
            await disk.pwrite(bytes(512), 0)
        assert "read-only" in caught.value.strerror
        with raises_errno(errno.EROFS):
            await disk.discard(0, 512)


async def test_full_backing_store_is_enospc_and_earlier_writes_stay(serve):
    class Full(Store):
        async def write(self, offset, data):
            if offset >= MIB:
                raise OSError(errno.ENOSPC, "No space left on device")
            await super().write(offset, data)

    async with serve(offering(Device(Full()))) as portal, ulps.open_disk(portal.url()) as disk:
        await disk.pwrite(b"kept", 0)
        with raises_errno(errno.ENOSPC) as caught:
            await disk.pwrite(bytes(4 * MIB), MIB)
        assert caught.value.sense[:2] == (7, 0x2707)
        assert "free space" in caught.value.strerror
        assert await disk.pread(4, 0) == b"kept"


async def test_thick_disk_refuses_to_discard(serve, store):
    store.allocation_unit = None
    async with serve(offering(Device(store))) as portal, ulps.open_disk(portal.url()) as disk:
        await disk.pwrite(b"kept", 1)
        with raises_errno(errno.EOPNOTSUPP):
            await disk.discard(1, 4096)
        assert await disk.pread(4, 1) == b"kept"


async def test_passing_refusals_are_retried(portal, device):
    async with ulps.open_disk(portal.url()) as disk:
        device.script[Opcode.WRITE_16] = [
            Outcome(Status.BUSY),
            check_condition(SenseKey.UNIT_ATTENTION, Reason.POWER_ON_OR_RESET),
            Outcome(Status.TASK_SET_FULL),
        ]
        await disk.pwrite(b"x" * 512, 0)
        assert device.seen.count(Opcode.WRITE_16) == 4
        assert await disk.pread(512, 0) == b"x" * 512


async def test_target_that_stays_busy_is_given_up_on(portal, device):
    async with ulps.open_disk(portal.url(timeout=1)) as disk:
        device.script[Opcode.READ_16] = [Outcome(Status.BUSY)] * 20
        with raises_errno(errno.EBUSY):
            await disk.pread(512, 0)


async def test_short_read_is_an_error(portal, device):
    async with ulps.open_disk(portal.url()) as disk:
        device.script[Opcode.READ_16] = [Outcome(data=bytes(512))]
        with raises_errno(errno.EIO):
            await disk.pread(1024, 0)


async def test_capacity_change_updates_size(portal, device):
    capacity = Outcome(data=(2 * SIZE // 512 - 1).to_bytes(8) + (512).to_bytes(4) + bytes(20))
    async with ulps.open_disk(portal.url()) as disk:
        device.script[Opcode.SERVICE_ACTION_IN_16] = [capacity]
        device.script[Opcode.READ_16] = [
            check_condition(SenseKey.UNIT_ATTENTION, Reason.CAPACITY_CHANGED)
        ]
        await disk.pread(512, 0)
        assert disk.size == 2 * SIZE


@pytest.mark.parametrize("digests", [("crc32c", "none"), ("none", "crc32c"), ("crc32c", "crc32c")])
async def test_digests(tmp_path, digests):
    data = random.Random(1).randbytes(2 * MIB + 3)
    with Target(tmp_path / "image", "--size", SIZE) as target:
        url = target.url("tcp", header_digest=digests[0], data_digest=digests[1])
        async with ulps.open_disk(url) as disk:
            await disk.pwrite(data, 1)
            assert await disk.pread(len(data), 1) == data

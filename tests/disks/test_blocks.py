"""The data path, where libiscsi's suite cannot look: failures, stability and races."""

import errno
import random
import struct

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.disks.driving import (
    CONFLICT,
    FUA,
    SIZE,
    Host,
    SlowStore,
    blocks_16,
    device_of,
    refusal,
    unit_of,
)
from ulps.scsi.status import Sense, Status
from ulps.targets.disks.memory_store import MemoryStore

A, B, ZEROS = b"a" * 512, b"b" * 512, bytes(512)
WRITE_ERROR = (3, 0x0C00)


@pytest.fixture
async def store():
    return SlowStore()


@pytest.fixture
async def host(store):
    return await Host.ready(device_of(unit_of(store)))


async def test_blocks_of_4096_bytes(store):
    host = await Host.ready(device_of(unit_of(store, block_size=4096)))
    assert await host.run(b"\x25" + bytes(9)) == struct.pack(">II", 1023, 4096)
    await host.write(1023, A * 8, block_size=4096)
    assert store.content[-4097:] == b"\0" + A * 8
    assert await host.read(1023, 1) == A * 8
    assert await refusal(host.read(1023, 2)) == (5, 0x2100)


async def test_a_disk_too_large_for_short_commands():
    host = await Host.ready(device_of(unit_of(MemoryStore(1 << 50))))
    assert await host.run(b"\x25" + bytes(9)) == struct.pack(">II", 0xFFFFFFFF, 512)
    await host.write((1 << 41) - 1, A)
    assert await host.read((1 << 41) - 2, 2) == ZEROS + A
    assert await refusal(host.read(0, 8193)) == (5, 0x2400)


async def test_writes_are_stable_after_fua_or_a_flush(host, store):
    await host.write(0, A)
    assert store.stable[:512] == ZEROS
    await host.flush()
    assert store.stable[:512] == A
    await host.write(0, B, FUA)
    assert store.stable[:512] == B


async def test_every_write_is_stable_with_the_cache_off(host, store):
    await host.write(0, A)
    await host.run(bytes([0x15, 0x10, 0, 0, 24, 0]), bytes(4) + b"\x08\x12" + bytes(18))
    assert store.stable[:512] == A
    await host.write(0, B)
    assert store.stable[:512] == B


async def test_overlapping_fua_writes_are_each_stable_when_answered(host, store):
    async def write(address):
        for _ in range(address):
            await trio.lowlevel.checkpoint()
        await host.write(address, A, FUA)
        assert store.stable[address * 512 :][:512] == A

    async with trio.open_nursery() as nursery:
        for address in range(20):
            nursery.start_soon(write, address)


@pytest.mark.parametrize(
    ("error", "sense"),
    [
        (OSError(errno.ENOSPC, "full"), (7, 0x2707)),
        (OSError(errno.EDQUOT, "over quota"), (7, 0x2707)),
        (OSError(errno.EIO, "broken"), WRITE_ERROR),
        (KeyError("a bug in the store"), (4, 0x4400)),
    ],
)
async def test_a_failed_write_is_reported_and_the_disk_goes_on(host, store, error, sense):
    store.failures["write"] = error
    assert await refusal(host.write(0, A)) == sense
    await host.write(0, B, FUA)
    assert await host.read(0, 1) == B


async def test_a_failed_read_returns_no_data(host, store):
    store.failures["read"] = OSError(errno.EIO, "broken")
    outcome = await host.outcome(blocks_16(0x88, 0, 1))
    assert (Sense.decode(outcome.sense)[:2], outcome.data) == ((3, 0x1100), b"")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), KeyError("a bug")])
async def test_no_flush_succeeds_beside_or_after_a_failed_one(host, store, error):
    await host.write(0, A)
    store.failures["flush"] = error
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(refusal, host.flush())
    host.nexus.reset(None)
    await host.attentions()
    assert await refusal(host.flush()) == WRITE_ERROR
    assert await refusal(host.write(1, B, FUA)) == WRITE_ERROR
    assert await host.read(0, 1) == A


async def test_only_one_of_many_racing_compare_and_writes_wins(host):
    winners = []

    async def race(block):
        if (await host.outcome(blocks_16(0x89, 0, 1), ZEROS + block)).status == Status.GOOD:
            winners.append(block)

    async with trio.open_nursery() as nursery:
        for number in range(1, 9):
            nursery.start_soon(race, bytes([number]) * 512)
    assert winners == [await host.read(0, 1)]


async def test_compare_and_write_sees_a_write_that_was_under_way(host, store):
    async def compare():
        assert await refusal(host.run(blocks_16(0x89, 0, 1), ZEROS + B)) == (0xE, 0x1D00)

    store.may_write = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(host.write, 0, A)
        await wait_all_tasks_blocked()
        nursery.start_soon(compare)
        await wait_all_tasks_blocked()
        store.may_write.set()
    assert await host.read(0, 1) == A


async def test_an_aborted_exclusive_command_frees_those_behind_it(host, store):
    store.may_write = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(host.write, 0, A)
        await wait_all_tasks_blocked()
        async with trio.open_nursery() as aborted:
            aborted.start_soon(host.run, blocks_16(0x89, 1, 1), ZEROS + B)
            await wait_all_tasks_blocked()
            aborted.cancel_scope.cancel()
        assert await host.read(1, 1) == ZEROS
        store.may_write.set()


async def test_a_miscompare_names_the_first_byte_that_differs(host):
    outcome = await host.outcome(blocks_16(0x89, 0, 1), bytes(300) + b"\1" * 212 + B)
    assert Sense.decode(outcome.sense).information == 300


@pytest.mark.parametrize(("opcode", "size"), [(0x89, 512), (0x89, 2048), (0x93, 256), (0x93, 1024)])
async def test_data_of_the_wrong_size_is_refused(host, store, opcode, size):
    assert await refusal(host.run(blocks_16(opcode, 0, 1), b"x" * size)) == (5, 0x2400)
    assert store.content == bytes(SIZE)


async def test_write_same_fills_exactly_its_range(host, store):
    await host.run(blocks_16(0x93, 1, 5000), A)
    assert store.content == (ZEROS + A * 5000).ljust(SIZE, b"\0")


async def test_write_same_with_unmap_keeps_a_pattern_that_is_not_zero():
    host = await Host.ready(device_of(unit_of(MemoryStore(SIZE))))
    await host.run(blocks_16(0x93, 0, 8, flags=0x08), A)
    assert await host.read(0, 8) == A * 8


@pytest.mark.parametrize(
    "cdb",
    [struct.pack(">BBIxHx", 0x41, 0x08, 8170, blocks) for blocks in (0, 22)]
    + [blocks_16(0x93, 8170, blocks, flags=0x08) for blocks in (0, 22)],
)
async def test_write_same_with_unmap_zeroes_and_frees(cdb):
    store = MemoryStore(SIZE)
    host = await Host.ready(device_of(unit_of(store)))
    await host.write(8168, A * 24)
    await host.run(cdb, ZEROS)
    assert await host.read(8168, 24) == A * 2 + ZEROS * 22
    assert await store.extent(SIZE - 8192) == (False, 8192)


async def test_unmap_frees_nothing_unless_every_range_is_valid():
    def unmap(*ranges):
        body = b"".join(struct.pack(">QI4x", *pair) for pair in ranges)
        parameters = struct.pack(">HH4x", len(body) + 6, len(body)) + body
        return host.run(struct.pack(">B6xHx", 0x42, len(parameters)), parameters)

    host = await Host.ready(device_of(unit_of(MemoryStore(SIZE))))
    await host.write(0, A * 24)
    assert await refusal(unmap((0, 8), (SIZE // 512, 1))) == (5, 0x2100)
    await unmap((8, 8), (1, 1))
    assert await host.read(0, 24) == A + ZEROS + A * 6 + ZEROS * 8 + A * 8
    status = await host.run(blocks_16(0x9E, 3, 8 + 3 * 16, flags=0x12))
    assert list(struct.iter_unpack(">QIB3x", status[8:])) == [(3, 5, 0), (8, 8, 1), (16, 8, 0)]


async def copy(host, luns, block_sizes, blocks, source, destination):
    targets = b""
    for lun, block_size in zip(luns, block_sizes, strict=True):
        wwn = (await host.page(0x83, lun))[4:16]
        targets += struct.pack(">B3x24sI", 0xE4, wwn, block_size)
    segment = struct.pack(">BxHHH2xHQQ", 2, 24, 0, 1, blocks, source, destination)
    parameters = struct.pack(">xBH4xI4x", 0x18, len(targets), len(segment)) + targets + segment
    await host.run(struct.pack(">B9xI2x", 0x83, len(parameters)), parameters)


@pytest.mark.parametrize(("source", "destination"), [(0, 100), (100, 0)])
async def test_a_copy_onto_itself_moves_the_original_bytes(host, store, source, destination):
    store.content[:] = before = random.Random(0).randbytes(SIZE)
    await copy(host, (0, 0), (512, 512), 6000, source, destination)
    assert await host.read(destination, 6000) == before[source * 512 :][: 6000 * 512]


async def test_a_copy_to_another_unit_obeys_that_unit(store):
    device = device_of(
        unit_of(store),
        unit_of(SlowStore(), b"1" * 16, block_size=4096),
        unit_of(SlowStore(), b"2" * 16, read_only=True),
    )
    host, other = await Host.ready(device), await Host.ready(device, "b")
    await host.write(0, A * 8)
    await copy(host, (0, 1), (512, 4096), 8, 0, 2)
    assert await host.read(2, 1, lun=1) == A * 8
    assert await refusal(copy(host, (0, 1), (512, 4096), 7, 0, 2)) == (0xA, 0x260A)
    assert await refusal(copy(host, (0, 2), (512, 512), 8, 0, 0)) == (7, 0x2700)
    await other.run(b"\x16" + bytes(5), lun=1)
    assert await refusal(copy(host, (0, 1), (512, 4096), 8, 0, 2)) == CONFLICT

"""What a device says about itself, and how it tells initiators of changes."""

import random
import struct

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.disks.driving import SIZE, Host, SlowStore, blocks_16, device_of, refusal, unit_of
from ulps.scsi.status import Sense, Status
from ulps.targets.disks.device import DiskDevice
from ulps.targets.disks.memory_store import MemoryStore

TEST_UNIT_READY = bytes(6)
INQUIRY = bytes([0x12, 0, 0, 0, 36, 0])
REPORT_LUNS = struct.pack(">B5xI2x", 0xA0, 4096)
REPORT_OPCODES = struct.pack(">BB4xI2x", 0xA3, 0x0C, 4096)


def select_control(host, first=0, second=0x10, third=0):
    page = bytes([0x0A, 10, first, second, third]) + bytes(7)
    return host.run(struct.pack(">BB5xHx", 0x55, 0x10, 20), bytes(8) + page)


async def test_a_missing_lun_0_still_lists_the_others():
    host = Host(DiskDevice("iqn.2026-12.test:disk", {300: unit_of(MemoryStore(SIZE))}))
    assert (await host.run(INQUIRY))[0] == 0x7F
    assert await host.run(REPORT_LUNS) == struct.pack(">I4xH6x", 8, 0x4000 | 300)
    assert await refusal(host.run(TEST_UNIT_READY)) == (5, 0x2500)


async def test_names_come_from_the_identity_and_never_change():
    host = Host(device_of(unit_of(MemoryStore(SIZE)), unit_of(MemoryStore(SIZE), b"1" * 16)))
    assert (await host.page(0x80))[4:] == b"0" * 32
    assert (await host.page(0x83))[4:16].hex() == "010300083374708fff7719dd"
    assert (await host.page(0x83, lun=1))[4:16] != (await host.page(0x83))[4:16]


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        (SIZE, {"block_size": 520}, "block size 520"),
        (SIZE, {"serial": "line\nbreak"}, "printable ASCII"),
        (SIZE, {"identity": b"short"}, "give 16"),
        (511, {}, "holds no block"),
    ],
)
def test_bad_options_are_refused(size, options, words):
    with pytest.raises(OSError, match=words):
        unit_of(MemoryStore(size), **options)


@pytest.mark.parametrize("make_store", [MemoryStore, SlowStore])
async def test_it_runs_exactly_the_commands_that_it_reports(make_store):
    host = await Host.ready(device_of(unit_of(make_store(SIZE))))
    reported = set((await host.run(REPORT_OPCODES))[4::8])
    known = set()
    for opcode in range(256):
        if Sense.decode((await host.outcome(bytes([opcode]))).sense).reason != 0x2000:
            known.add(opcode)
    assert known == reported
    thin = make_store is MemoryStore
    assert (0x42 in reported) == thin
    assert (await host.page(0xB2))[5] == (0xE0 if thin else 0)


async def test_random_commands_never_end_in_an_internal_failure():
    host = await Host.ready(device_of(unit_of(MemoryStore(1 << 16))))
    listing = (await host.run(REPORT_OPCODES))[4:]
    generator = random.Random(3)

    def sparse(size):
        return bytes(generator.choice([0] * 9 + [2, 16, 24, 255]) for _ in range(size))

    for opcode, action in struct.iter_unpack(">BxH4x", listing):
        report = struct.pack(">BBBBHI2x", 0xA3, 0x0C, 3, opcode, action, 99)
        usage = (await host.run(report))[4:]
        for _ in range(100):
            cdb = bytearray(bits & mask for bits, mask in zip(sparse(16), usage, strict=False))
            cdb[0], cdb[1] = opcode, cdb[1] | action
            outcome = await host.outcome(bytes(cdb), sparse(generator.choice([0, 9, 24, 512])))
            assert Sense.decode(outcome.sense).reason != 0x4400, cdb.hex()
        host.nexus.reset(None)
        await host.attentions()


async def test_growth_is_announced_once_to_each_initiator():
    store = MemoryStore(SIZE)
    device = device_of(unit := unit_of(store))
    hosts = [await Host.ready(device, name) for name in "ab"]
    store.size *= 2
    unit.capacity_changed()
    for host in hosts:
        await host.run(INQUIRY)
        assert await refusal(host.read(SIZE // 512, 1)) == (6, 0x2A09)
        assert await host.read(SIZE // 512, 1) == bytes(512)


async def test_only_a_real_change_of_units_is_announced():
    first, second = unit_of(MemoryStore(SIZE)), unit_of(MemoryStore(SIZE), b"1" * 16)
    host = await Host.ready(device := device_of(first))
    device.set_units({0: first})
    assert await host.attentions() == []
    device.set_units({0: first, 1: second})
    assert await host.attentions() == [0x3F0E]
    device.set_units({1: second})
    assert await host.run(REPORT_LUNS) == struct.pack(">I4xH6x", 8, 1)
    assert await host.attentions(lun=1) == [0x2900]
    assert await refusal(host.read(0, 1)) == (5, 0x2500)


async def test_quiesce_waits_for_a_running_command():
    store = SlowStore()
    host = await Host.ready(device_of(unit := unit_of(store)))
    store.may_write = trio.Event()

    async def quiesce():
        await unit.quiesce()
        assert store.content[:512] == b"a" * 512

    async with trio.open_nursery() as nursery:
        nursery.start_soon(host.write, 0, b"a" * 512)
        await wait_all_tasks_blocked()
        nursery.start_soon(quiesce)
        await wait_all_tasks_blocked()
        store.may_write.set()


async def test_descriptor_sense_lasts_until_a_reset_and_others_are_told():
    device = device_of(unit_of(MemoryStore(SIZE)))
    host, other = await Host.ready(device), await Host.ready(device, "b")
    await select_control(host, first=0x04)
    outcome = await host.outcome(blocks_16(0x89, 0, 1), b"\0\1" * 512)
    assert outcome.status == Status.CHECK_CONDITION
    assert outcome.sense.hex() == "720e1d000000000c" + "000a8000" + "0000000000000001"
    host.nexus.reset(0)
    assert await other.attentions() == [0x2A01, 0x2903]
    assert await host.attentions() == [0x2903]
    assert (await host.outcome(b"\xff")).sense[0] == 0x70


async def test_mode_select_changes_nothing_if_it_changes_a_fixed_field():
    host = await Host.ready(device_of(unit_of(MemoryStore(SIZE))))
    assert await refusal(select_control(host, second=0x12, third=0x08)) == (5, 0x2600)
    await host.write(0, bytes(512))
    await select_control(host, third=0x08)
    assert await refusal(host.write(0, bytes(512))) == (7, 0x2702)

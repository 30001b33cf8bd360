"""Driving a `DiskDevice` as a transport would, with CDBs written out from the standards."""

import struct

import pytest
import trio

from ulps import inline
from ulps.scsi.device import InitiatorPort
from ulps.scsi.status import ScsiError, Sense, Status
from ulps.targets.disks.device import DiskDevice
from ulps.targets.disks.store import BackingStore
from ulps.targets.disks.unit import LogicalUnit

SIZE = 4 << 20
FUA = 0x08
CONFLICT = "conflict"


class SlowStore(BackingStore):
    """As a user might write one: every call waits, and knows nothing of `ulps.inline`."""

    def __init__(self, size=SIZE):
        self.size, self.content, self.stable = size, bytearray(size), bytes(size)
        self.failures = {}
        """An exception to raise once, by the name of the method."""
        self.may_write = trio.Event()
        self.may_write.set()

    async def _enter(self, method):
        await trio.lowlevel.checkpoint()
        if method in self.failures:
            raise self.failures.pop(method)

    async def read(self, offset, buffer):
        await self._enter("read")
        buffer[:] = self.content[offset : offset + len(buffer)]

    async def write(self, offset, data):
        await self._enter("write")
        await self.may_write.wait()
        self.content[offset : offset + len(data)] = data

    async def flush(self):
        covered = bytes(self.content)
        await self._enter("flush")
        self.stable = covered


def unit_of(store, identity=bytes(16), **options):
    return LogicalUnit(store, identity=identity, **options)


def device_of(*units):
    return DiskDevice("iqn.2026-12.test:disk", dict(enumerate(units)))


def blocks_16(opcode, address, blocks, flags=0):
    return struct.pack(">BBQIxx", opcode, flags, address, blocks)


class Host:
    def __init__(self, device, name="a"):
        self.nexus = device.attach(InitiatorPort(f"iqn.2026-12.test:{name}", b"\x80\0\0\0\0\1"))

    @classmethod
    async def ready(cls, device, name="a"):
        host = cls(device, name)
        for lun in filter(host.nexus.has_lun, range(4)):
            assert await host.attentions(lun) == [0x2900]
        return host

    async def outcome(self, cdb, data=b"", lun=0):
        outcomes = []

        def borrow(size):
            return memoryview(bytearray(b"?" * size))

        async def execute():
            outcomes.append(await self.nexus.execute(lun, cdb, memoryview(data), borrow))

        async with trio.open_nursery() as nursery:
            inline.start(nursery, execute())
        return outcomes[0]

    async def run(self, cdb, data=b"", lun=0):
        outcome = await self.outcome(cdb, data, lun)
        if outcome.status != Status.GOOD:
            raise ScsiError(outcome.status, Sense.decode(outcome.sense) if outcome.sense else None)
        return bytes(outcome.data)

    async def attentions(self, lun=0):
        """Take every pending one, through REQUEST SENSE."""
        found = []
        while reason := Sense.decode(await self.run(b"\3\0\0\0\xff\0", lun=lun)).reason:
            found.append(reason)
        return found

    async def read(self, address, blocks, lun=0):
        return await self.run(blocks_16(0x88, address, blocks), lun=lun)

    async def write(self, address, data, flags=0, lun=0, block_size=512):
        await self.run(blocks_16(0x8A, address, len(data) // block_size, flags), data, lun)

    async def flush(self):
        await self.run(blocks_16(0x91, 0, 0))

    async def page(self, page, lun=0):
        return await self.run(bytes([0x12, 1, page, 0, 255, 0]), lun=lun)

    async def reserve_out(self, action, kind=0, key=0, action_key=0, persists=False, lun=0):
        cdb = struct.pack(">BBBxxIx", 0x5F, action, kind, 24)
        await self.run(cdb, struct.pack(">QQ4xB3x", key, action_key, persists), lun)

    async def reserve_in(self, action):
        return await self.run(struct.pack(">BB5xHx", 0x5E, action, 8192))


async def refusal(command):
    """The sense key and reason with which `command` fails, or `CONFLICT`."""
    with pytest.raises(ScsiError) as caught:
        await command
    if caught.value.status == Status.RESERVATION_CONFLICT:
        return CONFLICT
    return caught.value.sense.key, caught.value.sense.reason

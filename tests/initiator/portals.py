"""Our own target in this process, with a handle on what its disk does."""

from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from tests.support.transports import disk_url
from ulps.iscsi.portal import Authentication, Offering, Target
from ulps.iscsi.target import IscsiServer
from ulps.scsi.commands import Opcode
from ulps.scsi.device import Nexus, Outcome, TargetDevice
from ulps.scsi.status import Sense, Status
from ulps.targets import MemoryStore
from ulps.targets.addresses import resolve_listening
from ulps.targets.disks.device import DiskDevice
from ulps.targets.disks.luns import make_unit
from ulps.targets.listening import open_listeners
from ulps.targets.serving_disks import iscsi_handlers

IQN = "iqn.2026-01.test:disk"
MIB = 1 << 20
SIZE = 8 * MIB


def check_condition(key, reason):
    return Outcome(Status.CHECK_CONDITION, sense=Sense(key, reason).encode())


class Hold:
    """Keeps a command from running until it is released."""

    def __init__(self):
        self.reached, self.released = trio.Event(), trio.Event()


class Store(MemoryStore):
    _starts_inline = False

    def __init__(self, size=SIZE):
        super().__init__(size)
        self.holds = deque()

    async def write(self, offset, data):
        await self._obey_hold()
        await super().write(offset, data)

    async def read(self, offset, buffer):
        await self._obey_hold()
        await super().read(offset, buffer)

    def hold_next(self):
        self.holds.append(Hold())
        return self.holds[-1]

    async def _obey_hold(self):
        if self.holds:
            hold = self.holds.popleft()
            hold.reached.set()
            await hold.released.wait()


class Device(TargetDevice):
    """Records each operation code, and answers from `script[opcode]` while that has outcomes."""

    def __init__(self, store, identity=b"1" * 16, *, luns=(0,), block_size=512, read_only=False):
        options = {"block_size": block_size, "read_only": read_only, "state_dir": None}
        self._disks = DiskDevice(IQN, {lun: make_unit(store, identity, **options) for lun in luns})
        self.seen, self.ports, self.script = [], [], {opcode: [] for opcode in Opcode}

    def attach(self, initiator):
        self.ports.append(initiator)
        return _Nexus(self, self._disks.attach(initiator))


class _Nexus(Nexus):
    def __init__(self, device, real):
        self._device, self._real = device, real

    async def execute(self, lun, cdb, data, borrow):
        self._device.seen.append(cdb[0])
        if script := self._device.script.get(cdb[0]):
            return script.pop(0)
        return await self._real.execute(lun, cdb, data, borrow)

    def has_lun(self, lun):
        return self._real.has_lun(lun)

    def reset(self, lun):
        self._real.reset(lun)

    def close(self):
        self._real.close()


def offering(device, *, names=(IQN,), accounts=(), target_account=None, denial=None, **options):
    authentication = Authentication(tuple(accounts), target_account)
    target = Target(device, lambda address, name: denial, authentication)
    return Offering(dict.fromkeys(names, target), authentication, **options)


@dataclass
class Portal:
    server: IscsiServer
    address: str
    transport: str
    initiator_device: str

    def url(self, lun=0, iqn=IQN, **options):
        url = disk_url(self.transport, self.address, iqn, lun, **options)
        return url.replace(f"device={self.transport}", f"device={self.initiator_device}")

    def cut(self):
        for session in list(self.server.sessions.values()):
            session.mover.abort("the test cut it")


@asynccontextmanager
async def open_portal(offered, transport, initiator_device, host="127.0.0.1"):
    server = IscsiServer(offered)
    addresses = await resolve_listening([f"{host}:0"], ())
    async with open_listeners(addresses, [transport], iscsi_handlers(server)) as ends:
        yield Portal(server, str(ends[0].address), transport, initiator_device)

"""Two whole InfiniBand devices on a cable in memory. Run them under `autojump_clock`."""

import random
from contextlib import asynccontextmanager

from rdma import Address
from rdma.ib import mad, wire
from rdma.ib.cm import wire as cm
from rdma.ib.cm.route import Outlet, Route
from rdma.ib.device import IbDevice
from rdma.nurseries import open_background_nursery
from tests.rdma.ib.simulation import Wire

HANDSHAKE_TIMEOUT = 5
SERVER = Address("127.0.0.2", 7)


class CableRoute(Route):
    buffer_kib = 0

    def __init__(self, device):
        self.device, self.path, self.mtu = device, device.wire, device.mtu
        self.local_address, self.peer_host = Address(device.host, 1), device.peer.host
        device.routes.add(self)

    def window(self, mtu, peer_buffer_kib):
        return 64

    def close(self):
        self.device.routes.remove(self)


class CableOutlet(Outlet):
    def __init__(self, device):
        self.device = device

    def bind(self, address):
        return address

    async def explore(self, search):
        search.try_route(CableRoute(self.device))
        await search.wait()

    def takes(self, path):
        return path is self.device.wire

    def close(self):
        pass


class CabledDevice(IbDevice):
    name = fabric = "cable"

    def __init__(self, host):
        super().__init__(remote_invalidation=True, handshake_timeout=HANDSHAKE_TIMEOUT)
        self.host, self.mtu, self.routes = host, 4096, set()

    def new_outlet(self):
        return CableOutlet(self)

    def route_of(self, path):
        return CableRoute(self)

    def mads(self):
        """Every MAD that it has sent."""
        return [found for packet in self.wire.log if (found := mad_in(packet))]

    def said(self, kind):
        """The CM messages of one kind that it has sent."""
        return [message for message in map(cm.from_mad, self.mads()) if isinstance(message, kind)]

    def lose(self, kind, count=1):
        """Lose the next `count` CM messages of one kind."""
        earlier = len(self.said(kind))
        self.wire.loses = lambda packet: (
            (found := mad_in(packet))
            and isinstance(cm.from_mad(found), kind)
            and len(self.said(kind)) <= earlier + count
        )

    def say(self, message, transaction=0):
        self.manager.send(self.wire, message, transaction)

    def repeat(self, kind):
        """Send a late copy of the first CM message of one kind."""
        first = next(found for found in self.mads() if isinstance(cm.from_mad(found), kind))
        self.manager.mads.send(self.wire, first)

    def holds_nothing(self):
        return not (self.routes or self.manager.connections or self.manager.mads.transactions)


def mad_in(packet):
    if wire.BTH.parse(packet).queue_pair == mad.QUEUE_PAIR:
        return mad.MAD.parse(packet[-mad.MAD.size :])
    return None


@asynccontextmanager
async def cabled_devices(*, seed=0, trouble=0.0):
    """The client's device and the server's."""
    async with (
        open_background_nursery() as nursery,
        CabledDevice("127.0.0.1").running() as near,
        CabledDevice(SERVER.host).running() as far,
    ):
        generator = random.Random(seed)
        near.peer, far.peer = far, near
        near.wire, far.wire = (Wire(nursery, generator, trouble, end.port) for end in (far, near))
        near.wire.reverse, far.wire.reverse = far.wire, near.wire
        yield near, far

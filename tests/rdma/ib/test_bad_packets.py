"""A RoCE device on loopback, and a client of it that builds its packets by hand."""

import errno
import socket
from contextlib import contextmanager

import pytest
import trio

import rdma
from rdma import Address
from rdma.ib import mad, wire
from rdma.ib.cm import wire as cm
from rdma.ib.packets import packets_of
from rdma.ib.roce import icrc
from rdma.ip import Flow
from tests.rdma.ib.cabling import mad_in
from tests.rdma.pairs import EVERY_RIGHT, End, Guarded, exercise, select_loop

HOST = "127.0.0.1"
NUMBER, MTU = 0x123, 256
BLANK = bytes(2 * MTU)
DELAYS = {"timeouts", "retransmissions", "duplicates", "stale_responses", "stale_cm_messages"}
"""What a busy machine alone can make a device count."""


class RawClient:
    def __init__(self, sock, server):
        self.socket, self.server = sock, server

    async def send(self, packet, *, damage=0):
        host, port = self.socket.getsockname()
        flow = Flow(socket.inet_aton(host), socket.inet_aton(HOST), port, self.server.port)
        crc = icrc.compute(flow, packet) ^ damage
        await self.socket.sendto(packet + crc.to_bytes(icrc.SIZE, "little"), self.server)

    async def say(self, message):
        headers = wire.DETH.build(wire.DatagramHeader(mad.QUEUE_KEY, mad.QUEUE_PAIR))
        data = mad.MAD.build(cm.to_mad(message, 1))
        await self.send(build(wire.UD | wire.SEND_ONLY, mad.QUEUE_PAIR, 0, headers, data))

    async def receive(self):
        return (await self.socket.recv(8192))[: -icrc.SIZE]

    async def hear(self, kind):
        while True:
            found = mad_in(await self.receive())
            if found and isinstance(message := cm.from_mad(found), kind):
                return message

    async def acknowledgement(self):
        while (packet := await self.receive())[0] != wire.ACKNOWLEDGE:
            pass
        return wire.AETH.parse(packet, wire.BTH.size)[:2]

    async def connect(self, listener):
        """Have `self.end` accept us, and offer `self.memory`."""
        request = cm.request(
            source=Address(*self.socket.getsockname()),
            destination=self.server,
            private=b"",
            local_id=1,
            guid=1,
            number=NUMBER,
            psn=0,
            inbound_reads=1,
            outbound_reads=1,
            buffer_kib=0,
            transport=cm.RELIABLE,
            mtu_code=cm.mtu_code(MTU),
            rnr_retries=7,
        )
        await self.say(request)
        arrived = await listener.next_request()
        self.end, self.memory = End(arrived.device), Guarded(BLANK)
        self.region = self.end.domain.register(self.memory.view, EVERY_RIGHT)
        await arrived.accept(self.end.queue_pair)
        self.reply = await self.hear(cm.Reply)
        await self.say(cm.Ready(1, self.reply.local_id))

    def write(self, data=b"evil", *, number=None, **changes):
        target = wire.RdmaHeader(self.region.address, self.region.key, len(data))
        headers = wire.RETH.build(target._replace(**changes))
        return build(wire.WRITE_ONLY, number or self.reply.number, self.reply.psn, headers, data)

    async def check_still_works(self):
        await self.send(self.write(b"ok"))
        assert (await self.acknowledgement())[0] == wire.ACK
        assert self.memory.holds(b"ok" + BLANK[2:])


def build(opcode, number, psn, headers, data):
    (packet,) = packets_of((opcode, 2, number, psn, headers, data, 0, len(data)), 4096)
    return packet


@contextmanager
def udp_socket(host=HOST, port=0):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind((host, port))
    with trio.socket.from_stdlib_socket(sock) as wrapped:
        yield wrapped


def faults(device):
    return {name: count for name, count in device.counters().items() if name not in DELAYS}


@pytest.fixture(params=["c", "python"])
async def device(request, monkeypatch):
    select_loop(monkeypatch, request.param)
    async with rdma.open_device("roce") as opened:
        yield opened


@pytest.fixture
async def client(device):
    """Another connection to the same port must work afterwards."""
    async with rdma.open_device("roce") as other, await rdma.listen(device, HOST, 0) as listener:
        bystander, host = End(other), End(device)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rdma.connect, bystander.queue_pair, *listener.address)
            await (await listener.next_request()).accept(host.queue_pair)
        with udp_socket() as sock:
            raw = RawClient(sock, listener.address)
            await raw.connect(listener)
            raw.others_region = host.domain.register(others := bytearray(BLANK), EVERY_RIGHT)
            yield raw
        await exercise(bystander, host, 10_000)
        assert others == BLANK


@pytest.mark.parametrize(
    ("spoil", "counter"),
    [
        (lambda packet: packet[:8], "bad_length"),
        (lambda packet: packet[:20], "bad_length"),
        (lambda packet: packet + b"?", "bad_length"),
        (lambda packet: b"\x1f" + packet[1:], "bad_opcode"),
        (lambda packet: bytes([wire.UC | packet[0]]) + packet[1:], "bad_opcode"),
        (lambda packet: packet[:2] + b"\x12\x34" + packet[4:], "bad_partition_key"),
    ],
    ids=["runt", "cut", "unaligned", "opcode", "service", "partition"],
)
async def test_a_malformed_packet_is_dropped(device, client, spoil, counter):
    await client.send(spoil(client.write()))
    await client.check_still_works()
    assert faults(device) == {counter: 1}


async def test_a_wrong_icrc_is_dropped(device, client):
    await client.send(client.write(), damage=1)
    await client.check_still_works()
    assert faults(device) == {"bad_icrc": 1}


async def test_an_unknown_queue_pair_draws_a_reset(device, client):
    await client.send(client.write(number=2))
    assert await client.hear(cm.Disconnect) == (0, 0, 2)
    await client.check_still_works()
    assert faults(device) == {"unknown_queue_pair": 1}


@pytest.mark.parametrize("other", ["host", "port"])
async def test_another_source_can_neither_write_nor_disconnect(device, client, other):
    place = ("127.0.0.2", client.socket.getsockname()[1]) if other == "host" else (HOST, 0)
    with udp_socket(*place) as sock:
        stranger = RawClient(sock, client.server)
        await stranger.send(client.write())
        await stranger.say(cm.Disconnect(0, 0, NUMBER))
        await stranger.say(cm.Disconnect(1, client.reply.local_id, client.reply.number))
        await stranger.hear(cm.Disconnected)
    await client.check_still_works()
    assert faults(device) == {"wrong_source": 1}


@pytest.mark.parametrize("fault", ["key", "domain", "bounds", "length", "mtu"])
async def test_a_forbidden_write_draws_a_nak_and_ends_its_connection(device, client, fault):
    region, others = client.region, client.others_region
    denied, invalid = (2, "access_errors"), (1, "invalid_requests")
    packet, (code, counter) = {
        "key": (client.write(key=region.key ^ 1), denied),
        "domain": (client.write(key=others.key, address=others.address), denied),
        "bounds": (client.write(address=region.address + len(BLANK) - 3), denied),
        "length": (client.write(length=8), invalid),
        "mtu": (client.write(b"x" * (MTU + 4)), invalid),
    }[fault]
    await client.send(packet)
    assert await client.acknowledgement() == (wire.NAK, code)
    assert isinstance(await client.end.failure(), rdma.PeerViolationError)
    assert client.memory.holds(BLANK)
    assert faults(device) == {counter: 1}


async def test_a_reset_ends_the_connection(client):
    await client.say(cm.Disconnect(0, 0, NUMBER))
    assert (await client.end.failure()).errno == errno.ECONNRESET


async def test_a_client_whose_socket_closes_is_found_out(client):
    client.end.queue_pair.post_receive(inbox := bytearray(1))
    client.socket.close()
    assert "is gone" in (await client.end.failure()).strerror
    inbox.clear()  # raises while the buffer is pinned

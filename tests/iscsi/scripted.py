"""A target in this process, a stand-in for its device, and an initiator that a test scripts."""

import hashlib
import itertools
import math
from contextlib import asynccontextmanager

import google_crc32c
import pytest
import trio

import rdma
from rdma.sockets import accept_tcp, address_of, close_socket, listen_tcp
from tests.support.transports import TRANSPORTS
from ulps import inline
from ulps.iscsi import pdus
from ulps.iscsi.portal import Authentication, Offering, Target
from ulps.iscsi.target import IscsiServer
from ulps.iscsi.text import decode_text, encode_text
from ulps.iser import wire
from ulps.scsi.device import Nexus, Outcome, TargetDevice, encode_lun

IQN = "iqn.2026-12.test:disk"
NAME = "iqn.2026-12.test:client"
NOTHING, READ, WRITE, GATED, CRASH, SENSE = range(6)
"""The operations of `Device`."""
HASHES = {"5": hashlib.md5, "6": hashlib.sha1, "7": hashlib.sha256}
RDMA_TRANSPORTS = [name for name in TRANSPORTS if name != "tcp"]

on_tcp = pytest.mark.parametrize("transport", ["tcp"])
on_rdma = pytest.mark.parametrize("transport", RDMA_TRANSPORTS)


def pattern(size):
    return hashlib.shake_128(b"pattern").digest(size)


class Device(TargetDevice, Nexus):
    """A CDB is an operation and a size. There are LUNs 0 and 1."""

    def __init__(self):
        self.events = []
        self.written = []
        self.gate = trio.Event()
        self.arrivals = trio.Semaphore(0)

    def attach(self, initiator):
        self.events.append("attach")
        return self

    async def execute(self, lun, cdb, data, borrow):
        operation, size = cdb[0], int.from_bytes(cdb[1:])
        self.events.append(size)
        if operation == READ:
            buffer = borrow(size)
            buffer[:] = pattern(size)
            return Outcome(data=buffer)
        if operation == WRITE:
            self.written.append(bytes(data))
            return Outcome(wanted=size)
        if operation == GATED:
            await inline.detach()
            self.arrivals.release()
            await self.gate.wait()
            self.events.append("passed")
        if operation == CRASH:
            raise KeyError("a bug")
        return Outcome(2, sense=pattern(size)) if operation == SENSE else Outcome()

    def has_lun(self, lun):
        return lun < 2

    def reset(self, lun):
        self.events.append(("reset", lun))

    def close(self):
        self.events.append("close")


class TcpWire:
    def __init__(self, stream):
        self.stream = stream
        self.header_digest = self.data_digest = False

    def encode(self, header, data=b""):
        head, body = pdus.encode_header(header, len(data)), data + bytes(-len(data) % 4)
        return head + crc(head) * self.header_digest + body + crc(body) * self._has_digest(data)

    def _has_digest(self, data):
        return self.data_digest and bool(data)

    async def send(self, header, data=b"", control=None):
        await self.send_raw(self.encode(header, data))

    async def send_raw(self, raw):
        await self.stream.send_all(raw)

    async def _read(self, size, has_digest):
        data = b""
        while len(data) < size:
            try:
                more = await self.stream.receive_some(size - len(data))
            except trio.BrokenResourceError:
                more = b""
            if not more:
                raise EOFError
            data += more
        if has_digest:
            assert await self._read(4, False) == crc(data)
        return data

    async def receive(self):
        head = await self._read(48, self.header_digest)
        length = int.from_bytes(head[5:8])
        body = await self._read(length + -length % 4, self._has_digest(length))
        return pdus.decode_header(head), body[:length]

    def close(self):
        self.stream.socket.close()


def crc(data):
    return google_crc32c.value(data).to_bytes(4, "little")


class IserWire:
    def __init__(self, device):
        self.domain = device.create_protection_domain()
        self.arrivals = device.create_completion_queue()
        ignored = device.create_completion_queue(lambda completion: None)
        self.queue_pair = self.domain.create_queue_pair(ignored, self.arrivals)
        for _ in range(100):
            self._post(bytearray(wire.HEADERS_SIZE + 8192))

    def _post(self, buffer):
        self.queue_pair.post_receive(buffer, context=buffer)

    async def send(self, header, data=b"", control=None):
        await self.send_raw(wire.encode_message(header, data, control))

    async def send_raw(self, raw):
        self.queue_pair.post_send(raw)

    async def receive_raw(self):
        completion = await self.arrivals.next()
        if completion.status is not rdma.Status.SUCCESS:
            raise EOFError
        self.invalidated = completion.invalidated_key
        self._post(bytearray(len(completion.context)))
        return memoryview(completion.context)[: completion.length]

    async def receive(self):
        header, data = wire.decode_pdu(await self.receive_raw())
        return header, bytes(data)

    def close(self):
        self.domain.close()


class Script:
    def __init__(self, link, *, name=NAME, target=IQN, isid=b"ISID-1", cmd_sn=100):
        self.wire, self.isid, self.cmd_sn = link, isid, cmd_sn
        self.is_rdma = isinstance(link, IserWire)
        self.send, self.receive = link.send, link.receive
        self.identity = {"InitiatorName": name}
        self.identity |= {"TargetName": target} if target else {"SessionType": "Discovery"}
        self.tags = itertools.count(1)
        self.sinks = {}
        self.agreed = {}

    async def step(self, keys, stage, next_stage=None, **fields):
        """One Login Request. Returns the response and its keys."""
        keys, self.identity = {**self.identity, **keys}, {}
        await self.send_login(encode_text(keys.items()), stage, next_stage, **fields)
        response, text = await self.receive()
        return response, dict(decode_text(text))

    async def send_login(self, text, stage, next_stage=None, **fields):
        transit = {} if next_stage is None else {"transit": True, "next_stage": next_stage}
        fields = {"stage": stage, "isid": self.isid, "cmd_sn": self.cmd_sn, **transit, **fields}
        await self.send(pdus.LoginRequest(**fields), text)

    async def log_in(self, **keys):
        """The operational stage. Returns the status."""
        if self.is_rdma:
            keys = {"RDMAExtensions": "Yes", **keys}
        self.accepted, self.agreed = await self.step(keys, 1, 3)
        if not self.is_rdma:
            self.wire.header_digest = self.agreed.get("HeaderDigest") == "CRC32C"
            self.wire.data_digest = self.agreed.get("DataDigest") == "CRC32C"
        return self.accepted.status

    async def get_challenge(self, algorithms="5"):
        response, keys = await self.step({"AuthMethod": "CHAP,None"}, 0, 1)
        assert (response.transit, keys["AuthMethod"]) == (False, "CHAP")
        return (await self.step({"CHAP_A": algorithms}, 0))[1]

    async def prove(self, challenge, account, **more):
        identifier, value = int(challenge["CHAP_I"]), bytes.fromhex(challenge["CHAP_C"][2:])
        proof = chap(challenge["CHAP_A"], identifier, account.secret, value)
        return await self.step({"CHAP_N": account.user, "CHAP_R": proof, **more}, 0, 1)

    def next_sn(self):
        self.cmd_sn = (self.cmd_sn + 1) % 2**32
        return (self.cmd_sn - 1) % 2**32

    async def start(self, operation, size=0, *, out=b"", sent=0, unasked=None, lun=0, **fields):
        """Send a command with `sent` bytes of `out` as immediate data. Returns its tag."""
        if "cmd_sn" not in fields:
            fields["cmd_sn"] = self.cmd_sn if fields.get("immediate") else self.next_sn()
        fields = {
            "task_tag": next(self.tags),
            "reads": operation == READ,
            "writes": bool(out),
            "expected_length": size if operation == READ else len(out),
            "cdb": bytes([operation]) + size.to_bytes(15),
            **fields,
        }
        command = pdus.ScsiCommand(lun=encode_lun(lun), **fields)
        sink = self.sinks[command.task_tag] = bytearray(command.expected_length * command.reads)
        control = None
        if self.is_rdma and (sink or out):
            rights = rdma.Access.REMOTE_WRITE if sink else rdma.Access.REMOTE_READ
            region = self.wire.domain.register(sink or out, rights | rdma.Access.REMOTE_INVALIDATE)
            self.key, at = region.key, region.address + (unasked or sent)
            control = wire.Control(1, not sink, bool(sink), region.key, at, region.key, at)
        await self.send(command, out[:sent], control)
        return command.task_tag

    async def send_data(self, tag, out, start, end, transfer_tag=pdus.NO_TAG, step=4096):
        for count, at in enumerate(range(start, end, step)):
            header = pdus.DataOut(
                final=at + step >= end,
                task_tag=tag,
                transfer_tag=transfer_tag,
                data_sn=count,
                offset=at,
            )
            await self.send(header, out[at : min(at + step, end)])

    async def status(self, out=b""):
        """Answer R2Ts and collect Data-In until a status comes. Returns it and its data."""
        while True:
            header, data = await self.receive()
            if isinstance(header, pdus.R2t):
                end = header.offset + header.length
                await self.send_data(header.task_tag, out, header.offset, end, header.transfer_tag)
                continue
            if isinstance(header, pdus.DataIn):
                self.sinks[header.task_tag][header.offset : header.offset + len(data)] = data
                if not header.has_status:
                    continue
            return header, self.sinks.get(header.task_tag) or data

    async def run(self, operation, size=0, **options):
        tag = await self.start(operation, size, **options)
        header, data = await self.status(options.get("out", b""))
        assert header.task_tag == tag
        return header, data

    async def ping(self, data=b""):
        """Shows that the target has taken all that came before, and has nothing else to say."""
        await self.send(pdus.NopOut(task_tag=0xABC, cmd_sn=self.cmd_sn), data)
        header, echo = await self.receive()
        assert (type(header), header.task_tag, echo) == (pdus.NopIn, 0xABC, data)
        return header

    async def ask(self, function, lun=0, **fields):
        fields = {"task_tag": 0xDEF, "cmd_sn": self.cmd_sn, "lun": encode_lun(lun), **fields}
        await self.send(pdus.TaskRequest(function=function, **fields))

    async def outcome(self):
        header, _ = await self.receive()
        assert (type(header), header.task_tag) == (pdus.TaskResponse, 0xDEF)
        return header.response

    async def send_targets(self, value="All"):
        """Returns the pairs, and the pieces in which they came."""
        text, transfer_tag, pieces = f"SendTargets={value}\0".encode(), pdus.NO_TAG, []
        while True:
            request = pdus.TextRequest(task_tag=7, transfer_tag=transfer_tag, cmd_sn=self.next_sn())
            await self.send(request, text)
            header, piece = await self.receive()
            pieces.append(piece)
            assert header.continues != header.final
            if header.final:
                return decode_text(b"".join(pieces)), pieces
            text, transfer_tag = b"", header.transfer_tag

    async def expect_end(self):
        with pytest.raises(EOFError):
            await self.receive()


def chap(algorithm, identifier, secret, challenge):
    return "0x" + HASHES[algorithm](bytes([identifier]) + secret + challenge).hexdigest()


def admit_all(address, name):
    return None


class Bench:
    def __init__(self, fabric):
        self.fabric = fabric
        self.device = Device()
        self.server = IscsiServer(Offering({}))
        self.serve_stream = self.server.serve_stream
        self.links = []
        self.offer()

    def offer(self, denial=admit_all, accounts=(), own=None, targets=None, **options):
        authentication = Authentication(tuple(accounts), own)
        if targets is None:
            targets = {IQN: Target(self.device, denial, authentication)}
        options = {"ping_interval": math.inf, **options}
        self.server.offer(Offering(targets, authentication, **options))

    async def connect(self, private_data=b"\x80\0\0\0", **identity):
        if self.fabric is None:
            link = TcpWire(await trio.open_tcp_stream(*self.address))
        else:
            link = IserWire(self.fabric)
            link.answer = await rdma.connect(
                link.queue_pair, *self.address, private_data=private_data
            )
        self.links.append(link)
        return Script(link, **identity)

    async def session(self, keys=None, **identity):
        script = await self.connect(**identity)
        assert await script.log_in(**keys or {}) == 0
        return script

    @asynccontextmanager
    async def serving(self, accept, serve):
        async def keep_accepting():
            while True:
                nursery.start_soon(serve, await accept())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_accepting)
            yield self
            nursery.cancel_scope.cancel()
        for link in self.links:
            link.close()


@asynccontextmanager
async def open_bench(transport, **device_options):
    if transport == "tcp":
        bench, listener = Bench(None), listen_tcp(rdma.Address("127.0.0.1", 0))
        bench.address = address_of(listener.getsockname())
        async with bench.serving(lambda: accept_tcp(listener), lambda c: bench.serve_stream(c)):
            yield bench
        close_socket(listener)
        return
    async with rdma.open_device(transport, **device_options) as fabric:
        bench, listener = Bench(fabric), await rdma.listen(fabric, "127.0.0.1", 0)
        bench.address = listener.address
        async with bench.serving(listener.next_request, bench.server.serve_rdma):
            yield bench


@pytest.fixture
async def bench(transport, caplog):
    async with open_bench(transport) as opened:
        yield opened
    assert "internal error" not in caplog.text

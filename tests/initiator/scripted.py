"""A target that a test plays by hand, to do what ours never does."""

from contextlib import asynccontextmanager

import trio

import rdma
from rdma.nurseries import open_background_nursery
from tests.initiator.portals import IQN, Device, Store
from tests.support.transports import disk_url
from ulps.iscsi import pdus
from ulps.iscsi.text import decode_text, encode_text
from ulps.iser.wire import decode_pdu, encode_message
from ulps.scsi.device import InitiatorPort


class Peer:
    """One connection. It numbers what it sends, and keeps `window` commands open."""

    window = 32
    _exp_cmd_sn = _stat_sn = 0

    async def receive(self, kind):
        header, data = await self._receive()
        assert type(header) is kind
        self._exp_cmd_sn = header.cmd_sn + (not header.immediate)
        return header, data

    async def send(self, header, data=b""):
        self._stat_sn += 1
        numbers = {"exp_cmd_sn": self._exp_cmd_sn, "max_cmd_sn": self._exp_cmd_sn + self.window - 1}
        await self._send(header._replace(stat_sn=self._stat_sn, **numbers), data)

    async def login_keys(self):
        self.request, data = await self.receive(pdus.LoginRequest)
        return dict(decode_text(data))

    async def answer_login(self, keys=None, *, transit=False, text=b"", **fields):
        stages = {"stage": self.request.stage, "next_stage": transit and self.request.next_stage}
        response = pdus.LoginResponse(transit=transit, **stages, **fields)
        await self.send(response, text + encode_text((keys or {}).items()))

    async def finish_login(self, **answers):
        """From the operational stage on."""
        offered = await self.login_keys()
        agreed = {key: value.split(",")[0] for key, value in offered.items()}
        await self.answer_login(agreed | answers, transit=True, tsih=1)

    async def log_in(self, **answers):
        await self.login_keys()
        await self.answer_login({"AuthMethod": "None"}, transit=True)
        await self.finish_login(**answers)

    async def list_one_target(self):
        request, _ = await self.receive(pdus.TextRequest)
        await self.send(pdus.TextResponse(task_tag=request.task_tag), b"TargetName=found\0")
        await self.see_out()

    async def open_disk(self, **answers):
        """Over TCP: log in, and describe a disk."""
        await self.log_in(**answers)
        nexus = Device(Store()).attach(InitiatorPort("anyone", bytes(6)))
        described = False
        while not described:
            command, _ = await self.receive(pdus.ScsiCommand)
            ended = await nexus.execute(0, command.cdb, memoryview(b""), None)
            if ended.status:
                response = pdus.ScsiResponse(task_tag=command.task_tag, status=ended.status)
                await self.send(response, len(ended.sense).to_bytes(2) + ended.sense)
            else:
                await self.answer_read(command, ended.data)
                described = command.cdb[0] == 0x9E

    async def answer_read(self, command, data, **fields):
        residual = max(command.expected_length - len(data), 0)
        fields |= {"has_status": True, "underflow": residual > 0, "residual": residual}
        await self.send(pdus.DataIn(task_tag=command.task_tag, **fields), data)

    async def see_out(self):
        request, _ = await self.receive(pdus.LogoutRequest)
        await self.send(pdus.LogoutResponse(task_tag=request.task_tag))
        await self._hang_up()


class _TcpPeer(Peer):
    def __init__(self, stream):
        self.stream = stream

    async def _hang_up(self):
        await self.stream.aclose()

    async def _exactly(self, count):
        data = b""
        while len(data) < count:
            piece = await self.stream.receive_some(count - len(data))
            assert piece, "the initiator hung up"
            data += piece
        return data

    async def _receive(self):
        header = await self._exactly(pdus.HEADER_SIZE)
        length = pdus.PREFIX.parse(header).data_length
        return pdus.decode_header(header), (await self._exactly(length + -length % 4))[:length]

    async def _send(self, header, data):
        padding = bytes(-len(data) % 4)
        await self.stream.send_all(pdus.encode_header(header, len(data)) + data + padding)


class _RdmaPeer(Peer):
    def __init__(self, device):
        self._arrivals = device.create_completion_queue()
        self.queue_pair = device.create_protection_domain().create_queue_pair(self._arrivals)
        for _ in range(64):
            buffer = memoryview(bytearray(9000))
            self.queue_pair.post_receive(buffer, context=buffer)

    async def _hang_up(self):
        await self.queue_pair.disconnect()

    async def _receive(self):
        arrival = await self._arrivals.next()
        return decode_pdu(arrival.context[: arrival.length])

    async def _send(self, header, data):
        self.queue_pair.post_send(encode_message(header, data), signaled=False)


@asynccontextmanager
async def _accepting(transport):
    if transport == "tcp":
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        streams = []

        async def accept_stream():
            streams.append(await listener.accept())
            return _TcpPeer(streams[-1])

        with listener.socket:
            try:
                yield listener.socket.getsockname()[1], accept_stream
            finally:
                for stream in streams:
                    stream.socket.close()
        return
    async with rdma.open_device(transport) as device:
        listener = await rdma.listen(device, "127.0.0.1", 0)

        async def accept_request():
            peer = _RdmaPeer(device)
            await (await listener.next_request()).accept(peer.queue_pair)
            return peer

        yield listener.address.port, accept_request


@asynccontextmanager
async def scripted(script, transport="tcp", **query):
    """Run `script(accept)` to its end beside the block, which gets the URL."""
    finished = trio.Event()

    async def play():
        await script(accept)
        finished.set()

    async with _accepting(transport) as (port, accept), open_background_nursery() as nursery:
        accept.address = f"127.0.0.1:{port}"
        nursery.start_soon(play)
        yield disk_url(transport, accept.address, IQN, **query)
        await finished.wait()

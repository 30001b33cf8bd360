"""Both ends of rdma-core's `rping`.

For each ping, the client advertises a source, which the server reads, and then a sink, to which
the server writes the text back. The server answers each advertisement with a Send.
"""

import errno
import itertools
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Annotated, NamedTuple

import trio
from construct import Int32ub, Int64ub

from .connections import connect
from .errors import PeerViolationError, RdmaError
from .layout import Layout
from .verbs import Access, Buffer, ConnectionRequest, Device, Status

DEFAULT_PORT = 7174
MAX_SIZE = 16 * 1024 * 1024
REPLY_TIMEOUT = 30.0

_ALPHABET = bytes(range(ord("A"), ord("z") + 1))


class Advertisement(NamedTuple):
    address: Annotated[int, Int64ub]
    key: Annotated[int, Int32ub]
    size: Annotated[int, Int32ub]


ADVERTISEMENT = Layout(Advertisement)
_GO_AHEAD = bytes(ADVERTISEMENT.size)


class _DisconnectedError(RdmaError):
    """The peer left in good order."""


class _Endpoint:
    def __init__(self, device: Device) -> None:
        self.domain = device.create_protection_domain()
        self._reads = device.create_completion_queue()
        self._arrivals = device.create_completion_queue()
        self.queue_pair = self.domain.create_queue_pair(self._reads, self._arrivals, read_depth=1)
        self._inbox = bytearray(ADVERTISEMENT.size)
        self.queue_pair.post_receive(self._inbox)

    def send(self, message: bytes) -> None:
        self.queue_pair.post_send(message, signaled=False)

    async def receive(self) -> Advertisement:
        arrival = await self._arrivals.next()
        self._check(arrival.status)
        advertisement = ADVERTISEMENT.parse(self._inbox)
        if arrival.length != ADVERTISEMENT.size or advertisement.size > MAX_SIZE:
            raise PeerViolationError(
                f"{self.queue_pair.peer_address} sent something other than a ping of at most "
                f"{MAX_SIZE:,} bytes; run `rping` or `ulps ping` there"
            )
        self.queue_pair.post_receive(self._inbox)
        return advertisement

    async def read(self, source: Advertisement) -> bytearray:
        text = bytearray(source.size)
        self.queue_pair.post_read(text, source.key, source.address)
        self._check((await self._reads.next()).status)
        return text

    async def expose(self, buffer: Buffer, access: Access) -> None:
        """Let the server at `buffer` until it says that it is done."""
        region = self.domain.register(buffer, access)
        try:
            self.send(ADVERTISEMENT.build(Advertisement(region.address, region.key, region.length)))
            with trio.move_on_after(REPLY_TIMEOUT):
                await self.receive()
                return
        finally:
            region.invalidate()
        raise RdmaError(
            errno.ETIMEDOUT,
            f"{self.queue_pair.peer_address} gave no answer in {REPLY_TIMEOUT:g} s; "
            "run `rping -s` or `ulps ping --listen` there",
        )

    def _check(self, status: Status) -> None:
        if status is not Status.SUCCESS:
            raise self.queue_pair.error or _DisconnectedError(
                errno.ECONNRESET,
                f"{self.queue_pair.peer_address} disconnected in the middle of a ping; check that "
                "it runs `rping -s`, with a size no smaller than ours, or `ulps ping --listen`",
            )


def _text(number: int, size: int) -> bytes:
    """What rping sends: a label, then letters that shift with each ping, then a NUL."""
    shift = number % len(_ALPHABET)
    letters = (_ALPHABET[shift:] + _ALPHABET[:shift]) * (size // len(_ALPHABET) + 1)
    return (b"rdma-ping-%d: " % number + letters)[: size - 1] + b"\0"


async def send_pings(
    device: Device,
    host: str,
    port: int,
    count: int,
    size: int,
    report: Callable[[int, float], None],
) -> None:
    """Send `count` pings, or without end if it is 0, and report each one's number and seconds."""
    endpoint = _Endpoint(device)
    with closing(endpoint.domain):
        await connect(endpoint.queue_pair, host, port)
        for number in range(count) if count else itertools.count():
            text, echo = _text(number, size), bytearray(size)
            start = time.perf_counter()
            await endpoint.expose(text, Access.REMOTE_READ)
            await endpoint.expose(echo, Access.REMOTE_WRITE)
            seconds = time.perf_counter() - start
            if echo != text:
                message = f"ping {number} came back changed; check the link and the peer's memory"
                raise RdmaError(errno.EIO, message)
            report(number, seconds)
        await endpoint.queue_pair.disconnect()


async def answer_pings(request: ConnectionRequest) -> int:
    """Echo one client's pings until it disconnects, and return how many there were."""
    endpoint = _Endpoint(request.device)
    answered = 0
    with closing(endpoint.domain), suppress(_DisconnectedError):
        await request.accept(endpoint.queue_pair)
        while True:
            text = await endpoint.read(await endpoint.receive())
            endpoint.send(_GO_AHEAD)
            sink = await endpoint.receive()
            endpoint.queue_pair.post_write(text, sink.key, sink.address, signaled=False)
            endpoint.send(_GO_AHEAD)
            answered += 1
    return answered

"""Accepts connections for a storage protocol, over TCP and any RDMA device."""

import errno
import logging
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

import rdma
from rdma import Address, ConnectionRequest, StreamDevice
from rdma.nurseries import open_background_nursery
from rdma.sockets import accept_tcp, address_of, close_socket, listen_tcp

logger = logging.getLogger(__name__)

TCP = "tcp"
DEFAULT_DEVICE = "iwarp"
DEFAULT_TRANSPORTS = (DEFAULT_DEVICE, TCP)

MAX_CONNECTIONS = 4096
"""Or half of `ulimit -n` if that is less, so that descriptors remain for storage."""
GREETING_SECONDS = 30.0
"""How long a new connection may take to show which transport it speaks."""
_PARTIAL_GREETING_PAUSE = 0.02


class Handlers(NamedTuple):
    """Each serves one connection until it ends."""

    stream: Callable[[socket.socket], Awaitable[None]]
    request: Callable[[ConnectionRequest], Awaitable[None]]
    unserved_stream: Callable[[socket.socket], Awaitable[None]]
    """Tells a TCP client, in its own protocol, that TCP is not served. Hung up on, it retries."""


class Endpoint(NamedTuple):
    transport: str
    """`TCP`, or a device's name."""
    address: Address


@asynccontextmanager
async def open_listeners(
    addresses: Sequence[Sequence[Address]],
    transports: Sequence[str],
    handlers: Handlers,
) -> AsyncIterator[list[Endpoint]]:
    """Serve connections until the block ends.

    Each item of `addresses` holds the addresses of one host, at least one of which must be this
    machine's.
    """
    _check_transports(transports)
    async with AsyncExitStack() as resources:
        # The default device is opened even when it is not served, to refuse its clients in words.
        devices = {
            name: await resources.enter_async_context(rdma.open_device(name))
            for name in dict.fromkeys([*transports, DEFAULT_DEVICE])
            if name != TCP
        }
        acceptor = _Acceptor(devices, list(dict.fromkeys(transports)), handlers)
        for alternatives in addresses:
            await acceptor.bind_host(alternatives, resources)
        async with open_background_nursery() as nursery:
            acceptor.start(nursery)
            yield acceptor.endpoints


def _check_transports(transports: Sequence[str]) -> None:
    known = [*rdma.device_names(), TCP]
    for name in transports:
        if name not in known:
            raise OSError(
                errno.ENODEV, f"there is no device {name!r}; use one of: {', '.join(known)}"
            )


class _Acceptor:
    def __init__(
        self,
        devices: dict[str, rdma.Device],
        transports: list[str],
        handlers: Handlers,
    ) -> None:
        self.endpoints: list[Endpoint] = []
        self._devices, self._transports = devices, transports
        self._handlers = handlers
        self._refused: set[str] = set()
        self._stream_devices = {
            name: device for name, device in devices.items() if isinstance(device, StreamDevice)
        }
        self._sockets: list[socket.socket] = []
        self._listeners: list[rdma.Listener] = []
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(MAX_CONNECTIONS, descriptors // 2)
        self._connections = 0
        self._was_full = False

    async def bind_host(self, alternatives: Sequence[Address], resources: AsyncExitStack) -> None:
        absent = []
        for address in alternatives:
            try:
                await self._bind(address, resources)
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                absent.append(error)
        if len(absent) == len(alternatives):
            raise absent[0]

    async def _bind(self, address: Address, resources: AsyncExitStack) -> None:
        if any(endpoint.address == address for endpoint in self.endpoints):
            return
        over_tcp = [
            name for name in self._transports if name == TCP or name in self._stream_devices
        ]
        if over_tcp:
            listening = listen_tcp(address)
            resources.callback(close_socket, listening)
            self._sockets.append(listening)
            address = address_of(listening.getsockname())
            self.endpoints += [Endpoint(name, address) for name in over_tcp]
        for name in self._transports:
            if name not in over_tcp:
                listener = await rdma.listen(self._devices[name], *address)
                self._listeners.append(await resources.enter_async_context(listener))
                self.endpoints.append(Endpoint(name, listener.address))

    def start(self, nursery: trio.Nursery) -> None:
        for listening in self._sockets:
            nursery.start_soon(self._accept_streams, listening, nursery)
        for listener in self._listeners:
            nursery.start_soon(self._accept_requests, listener, nursery)

    async def _accept_streams(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        while True:
            connection = await accept_tcp(listening)
            if self._take_slot():
                nursery.start_soon(self._contain, partial(self._dispatch, connection))
            else:
                close_socket(connection)

    async def _accept_requests(self, listener: rdma.Listener, nursery: trio.Nursery) -> None:
        while True:
            request = await listener.next_request()
            if self._take_slot():
                nursery.start_soon(self._contain, partial(self._serve_request, request))
            else:
                nursery.start_soon(_refuse, request, "the server has too many connections")

    def _take_slot(self) -> bool:
        full = self._connections >= self._max_connections
        if full and not self._was_full:
            logger.warning("refusing connections beyond %d; see `ulimit -n`", self._connections)
        self._was_full = full
        self._connections += not full
        return not full

    async def _contain(self, serve: Callable[[], Awaitable[None]]) -> None:
        try:
            await serve()
        except OSError as error:
            logger.info("a connection failed: %s", error.strerror or error)
        except Exception:
            logger.exception("closed a connection after an internal error")
        finally:
            self._connections -= 1

    async def _dispatch(self, connection: socket.socket) -> None:
        with ExitStack() as ownership:
            ownership.callback(close_socket, connection)
            transport = await self._transport_of(connection)
            if transport is None:
                return
            served = transport in self._transports
            if not served:
                self._log_refusal(address_of(connection.getpeername()), transport)
            if transport == TCP:
                handler = self._handlers.stream if served else self._handlers.unserved_stream
                await handler(connection)
                return
            ownership.pop_all()  # The device may need the socket after the handler has returned.
        request = await self._stream_devices[transport].request_from_socket(connection)
        if served:
            await self._serve_request(request)
        else:
            await _refuse(request, f"this port serves only {', '.join(self._transports)}")

    async def _serve_request(self, request: ConnectionRequest) -> None:
        try:
            await self._handlers.request(request)
        except Exception:
            with suppress(ValueError):  # The handler had answered.
                await _refuse(request, "the server failed")
            raise

    def _log_refusal(self, peer: Address, transport: str) -> None:
        level = logging.INFO if transport in self._refused else logging.WARNING
        self._refused.add(transport)
        logger.log(level, "refused %s: it speaks %s, which --device leaves out", peer, transport)

    async def _transport_of(self, connection: socket.socket) -> str | None:
        """Tell by the first bytes, leaving them unread. None if the peer leaves or is silent."""
        greetings = {name: device.greeting for name, device in self._stream_devices.items()}
        longest = max(map(len, greetings.values()), default=1)
        with trio.move_on_after(GREETING_SECONDS):
            await trio.lowlevel.wait_readable(connection)
            while start := connection.recv(longest, socket.MSG_PEEK):
                for name, greeting in greetings.items():
                    if start.startswith(greeting):
                        return name
                if not any(greeting.startswith(start) for greeting in greetings.values()):
                    return TCP
                # The socket stays readable, so there is no event to wait for.
                await trio.sleep(_PARTIAL_GREETING_PAUSE)
        return None


async def _refuse(request: ConnectionRequest, reason: str) -> None:
    try:
        await request.reject(reason.encode()[: request.device.capabilities.max_private_data])
    except OSError as error:
        logger.debug("%s left before it was refused: %s", request.peer_address, error)

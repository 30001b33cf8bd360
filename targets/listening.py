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

from .holding import Held, Holder, open_holder

logger = logging.getLogger(__name__)

TCP = "tcp"
DEFAULT_DEVICE = "iwarp"
DEFAULT_TRANSPORTS = (DEFAULT_DEVICE, TCP)

MAX_CONNECTIONS = 4096
"""Or half of `ulimit -n` if that is less, so that descriptors remain for storage."""
GREETING_SECONDS = 30.0
"""How long a new connection may take to show which transport it speaks."""
_PARTIAL_GREETING_PAUSE = 0.02
_FREE_PORT_ATTEMPTS = 64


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


class _Place(NamedTuple):
    """What one address needs bound. A move keeps the places that stay the same."""

    address: Address
    repetition: int
    """Each mention of port 0 gets a port of its own."""
    has_socket: bool
    own_listeners: tuple[str, ...]
    """The devices that do not run on the TCP socket."""


@asynccontextmanager
async def open_listeners(
    addresses: Sequence[Sequence[Address]],
    transports: Sequence[str],
    handlers: Handlers,
) -> AsyncIterator[list[Endpoint]]:
    """Serve connections until the block ends. The arguments are as for `Acceptor.moving`."""
    async with open_acceptor(handlers) as acceptor:
        async with acceptor.moving(addresses, transports) as start_accepting:
            start_accepting()
        yield acceptor.endpoints


@asynccontextmanager
async def open_acceptor(handlers: Handlers) -> AsyncIterator["Acceptor"]:
    """It listens nowhere until it is moved. Leaving the block ends its connections."""
    async with (
        open_holder() as devices,
        open_background_nursery() as connections,
        open_holder() as listeners,
    ):
        yield Acceptor(devices, connections, listeners, handlers)


def check_transports(transports: Sequence[str]) -> None:
    known = [*rdma.device_names(), TCP]
    for name in transports:
        if name not in known:
            raise OSError(
                errno.ENODEV, f"there is no device {name!r}; use one of: {', '.join(known)}"
            )


class Acceptor:
    def __init__(
        self, devices: Holder, connections: trio.Nursery, listeners: Holder, handlers: Handlers
    ) -> None:
        self._device_holder, self._listener_holder = devices, listeners
        self._nursery, self._handlers = connections, handlers
        self._devices: dict[str, rdma.Device] = {}
        self._stream_devices: dict[str, StreamDevice] = {}
        self._transports: list[str] = []
        self._bound: dict[_Place, Held[list[Endpoint]]] = {}
        self._refused: set[str] = set()
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(MAX_CONNECTIONS, descriptors // 2)
        self._connections = 0
        self._was_full = False

    @property
    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint(name, address)
            for held in self._bound.values()
            for kind, address in held.value
            for name in (self._over_tcp(self._transports) if kind == TCP else [kind])
        ]

    @asynccontextmanager
    async def moving(
        self, addresses: Sequence[Sequence[Address]], transports: Sequence[str]
    ) -> AsyncIterator[Callable[[], None]]:
        """Listen on `addresses` instead, unless the block fails. Connections carry on.

        Each item holds the addresses of one host, at least one of which must be this machine's.
        The value starts accepting at the new addresses; call it unless the block fails.
        """
        check_transports(transports)
        transports = list(dict.fromkeys(transports))
        await self._open_devices(transports)
        hosts = self._places(addresses, transports)
        wanted = [place for alternatives in hosts for place in alternatives]
        opened = trio.Event()
        async with AsyncExitStack() as undo:
            for place, held in list(self._bound.items()):
                # 127.0.0.1:N must close before 0.0.0.0:N can open.
                address = held.value[0].address
                if place not in wanted and any(new.address.port == address.port for new in wanted):
                    await self._unbind(place)
                    undo.push_async_callback(self._bind, place, address, None)
            for alternatives in hosts:
                await self._bind_host(alternatives, opened, undo)

            def start_accepting() -> None:
                self._transports = transports
                opened.set()

            yield start_accepting
            undo.pop_all()
        for place in self._bound.keys() - wanted:
            await self._unbind(place)

    async def _open_devices(self, transports: list[str]) -> None:
        # The default device is opened even when it is not served, to refuse its clients in words.
        for name in [*transports, DEFAULT_DEVICE]:
            if name != TCP and name not in self._devices:
                held = await self._device_holder.hold(rdma.open_device(name))
                self._devices[name] = held.value
                if isinstance(held.value, StreamDevice):
                    self._stream_devices[name] = held.value

    def _over_tcp(self, transports: list[str]) -> list[str]:
        return [name for name in transports if name == TCP or name in self._stream_devices]

    def _places(
        self, addresses: Sequence[Sequence[Address]], transports: list[str]
    ) -> list[list[_Place]]:
        over_tcp = self._over_tcp(transports)
        others = tuple(name for name in transports if name not in over_tcp)
        return [
            [
                _Place(each, 0 if each.port else addresses[:n].count(host), bool(over_tcp), others)
                for each in host
            ]
            for n, host in enumerate(addresses)
        ]

    async def _bind_host(
        self, alternatives: list[_Place], opened: trio.Event, undo: AsyncExitStack
    ) -> None:
        absent = []
        for place in alternatives:
            if place in self._bound:
                continue
            try:
                await self._bind(place, place.address, opened)
                undo.push_async_callback(self._unbind, place)
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                absent.append(error)
        if len(absent) == len(alternatives):
            raise absent[0]

    async def _bind(self, place: _Place, address: Address, opened: trio.Event | None) -> None:
        # The first transport picks a free port, which may not be free for the others.
        for attempts_left in reversed(range(1 if address.port else _FREE_PORT_ATTEMPTS)):
            try:
                listening = self._listen(place, address, opened)
                self._bound[place] = await self._listener_holder.hold(listening)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not attempts_left:
                    raise

    async def _unbind(self, place: _Place) -> None:
        await self._bound.pop(place).release()

    @asynccontextmanager
    async def _listen(
        self, place: _Place, address: Address, opened: trio.Event | None
    ) -> AsyncIterator[list[Endpoint]]:
        async def accept_once_opened(accept: Callable[[], Awaitable[None]]) -> None:
            if opened is not None:
                await opened.wait()
            await accept()

        async with AsyncExitStack() as resources:
            endpoints, loops = [], []
            if place.has_socket:
                listening = listen_tcp(address)
                resources.callback(close_socket, listening)
                address = address_of(listening.getsockname())
                endpoints.append(Endpoint(TCP, address))
                loops.append(partial(self._accept_streams, listening))
            for name in place.own_listeners:
                listener = await rdma.listen(self._devices[name], *address)
                await resources.enter_async_context(listener)
                address = listener.address
                endpoints.append(Endpoint(name, address))
                loops.append(partial(self._accept_requests, listener))
            async with open_background_nursery() as nursery:
                for loop in loops:
                    nursery.start_soon(accept_once_opened, loop)
                yield endpoints

    async def _accept_streams(self, listening: socket.socket) -> None:
        while True:
            connection = await accept_tcp(listening)
            if self._take_slot():
                self._nursery.start_soon(self._contain, partial(self._dispatch, connection))
            else:
                close_socket(connection)

    async def _accept_requests(self, listener: rdma.Listener) -> None:
        while True:
            request = await listener.next_request()
            if self._take_slot():
                self._nursery.start_soon(self._contain, partial(self._serve_request, request))
            else:
                self._nursery.start_soon(_refuse, request, "the server has too many connections")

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

"""The RoCE device.

Standard peers send to UDP port 4791, which one process per address can own. So a listener also
takes packets *directly*, on the UDP port of its service, and answers those to the sender's port.
"""

import errno
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

import trio

from ...errors import RdmaError, closed_meanwhile
from ...sockets import explain_listen_error
from ...software.device import SoftwareDevice, SoftwareDomain
from ...verbs import Address, Capabilities, CompletionQueue, Device, Listener, QueuePair
from ...verbs import QueuePairState as State
from ..cm import wire as cm_wire
from ..cm.active import Attempt
from ..cm.manager import Manager
from ..cm.passive import IbListener, Listeners, check_private_data
from ..link import Path
from ..mad import MadService
from ..port import Port
from ..queue_pair import ConnectedQueuePair, ReliableQueuePair
from ..responder import MAX_READ_DEPTH
from ..wire import MTUS
from .sockets import (
    BUFFER_SIZE,
    STANDARD_PORT,
    RocePath,
    RoceRoute,
    RoceSocket,
    host_of,
    look_up_route,
    packed,
)

logger = logging.getLogger(__name__)

DIRECT_HEAD_START = 0.25
"""Seconds before a connection is also tried on the standard port."""
RESET_INTERVAL = 0.01
"""The least time between two answers to packets for unknown queue pairs."""


@dataclass(frozen=True, kw_only=True)
class Options:
    mtu: int = MTUS[-1]
    direct: bool = True
    buffer_size: int = BUFFER_SIZE
    remote_invalidation: bool = True
    handshake_timeout: float = 5.0

    def __post_init__(self) -> None:
        if self.mtu not in MTUS:
            raise ValueError(f"mtu must be one of {MTUS}")
        if self.buffer_size <= 0 or self.handshake_timeout <= 0:
            raise ValueError("buffer_size and handshake_timeout must be above 0")


@asynccontextmanager
async def open_device(**options: Any) -> AsyncIterator[Device]:
    device = RoceDevice(Options(**options))
    try:
        async with device.running():
            device.start_task(device.port.run)
            yield device
    finally:
        device.shut_down()


class RoceDevice(SoftwareDevice):
    name = "roce"

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.capabilities = Capabilities(
            remote_invalidation=options.remote_invalidation,
            runs_over_tcp=False,
            max_private_data=cm_wire.MAX_PRIVATE_DATA,
            max_read_depth=MAX_READ_DEPTH,
            immediate_data=True,
            atomics=True,
        )
        self.port = Port()
        self.port.on_stray = self._reset
        self._manager = Manager(MadService(self.port), options.handshake_timeout)
        self._listeners = Listeners(self._manager, self, self._route_of, self.check_idle)
        self._sockets: dict[Address, RoceSocket] = {}
        self._next_reset = -math.inf

    def new_queue_pair(
        self,
        domain: SoftwareDomain,
        send_queue: CompletionQueue,
        receive_queue: CompletionQueue,
        receive_depth: int,
        read_depth: int,
    ) -> ConnectedQueuePair:
        return ReliableQueuePair(
            self.port, domain, send_queue, receive_queue, receive_depth, read_depth
        )

    def check_idle(self, queue_pair: QueuePair) -> ConnectedQueuePair:
        super().check_idle(queue_pair)
        assert isinstance(queue_pair, ConnectedQueuePair)
        return queue_pair

    def shut_down(self) -> None:
        """Each peer hears of it once. One that misses that finds out by its keep-alives."""
        for request in list(self._listeners.known.values()):
            if request.transaction is None:
                request.refuse(cm_wire.Reason.NO_LISTENER)
        self.port.flush()
        for sock in self._sockets.values():
            sock.close()

    def _socket_at(self, address: Address) -> RoceSocket:
        """The caller must become a user of it."""
        everywhere = Address("::" if ":" in address.host else "0.0.0.0", address.port)
        sock = self._sockets.get(address)
        if sock is None and address.port == STANDARD_PORT:
            sock = self._sockets.get(everywhere)
        if sock is None:
            sock = RoceSocket(address, self.port, self.options.buffer_size, self._manager.lose_path)
            self._sockets[sock.address] = sock
            self.start_task(sock.run)
        return sock

    def _release(self, sock: RoceSocket) -> None:
        def close_if_unused() -> None:
            self.port.flush()
            if not sock.users and self._sockets.get(sock.address) is sock:
                self._sockets.pop(sock.address).close()

        sock.users -= 1
        if not sock.users:
            self.defer(close_if_unused)

    def _route_of(self, path: Path) -> RoceRoute | None:
        assert isinstance(path, RocePath)
        try:
            _, mtu, _ = look_up_route(Address(host_of(path.remote, path.scope), path.port))
        except OSError:
            return None
        return RoceRoute(path, min(mtu, self.options.mtu), self._release)

    def _reset(self, path: Path, number: int) -> None:
        """Like TCP's reset, so that a restarted server's clients need not wait for a timeout."""
        assert isinstance(path, RocePath)
        if not path.via.is_standard and (now := trio.current_time()) >= self._next_reset:
            self._next_reset = now + RESET_INTERVAL
            self._manager.send(path, cm_wire.Disconnect(0, 0, number), 0)

    async def _listen(self, address: Address) -> Listener:
        await trio.lowlevel.checkpoint()
        try:
            if address in self._listeners.by_address:
                raise OSError(errno.EADDRINUSE, "Address already in use")
            held = [self._socket_at(address)]
        except OSError as error:
            raise explain_listen_error(error, f"UDP {address}") from None
        # Linux takes no RoCE from loopback addresses.
        if not ip_address(address.host).is_loopback:
            try:
                held.append(self._socket_at(Address(address.host, STANDARD_PORT)))
            except OSError as error:
                problem = _standard_port_problem(address.host, error)
                logger.warning("only ulps can connect to %s: %s", held[0].address, problem)
        for sock in held:
            sock.users += 1

        def release() -> None:
            self.children.discard(listener)
            for sock in held:
                self._release(sock)

        listener = IbListener(self._listeners, held[0].address, release)
        self.children.add(listener)
        return listener

    async def _connect(self, queue_pair: QueuePair, peer: Address, private_data: bytes) -> bytes:
        check_private_data(private_data)
        ours = self.check_idle(queue_pair)
        await trio.lowlevel.checkpoint()
        attempts: list[Attempt] = []
        changed = trio.lowlevel.ParkingLot()
        try:
            local, mtu, scope = look_up_route(peer)
        except OSError as error:
            message = f"cannot reach {peer}: {error.strerror}; check the address and the routes"
            raise OSError(error.errno, message) from None

        def attempt(local_port: int, peer_port: int) -> None:
            via = self._socket_at(Address(local, local_port))
            path = RocePath(via, packed(local), packed(peer.host), peer_port, scope)
            route = RoceRoute(path, min(mtu, self.options.mtu), self._release)
            attempts.append(
                Attempt(self._manager, route, ours, peer, private_data, changed.unpark_all)
            )

        async def wait_for_outcome() -> None:
            while ours.state is State.CONNECTING and not _is_decided(attempts):
                await changed.park()

        ours.state, ours.on_close = State.CONNECTING, changed.unpark_all
        try:
            busy = await self._try_both_ways(attempt, wait_for_outcome, attempts, local, peer)
        except BaseException:
            ours.close()
            raise
        finally:
            for each in attempts:
                each.withdraw()
        return _outcome(ours, attempts, peer, busy)

    async def _try_both_ways(
        self,
        attempt: Callable[[int, int], None],
        wait_for_outcome: Callable[[], Any],
        attempts: list[Attempt],
        local: str,
        peer: Address,
    ) -> str | None:
        """Return why the standard port could not be tried, if that is so."""
        busy = None
        if self.options.direct:
            attempt(0, peer.port)
            with trio.move_on_after(DIRECT_HEAD_START):
                await wait_for_outcome()
        # On this host the standard port would be our own.
        elsewhere = local != peer.host and not ip_address(peer.host).is_loopback
        answered = any(each.reply or isinstance(each.failure, RdmaError) for each in attempts)
        if elsewhere and not answered:
            try:
                attempt(STANDARD_PORT, STANDARD_PORT)
            except OSError as error:
                busy = _standard_port_problem(local, error)
        await wait_for_outcome()
        return busy


def _is_decided(attempts: list[Attempt]) -> bool:
    """Another process may own the peer's standard port, so "no listener" there is not final."""
    if any(isinstance(attempt.failure, RdmaError) for attempt in attempts):
        return True
    return not any(attempt.is_pending for attempt in attempts)


def _outcome(
    queue_pair: ConnectedQueuePair, attempts: list[Attempt], peer: Address, busy: str | None
) -> bytes:
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    for attempt in attempts:
        if attempt.reply is not None:
            return attempt.reply.private
    if queue_pair.state is State.CLOSED:
        raise closed_meanwhile(peer)
    for failure in failures:
        if isinstance(failure, RdmaError):
            queue_pair.fail(failure)
            raise failure
    queue_pair.state, queue_pair.on_close = State.IDLE, None
    if busy is not None:
        message = f"no ulps server answers at {peer}, and standard RoCE cannot be tried: {busy}"
        raise OSError(errno.EADDRINUSE, message)
    silent = failures and all(failure.errno == errno.ETIMEDOUT for failure in failures)
    raise OSError(
        errno.ETIMEDOUT if silent else errno.ECONNREFUSED,
        f"cannot connect to {peer} over RoCE: {'no answer' if silent else 'connection refused'}; "
        "check that the server is running there, and if it serves iWARP, use device=iwarp",
    )


def _standard_port_problem(host: str, error: OSError) -> str:
    if error.errno != errno.EADDRINUSE:
        return f"UDP {Address(host, STANDARD_PORT)} is not available ({error.strerror})"
    return (
        f"UDP {Address(host, STANDARD_PORT)} is in use, and only one program on an address can "
        "talk to standard RoCE peers; stop the other (or the rxe device), or use another address"
    )

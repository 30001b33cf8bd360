"""The connection manager's entry points: names become addresses, and the device does the rest."""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .errors import RdmaError
from .sockets import resolve
from .verbs import Address, Device, Listener, QueuePair, QueuePairState

Result = TypeVar("Result")


async def connect(
    queue_pair: QueuePair, host: str, port: int, *, private_data: bytes = b""
) -> bytes:
    """Connect an idle queue pair, and return the peer's private data.

    Each address of `host` is tried until one answers. If none does, the queue pair stays idle.
    Any later failure closes it.
    """
    device = queue_pair.protection_domain.device
    return await first_to_answer(
        host,
        port,
        lambda address: device._connect(queue_pair, address, private_data),
        may_go_on=lambda: queue_pair.state is QueuePairState.IDLE,
    )


async def listen(device: Device, host: str, port: int) -> Listener:
    """Listen on the first address of `host` that this machine has. Port 0 picks a free port."""
    return await first_available(host, port, device._listen)


async def first_to_answer(
    host: str,
    port: int,
    ask: Callable[[Address], Awaitable[Result]],
    may_go_on: Callable[[], bool] = lambda: True,
) -> Result:
    failures = []
    for address in await resolve(host, port):
        try:
            return await ask(address)
        except OSError as error:
            if isinstance(error, RdmaError) or not may_go_on():
                raise
            failures.append(error)
    # A refusal says more than the lack of a route for one address family.
    raise min(failures, key=lambda error: error.errno != errno.ECONNREFUSED)


async def first_available(
    host: str, port: int, take: Callable[[Address], Awaitable[Result]]
) -> Result:
    *others, last = await resolve(host, port)
    for address in others:
        try:
            return await take(address)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return await take(last)

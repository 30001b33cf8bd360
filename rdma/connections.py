"""The connection manager's entry points: names become addresses, and the device does the rest."""

import errno

from .errors import RdmaError
from .sockets import resolve
from .verbs import Device, Listener, QueuePair, QueuePairState


async def connect(
    queue_pair: QueuePair, host: str, port: int, *, private_data: bytes = b""
) -> bytes:
    """Connect an idle queue pair, and return the peer's private data.

    Each address of `host` is tried until one answers. If none does, the queue pair stays idle.
    Any later failure closes it.
    """
    device = queue_pair.protection_domain.device
    failures = []
    for address in await resolve(host, port):
        try:
            return await device._connect(queue_pair, address, private_data)
        except OSError as error:
            if isinstance(error, RdmaError) or queue_pair.state is not QueuePairState.IDLE:
                raise
            failures.append(error)
    # A refusal says more than the lack of a route for one address family.
    raise min(failures, key=lambda error: error.errno != errno.ECONNREFUSED)


async def listen(device: Device, host: str, port: int) -> Listener:
    """Listen on the first address of `host` that this machine has. Port 0 picks a free port."""
    *others, last = await resolve(host, port)
    for address in others:
        try:
            return await device._listen(address)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return await device._listen(last)

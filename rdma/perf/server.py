"""The listening end of `ulps perf`."""

import logging
from contextlib import closing

import trio

from ..nurseries import open_background_nursery
from ..verbs import (
    Access,
    ConnectionRequest,
    Listener,
    QueuePair,
    QueuePairState,
    Status,
    WorkCompletion,
)
from . import protocol
from .protocol import GRANT, MAGIC, READ, SEND, TRIAL, VERSION, WRITE, Grant, Trial

logger = logging.getLogger(__name__)

MAX_CLIENTS = 4


async def serve_trials(listener: Listener) -> None:
    """Serve until cancelled."""
    places = trio.Semaphore(MAX_CLIENTS)

    async def serve(request: ConnectionRequest) -> None:
        try:
            await _answer(request, places)
        except OSError as error:
            logger.info("%s: %s", request.peer_address, error.strerror)

    async with open_background_nursery() as nursery:
        while True:
            nursery.start_soon(serve, await listener.next_request())


async def _answer(request: ConnectionRequest, places: trio.Semaphore) -> None:
    try:
        trial = _parse_trial(request.private_data)
        places.acquire_nowait()
    except ValueError as error:
        await request.reject(str(error).encode()[: request.device.capabilities.max_private_data])
    except trio.WouldBlock:
        await request.reject(b"busy with other clients; try again later")
    else:
        try:
            await _Responder(request, trial).run()
        finally:
            places.release()


def _parse_trial(private_data: bytes) -> Trial:
    if not private_data.startswith(MAGIC):
        raise ValueError("this port serves only `ulps perf`")
    trial = TRIAL.parse(private_data)
    if trial.version != VERSION or trial.operation not in (SEND, WRITE, READ):
        raise ValueError("run the same version of ulps at both ends")
    protocol.check_limits(trial.size, trial.depth)
    return trial


class _Responder:
    _queue_pair: QueuePair

    def __init__(self, request: ConnectionRequest, trial: Trial) -> None:
        self._request, self._trial = request, trial
        self._pattern = protocol.Pattern(trial.size)
        self._memory = bytearray(0 if trial.operation == READ else trial.size * trial.depth)
        self._slots = protocol.cut_into_slots(self._memory, trial.size)
        self._received = 0

    async def run(self) -> None:
        device = self._request.device
        try:
            with closing(device.create_protection_domain()) as domain:
                queue = device.create_completion_queue(self._judge)
                queue_pair = protocol.create_queue_pair(domain, queue, self._trial.depth)
                self._queue_pair = queue_pair
                grant = Grant(MAGIC, 0, 0)
                if self._trial.operation != SEND:
                    region = (
                        domain.register(self._pattern.data, Access.REMOTE_READ)
                        if self._trial.operation == READ
                        else domain.register(self._memory, Access.REMOTE_WRITE)
                    )
                    grant = Grant(MAGIC, region.address, region.key)
                for slot in self._slots:
                    queue_pair.post_receive(self._inbox(slot))
                await self._request.accept(queue_pair, GRANT.build(grant))
                await queue_pair.wait_closed()
                if queue_pair.error:
                    raise queue_pair.error
        finally:
            # The queue pair's reference cycles would keep these until the collector next runs.
            del self._slots, self._memory, self._pattern

    def _inbox(self, slot: memoryview) -> memoryview:
        return slot if self._trial.operation == SEND else slot[:0]

    def _judge(self, arrival: WorkCompletion) -> None:
        queue_pair = self._queue_pair
        if arrival.status is not Status.SUCCESS or queue_pair.state is QueuePairState.CLOSED:
            return
        slot = self._slots[self._received % self._trial.depth]
        message = slot[: arrival.length] if self._trial.operation == SEND else slot
        intact = self._pattern.matches(self._received, message)
        self._received += 1
        queue_pair.post_receive(self._inbox(slot))
        queue_pair.post_send(protocol.INTACT if intact else protocol.DAMAGED, signaled=False)

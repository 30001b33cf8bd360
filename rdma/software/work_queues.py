"""What every kind of queue pair has: two queues, which are flushed when it closes."""

from collections import deque
from typing import TypeAlias

import trio

from ..datagrams import DatagramQueuePair
from ..verbs import (
    Buffers,
    CompletionQueue,
    Opcode,
    QueuePair,
    QueuePairState,
    Status,
    WorkCompletion,
)
from .buffers import Pinned, pin
from .device import SoftwareDomain

MAX_SEND_QUEUE = 32768
CLOSED = QueuePairState.CLOSED

SendRequest: TypeAlias = tuple[Opcode, object, bool, int]
"""The opcode, the context, whether it is signaled, and the length."""
ReceiveRequest: TypeAlias = tuple[Pinned, int, object]
"""The buffers, their length, and the context."""


class WorkQueues:
    def __init__(
        self,
        domain: SoftwareDomain,
        send_queue: CompletionQueue,
        receive_queue: CompletionQueue,
        receive_depth: int,
    ) -> None:
        self.state = QueuePairState.IDLE
        self._device = domain.device
        self._deliver_send = send_queue._deliver
        self._deliver_receive = receive_queue._deliver
        self._receive_depth = receive_depth
        self._sends: deque[SendRequest] = deque()
        self._receives: deque[ReceiveRequest] = deque()
        self._culprit: tuple[object, Status] = (None, Status.FLUSHED)
        self._flushed = trio.Event()

    def post_receive(self, buffers: Buffers, *, context: object = None) -> None:
        sink, length = pin(buffers, True)
        if self.state is CLOSED:
            self._device.defer(self._flush)
        elif len(self._receives) >= self._receive_depth:
            raise ValueError(f"{self._receive_depth} receives are posted; raise receive_depth")
        self._receives.append((sink, length, context))

    async def wait_closed(self) -> None:
        await self._flushed.wait()

    def _check_immediate(self, immediate: int) -> None:
        if not self._device.capabilities.immediate_data:
            raise self._device.lacks("immediate data")
        if immediate >> 32:
            raise ValueError("immediate data has 32 unsigned bits")

    def _blame(self, request: SendRequest | ReceiveRequest, status: Status) -> None:
        """Have the coming flush give `request` a status of its own."""
        self._culprit = (request, status)

    def _flush(self) -> None:
        assert isinstance(self, QueuePair | DatagramQueuePair)
        # What handlers post meanwhile waits for the next flush, so that this one ends.
        sends = [(self._status_of(request), *request[:2]) for request in self._sends]
        receives = [(self._status_of(request), request[2]) for request in self._receives]
        self._sends.clear()
        self._receives.clear()
        self._culprit = (None, Status.FLUSHED)
        for status, opcode, context in sends:
            self._deliver_send(WorkCompletion(self, context, opcode, status))
        for status, context in receives:
            self._deliver_receive(WorkCompletion(self, context, Opcode.RECEIVE, status))
        self._flushed.set()

    def _status_of(self, request: object) -> Status:
        culprit, status = self._culprit
        return status if request is culprit else Status.FLUSHED

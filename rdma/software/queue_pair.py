"""A connection's work queues: posting, and completion in order."""

import errno
from abc import abstractmethod

from ..errors import RdmaError
from ..verbs import (
    Buffer,
    Buffers,
    CompletionQueue,
    Event,
    EventType,
    Opcode,
    QueuePair,
    QueuePairState,
    Status,
    WorkCompletion,
)
from .buffers import Pinned, pin
from .device import SoftwareDomain
from .work_queues import MAX_SEND_QUEUE, SendRequest, WorkQueues

ATOMIC_SIZE = 8

# Looking up an enum's member is slow enough to show on the per-request path.
SEND, WRITE, READ, RECEIVE = Opcode.SEND, Opcode.WRITE, Opcode.READ, Opcode.RECEIVE
CONNECTED, CLOSED = QueuePairState.CONNECTED, QueuePairState.CLOSED
SUCCESS = Status.SUCCESS


class SoftwareQueuePair(WorkQueues, QueuePair):
    """A transport fills in the `_start_*` methods, and reports progress to the `_complete_*`."""

    protection_domain: SoftwareDomain

    def __init__(
        self,
        domain: SoftwareDomain,
        send_queue: CompletionQueue,
        receive_queue: CompletionQueue,
        receive_depth: int,
        read_depth: int,
    ) -> None:
        super().__init__(domain, send_queue, receive_queue, receive_depth)
        self.protection_domain = domain
        self.error = None
        self.local_address = self.peer_address = None
        self.read_depth = read_depth
        self._regions = domain.regions
        self._sent = 0  # how many of the oldest `_sends` the transport has sent

    @abstractmethod
    def _start_send(
        self, source: Pinned, length: int, solicited: bool, invalidate: int | None
    ) -> None: ...

    @abstractmethod
    def _start_write(self, source: Pinned, length: int, key: int, address: int) -> None: ...

    @abstractmethod
    def _start_read(self, sink: Pinned, length: int, key: int, address: int) -> None: ...

    # Only a device that has the capability is asked for these.

    def _start_send_immediate(
        self, source: Pinned, length: int, solicited: bool, immediate: int
    ) -> None:
        raise NotImplementedError

    def _start_write_immediate(
        self, source: Pinned, length: int, key: int, address: int, immediate: int
    ) -> None:
        raise NotImplementedError

    def _start_atomic(
        self, opcode: Opcode, result: Pinned, key: int, address: int, operand: int, expected: int
    ) -> None:
        raise NotImplementedError

    @abstractmethod
    def _stop(self) -> None:
        """Let go of every buffer, and begin to take the connection down."""

    def post_send(
        self,
        buffers: Buffers,
        *,
        context: object = None,
        signaled: bool = True,
        solicited: bool = False,
        invalidate: int | None = None,
        immediate: int | None = None,
    ) -> None:
        source, length = pin(buffers, False)
        if invalidate is not None and invalidate >> 32:
            raise ValueError("a key has 32 bits")
        if immediate is None:
            if self._enqueue((SEND, context, signaled, length)):
                self._start_send(source, length, solicited, invalidate)
            return
        if invalidate is not None:
            raise ValueError("a Send carries immediate data or a key to invalidate, not both")
        self._check_immediate(immediate)
        if self._enqueue((SEND, context, signaled, length)):
            self._start_send_immediate(source, length, solicited, immediate)

    def post_write(
        self,
        buffers: Buffers,
        key: int,
        address: int,
        *,
        context: object = None,
        signaled: bool = True,
        immediate: int | None = None,
    ) -> None:
        source, length = pin(buffers, False)
        _check_target(key, address)
        if immediate is None:
            if self._enqueue((WRITE, context, signaled, length)):
                self._start_write(source, length, key, address)
            return
        self._check_immediate(immediate)
        if self._enqueue((WRITE, context, signaled, length)):
            self._start_write_immediate(source, length, key, address, immediate)

    def post_read(
        self,
        buffers: Buffers,
        key: int,
        address: int,
        *,
        context: object = None,
        signaled: bool = True,
    ) -> None:
        sink, length = pin(buffers, True)
        _check_target(key, address)
        if self._enqueue((READ, context, signaled, length)):
            self._start_read(sink, length, key, address)

    def post_fetch_add(
        self,
        result: Buffer,
        key: int,
        address: int,
        addend: int,
        *,
        context: object = None,
        signaled: bool = True,
    ) -> None:
        request = (Opcode.FETCH_ADD, context, signaled, ATOMIC_SIZE)
        self._post_atomic(request, result, key, address, addend, 0)

    def post_compare_swap(
        self,
        result: Buffer,
        key: int,
        address: int,
        expected: int,
        new: int,
        *,
        context: object = None,
        signaled: bool = True,
    ) -> None:
        request = (Opcode.COMPARE_SWAP, context, signaled, ATOMIC_SIZE)
        self._post_atomic(request, result, key, address, new, expected)

    def _post_atomic(
        self,
        request: SendRequest,
        result: Buffer,
        key: int,
        address: int,
        operand: int,
        expected: int,
    ) -> None:
        if not self._device.capabilities.atomics:
            raise self._device.lacks("atomics")
        sink, length = pin(result, True)
        _check_target(key, address)
        if length != ATOMIC_SIZE or operand >> 64 or expected >> 64:
            raise ValueError("an atomic's result has 8 bytes, and its operands 64 unsigned bits")
        if self._enqueue(request):
            self._start_atomic(request[0], sink, key, address, operand, expected)

    def _enqueue(self, request: SendRequest) -> bool:
        """Add to the send queue, and return whether the transport is to carry the request out."""
        if self.state is CONNECTED:
            self._sends.append(request)
            if len(self._sends) <= MAX_SEND_QUEUE:
                return True
            backlog = f"more than {MAX_SEND_QUEUE:,} requests wait for {self.peer_address}"
            self.fail(RdmaError(errno.ENOBUFS, f"{backlog}; await completions before posting more"))
        elif self.state is CLOSED:
            self._device.defer(self._flush)
            self._sends.append(request)
        else:
            raise ValueError("only receives can be posted before the queue pair is connected")
        return False

    def _complete_sent(self, count: int) -> None:
        """Note that `count` more requests have left, and complete all that no Read holds up."""
        self._sent += count
        sends = self._sends
        while self._sent and sends[0][0] is not READ and self.state is CONNECTED:
            self._sent -= 1
            self._complete_oldest()

    def _complete_read(self) -> None:
        """Complete the Read at the head of the send queue."""
        self._sent -= 1
        self._complete_oldest()
        self._complete_sent(0)

    def _complete_oldest(self) -> None:
        opcode, context, signaled, length = self._sends.popleft()
        if signaled:
            self._deliver_send(WorkCompletion(self, context, opcode, SUCCESS, length))

    def _complete_receive(
        self,
        length: int,
        key: int | None,
        solicited: bool,
        immediate: int | None = None,
        opcode: Opcode = RECEIVE,
    ) -> None:
        context = self._receives.popleft()[2]
        self._deliver_receive(
            WorkCompletion(self, context, opcode, SUCCESS, length, key, solicited, immediate)
        )

    def fail(self, error: OSError, event: EventType = EventType.QUEUE_PAIR_FAILED) -> None:
        self._close(error, event)

    def close(self) -> None:
        self._close(None, EventType.DISCONNECTED)

    def _close(self, error: OSError | None, event: EventType) -> None:
        if self.state is CLOSED:
            return
        if self.state is CONNECTED:
            self._device.report(Event(event, self, error))
        self.state, self.error = CLOSED, error
        self.protection_domain.queue_pairs.discard(self)
        self._stop()
        self._device.defer(self._flush)


def _check_target(key: int, address: int) -> None:
    if key >> 32 or address >> 64:
        raise ValueError("a key has 32 bits and an address 64, and neither is negative")

"""A software device's protection domains, tasks and events."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol, Self

import trio

from ..nurseries import open_background_nursery
from ..verbs import (
    Access,
    Buffer,
    CompletionQueue,
    Device,
    Event,
    ProtectionDomain,
    QueuePair,
    QueuePairState,
)
from .memory import Region, RegionTable

if TYPE_CHECKING:
    from .queue_pair import SoftwareQueuePair


class Closable(Protocol):
    def close(self) -> None: ...


class SoftwareDevice(Device):
    def __init__(self) -> None:
        super().__init__()
        self.children: set[Closable] = set()
        """What closes with the device. Each child adds and removes itself."""
        self._nursery: trio.Nursery | None = None
        self._deferred: deque[Callable[[], None]] = deque()
        self._idle = trio.lowlevel.ParkingLot()

    @abstractmethod
    def new_queue_pair(
        self,
        domain: SoftwareDomain,
        send_queue: CompletionQueue,
        receive_queue: CompletionQueue,
        receive_depth: int,
        read_depth: int,
    ) -> SoftwareQueuePair: ...

    def create_protection_domain(self) -> ProtectionDomain:
        self.check_open()
        return SoftwareDomain(self)

    def check_open(self) -> trio.Nursery:
        if self._nursery is None:
            raise ValueError("the device is closed; use it inside its `async with` block")
        return self._nursery

    def check_idle(self, queue_pair: QueuePair) -> QueuePair:
        self.check_open()
        if queue_pair.protection_domain.device is not self:
            raise ValueError("the queue pair belongs to another device")
        if queue_pair.state is not QueuePairState.IDLE:
            raise ValueError(f"the queue pair is {queue_pair.state.name.lower()}; make a new one")
        return queue_pair

    def start_task(self, task: Callable[[], Awaitable[None]]) -> None:
        self.check_open().start_soon(task)

    def defer(self, callback: Callable[[], None]) -> None:
        """Call back soon and in order, on the device's task."""
        self._deferred.append(callback)
        self._idle.unpark()

    def report(self, event: Event) -> None:
        def tell_handlers() -> None:
            for handler in self._event_handlers:
                handler(event)

        self.defer(tell_handlers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        # The shield keeps connections alive for clean-up that a cancelled block does on its way
        # out. The device stops when the block has ended, not before.
        lifetime = trio.CancelScope(shield=True)
        async with open_background_nursery() as nursery:
            try:
                # A cancelled `start` would wait for the shielded task to end, which it never does.
                with trio.CancelScope(shield=True):
                    await nursery.start(self._run, lifetime)
                yield self
            finally:
                lifetime.cancel()
                while self.children:
                    self.children.pop().close()
                self._nursery = None
                self._call_deferred()

    async def _run(self, lifetime: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with lifetime:
            async with open_background_nursery() as self._nursery:
                task_status.started()
                while True:
                    self._call_deferred()
                    await trio.lowlevel.checkpoint()
                    if not self._deferred:
                        await self._idle.park()

    def _call_deferred(self) -> None:
        for _ in range(len(self._deferred)):
            self._deferred.popleft()()


class SoftwareDomain(ProtectionDomain):
    device: SoftwareDevice

    def __init__(self, device: SoftwareDevice) -> None:
        self.device = device
        self.regions = RegionTable()
        self.queue_pairs: set[QueuePair] = set()
        self._closed = False
        device.children.add(self)

    def register(self, buffer: Buffer, access: Access) -> Region:
        region = self.regions.register(buffer, access)
        if self._closed:  # like a request posted too late, it is void rather than an error
            region.invalidate()
        return region

    def create_queue_pair(
        self,
        send_queue: CompletionQueue,
        receive_queue: CompletionQueue | None = None,
        *,
        receive_depth: int = 256,
        read_depth: int = 16,
    ) -> QueuePair:
        if self._closed:
            raise ValueError("the protection domain is closed")
        if receive_depth < 0 or read_depth < 0:
            raise ValueError("receive_depth and read_depth cannot be negative")
        read_depth = min(read_depth, self.device.capabilities.max_read_depth)
        queue_pair = self.device.new_queue_pair(
            self, send_queue, receive_queue or send_queue, receive_depth, read_depth
        )
        self.queue_pairs.add(queue_pair)
        return queue_pair

    def close(self) -> None:
        self._closed = True
        self.device.children.discard(self)
        for queue_pair in list(self.queue_pairs):
            queue_pair.close()
        self.regions.invalidate_all()

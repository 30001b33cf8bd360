"""The measuring end of `ulps perf`.

A completed Send or Write says only that its buffer is free, so each is timed to its verdict.
"""

import errno
import math
import time
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass

import trio

from ..connections import connect
from ..errors import PeerViolationError, RdmaError
from ..verbs import Device, ProtectionDomain, Status, WorkCompletion
from . import protocol
from .protocol import GRANT, MAGIC, READ, SEND, TRIAL, VERSION, WRITE, Grant, Trial

OPERATIONS = {"send": SEND, "write": WRITE, "read": READ}
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
STALL_TIMEOUT = 30.0

_SIGNIFICANT_BITS = 10


@dataclass(frozen=True)
class Result:
    """The fields are the keys of `--json`."""

    device: str
    operation: str
    size: int
    depth: int
    count: int
    seconds: float
    operations_per_second: float
    bytes_per_second: float
    latency_microseconds: dict[str, float]


class Latencies:
    """A histogram, exact to 0.2%, that stays small however long the run."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, nanoseconds: int) -> None:
        dropped = max(0, nanoseconds.bit_length() - _SIGNIFICANT_BITS)
        self._counts[nanoseconds >> dropped << dropped] += 1

    def percentile(self, percent: int) -> int:
        rank = math.ceil(self._counts.total() * percent / 100)
        for nanoseconds, count in sorted(self._counts.items()):
            rank -= count
            if rank <= 0:
                return nanoseconds
        raise ValueError("nothing was measured")


async def measure(
    device: Device,
    host: str,
    port: int,
    operation: str,
    *,
    size: int,
    depth: int,
    seconds: float = math.inf,
    count: float = math.inf,
) -> Result:
    """Keep `depth` operations under way until `seconds` have passed or `count` have begun."""
    with closing(device.create_protection_domain()) as domain:
        run = _Run(domain, Trial(MAGIC, VERSION, OPERATIONS[operation], depth, size), count)
        await run.connect(host, port)
        elapsed = await run.finish(seconds)
    rate = run.completed / elapsed
    latency = {name: run.latencies.percentile(rank) / 1000 for name, rank in PERCENTILES.items()}
    return Result(
        device.name, operation, size, depth, run.completed, elapsed, rate, rate * size, latency
    )


class _Run:
    _grant: Grant

    def __init__(self, domain: ProtectionDomain, trial: Trial, count: float) -> None:
        self._trial, self._count = trial, count
        queue = domain.device.create_completion_queue(self._complete)
        self._queue_pair = protocol.create_queue_pair(domain, queue, trial.depth)
        self._pattern = protocol.Pattern(trial.size)
        answer_size = trial.size if trial.operation == READ else len(protocol.INTACT)
        self._slots = protocol.cut_into_slots(bytearray(answer_size * trial.depth), answer_size)
        self._starts: deque[int] = deque()
        self._deadline = math.inf
        self._ended = trio.Event()
        self._failure: OSError | None = None
        self.latencies = Latencies()
        self.completed = 0

    async def connect(self, host: str, port: int) -> None:
        reply = await connect(self._queue_pair, host, port, private_data=TRIAL.build(self._trial))
        if len(reply) < GRANT.size or not reply.startswith(MAGIC):
            raise PeerViolationError(
                f"{self._queue_pair.peer_address} serves something else; "
                "run `ulps perf --listen` there"
            )
        self._grant = GRANT.parse(reply)
        if self._grant.address + protocol.MAX_IN_FLIGHT >> 64:
            peer = self._queue_pair.peer_address
            raise PeerViolationError(
                f"{peer} offers memory past the last address; check the server"
            )

    async def finish(self, seconds: float) -> float:
        """Return the seconds that it took."""
        start = time.perf_counter_ns()
        self._deadline = start + seconds * 1e9
        for _ in range(int(min(self._trial.depth, self._count))):
            self._post()
        while not self._ended.is_set():
            before = self.completed
            with trio.move_on_after(STALL_TIMEOUT) as patience:
                await self._ended.wait()
            if patience.cancelled_caught and self.completed == before:
                self._fail(errno.ETIMEDOUT, f"gave no answer in {STALL_TIMEOUT:g} s")
        elapsed = (time.perf_counter_ns() - start) / 1e9
        if self._failure:
            raise self._failure
        await self._queue_pair.disconnect()
        self._slots.clear()  # the next run should not wait for the collector to free them
        return elapsed

    def _post(self) -> None:
        queue_pair, (_, address, key) = self._queue_pair, self._grant
        number = self.completed + len(self._starts)
        index = number % self._trial.depth
        self._starts.append(time.perf_counter_ns())
        if self._trial.operation == READ:
            queue_pair.post_read(self._slots[index], key, address + self._pattern.offset(number))
            return
        queue_pair.post_receive(self._slots[index])
        message = self._pattern.message(number)
        if self._trial.operation == WRITE:
            queue_pair.post_write(message, key, address + index * len(message), signaled=False)
            message = message[:0]
        queue_pair.post_send(message, signaled=False)

    def _complete(self, completion: WorkCompletion) -> None:
        now = time.perf_counter_ns()
        if self._ended.is_set():
            return
        if completion.status is not Status.SUCCESS:
            self._failure = self._queue_pair.error
            self._fail(errno.ECONNRESET, "disconnected during the measurement")
        elif not self._is_intact(completion.length):
            self._fail(errno.EIO, f"and this end disagree on the data of message {self.completed}")
        else:
            self.latencies.add(now - self._starts.popleft())
            self.completed += 1
            if now < self._deadline and self.completed + len(self._starts) < self._count:
                self._post()
            elif not self._starts:
                self._ended.set()

    def _is_intact(self, length: int) -> bool:
        slot = self._slots[self.completed % self._trial.depth]
        if self._trial.operation == READ:
            return self._pattern.matches(self.completed, slot)
        return slot[:length] == protocol.INTACT

    def _fail(self, code: int, behaviour: str) -> None:
        message = f"{self._queue_pair.peer_address} {behaviour}; check the server and the link"
        self._failure = self._failure or RdmaError(code, message)
        self._ended.set()

"""What the two ends of `ulps perf` agree on. Each measurement is a connection of its own.

The client's private data is a `Trial`, and the server's a `Grant`. The server answers each Send
with a verdict on its data. An empty Send follows each Write, and gets the verdict on that.
"""

import hashlib
from typing import Annotated, NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub

from ..layout import Layout
from ..verbs import Buffer, CompletionQueue, ProtectionDomain, QueuePair

MAGIC = b"ulpsperf"
VERSION = 1
SEND, WRITE, READ = range(3)
INTACT, DAMAGED = b"\0", b"\1"

MAX_SIZE = 16 << 20
MAX_DEPTH = 256
MAX_IN_FLIGHT = 128 << 20
_SHIFTS = MAX_DEPTH + 1  # so a buffer never gets the same bytes twice in a row


class Trial(NamedTuple):
    magic: Annotated[bytes, Bytes(8)]
    version: Annotated[int, Int8ub]
    operation: Annotated[int, Int8ub]
    depth: Annotated[int, Int16ub]
    size: Annotated[int, Int32ub]


class Grant(NamedTuple):
    """The pattern, for Reads; `depth` slots of `size` bytes, for Writes."""

    magic: Annotated[bytes, Bytes(8)]
    address: Annotated[int, Int64ub]
    key: Annotated[int, Int32ub]


TRIAL, GRANT = Layout(Trial), Layout(Grant)


def check_limits(size: int, depth: int) -> None:
    if not (0 < size <= MAX_SIZE and 0 < depth <= MAX_DEPTH and size * depth <= MAX_IN_FLIGHT):
        raise ValueError(
            f"size {size} at depth {depth} is out of range; the limits are {MAX_SIZE >> 20} MiB, "
            f"{MAX_DEPTH} deep and {MAX_IN_FLIGHT >> 20} MiB in flight"
        )


def create_queue_pair(domain: ProtectionDomain, queue: CompletionQueue, depth: int) -> QueuePair:
    read_depth = min(depth, domain.device.capabilities.max_read_depth)
    return domain.create_queue_pair(queue, receive_depth=depth, read_depth=read_depth)


def cut_into_slots(memory: bytearray, size: int) -> list[memoryview]:
    return [memoryview(memory)[start : start + size] for start in range(0, len(memory), size)]


class Pattern:
    """Bytes that both ends know. Each message is a window on them, one byte on from the last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.data = hashlib.shake_128(MAGIC).digest(size + _SHIFTS)

    def offset(self, number: int) -> int:
        return number % _SHIFTS

    def message(self, number: int) -> memoryview:
        return memoryview(self.data)[self.offset(number) :][: self._size]

    def matches(self, number: int, message: Buffer) -> bool:
        # Comparing memoryviews goes byte by byte; this is memcmp.
        return len(message) == self._size and self.data.startswith(message, self.offset(number))

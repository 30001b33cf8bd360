"""An access pattern that both our client and `qemu-img bench` can follow."""

import math
from dataclasses import dataclass

BLOCK = 4096
MIB = 1 << 20


@dataclass(frozen=True)
class Pattern:
    size: int
    depth: int
    per_mib: float  # requests for each MiB of the file
    write: bool = False
    synced: bool = False  # each write is stable before the next takes its place
    clients: int = 1  # connections, each with `depth` requests under way

    @property
    def is_bulk(self):
        return self.size >= MIB

    @property
    def stride(self):
        """qemu-img has no random offsets, so small requests take steps that defeat read-ahead."""
        return self.size if self.is_bulk else MIB + BLOCK

    def count(self, file_size):
        return math.ceil(self.per_mib * file_size / MIB)

    def offsets(self, file_size):
        return (number * self.stride % file_size for number in range(self.count(file_size)))


def stamp(offset):
    """Each block of the source file begins with its own offset."""
    return offset.to_bytes(8)


def check(condition, complaint):
    """Unlike `assert`, `python -O` keeps it."""
    if not condition:
        raise AssertionError(complaint)

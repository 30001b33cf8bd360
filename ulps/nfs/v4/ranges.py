"""One owner's byte-range locks, which merge and split as POSIX locks do."""

from typing import NamedTuple

from .wire.basics import TO_THE_END

END = 1 << 64


class Range(NamedTuple):
    start: int
    end: int
    """Just past the last byte."""
    exclusive: bool

    @property
    def length(self) -> int:
        """As on the wire."""
        return TO_THE_END if self.end == END else self.end - self.start

    def excludes(self, other: "Range") -> bool:
        overlaps = self.start < other.end and other.start < self.end
        return overlaps and (self.exclusive or other.exclusive)


def unlocked(held: list[Range], start: int, end: int) -> list[Range]:
    left = []
    for lock in held:
        if lock.start < start:
            left.append(lock if lock.end <= start else lock._replace(end=start))
        if lock.end > end:
            left.append(lock if lock.start >= end else lock._replace(start=end))
    return left


def locked(held: list[Range], new: Range) -> list[Range]:
    merged: list[Range] = []
    for lock in sorted([*unlocked(held, new.start, new.end), new]):
        if merged and merged[-1].end == lock.start and merged[-1].exclusive == lock.exclusive:
            merged[-1] = merged[-1]._replace(end=lock.end)
        else:
            merged.append(lock)
    return merged

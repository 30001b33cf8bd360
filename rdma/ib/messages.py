"""A message, and the trains of packets that carry it."""

from dataclasses import dataclass

from ..software.buffers import Pinned
from .link import Train
from .wire import PSN_MASK, Shape


@dataclass(slots=True, eq=False)
class Message:
    """It takes the PSNs from `first` up to `end`. They count on past the wrap."""

    first: int
    end: int
    shape: Shape
    buffers: Pinned
    start: int
    length: int
    head: bytes = b""
    """Headers for the first packet."""
    tail: bytes = b""
    """Headers for the last."""
    flags: int = 0

    def add_trains(
        self, trains: list[Train], service: int, peer: int, mtu: int, psn: int, stop: int
    ) -> None:
        """Add the packets from `psn` up to `stop`."""
        first, last, shape, source = self.first, self.end - 1, self.shape, self.buffers
        if first == last:
            opcode, headers = service | shape.only, self.head + self.tail
            trains.append(
                (opcode, self.flags, peer, psn & PSN_MASK, headers, source, self.start, self.length)
            )
            return
        if psn == first:
            opcode = service | shape.first
            trains.append((opcode, 0, peer, psn & PSN_MASK, self.head, source, self.start, mtu))
            psn += 1
        if (count := min(stop, last) - psn) > 0:
            opcode, at = service | shape.middle, self.start + (psn - first) * mtu
            trains.append((opcode, 0, peer, psn & PSN_MASK, b"", source, at, count * mtu))
        if stop > last:
            opcode, done = service | shape.last, (last - first) * mtu
            at, rest = self.start + done, self.length - done
            trains.append((opcode, self.flags, peer, last & PSN_MASK, self.tail, source, at, rest))

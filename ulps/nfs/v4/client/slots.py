"""A session's slots, and the shapes of the requests that go in them (RFC 8881, section 2.10.6)."""

import functools
from typing import Any

from ..wire import operations as ops
from ..wire.compound import Operation, compound_of
from ..wire.sessions import Channel, SequenceResults

MAX_SLOTS = 64
SEQUENCE_MASK = 0xFFFFFFFF


class Shape:
    """The operations of a request, less its SEQUENCE.

    A failure in `afterwards` only cuts the results short: the work is done, and must not be
    repeated or denied. `once` has the server keep its reply, in case the request is sent again.
    """

    def __init__(
        self,
        *needed: Operation[Any, Any],
        afterwards: tuple[Operation[Any, Any], ...] = (),
        once: bool = False,
    ) -> None:
        self._operations = (ops.SEQUENCE, *needed, *afterwards)
        self.numbers = [operation.number for operation in self._operations]
        self.needed = 1 + len(needed)
        self.once = once

    @functools.cached_property
    def procedure(self) -> Any:
        return compound_of(*self._operations)


class SlotTable:
    def __init__(self, session: bytes, terms: Channel) -> None:
        self.session = session
        self.max_operations = terms.max_operations
        self.limit = min(terms.slots, MAX_SLOTS)
        """How many slots the server wants us to use."""
        self.sequences = [0] * MAX_SLOTS
        """The last request that the server took in each slot."""
        self.busy = 0
        """A bit for each slot."""
        self.retired = False
        self.exists = True
        """False once the server is known to have forgotten the session."""
        self._highest = self.limit - 1

    def take(self) -> int | None:
        """The lowest free slot."""
        bit = ~self.busy & (self.busy + 1)
        slot = bit.bit_length() - 1
        if slot >= self.limit:
            return None
        self.busy |= bit
        return slot

    def give_back(self, slot: int) -> None:
        self.busy &= ~(1 << slot)

    def advance(self, answer: SequenceResults) -> None:
        """The server took a request, and may have resized the table (section 2.10.6.1)."""
        _, self.sequences[answer.slot], _, highest, target, _ = answer
        if highest != self._highest or target != self.limit - 1:
            highest = min(highest, MAX_SLOTS - 1)
            for dropped in range(highest + 1, self._highest + 1):
                if not self.busy >> dropped & 1:
                    self.sequences[dropped] = 0
            self._highest, self.limit = highest, min(highest, target) + 1

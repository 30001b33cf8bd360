"""A session's slots (RFC 8881, section 2.10.6)."""

from ..wire.sessions import Channel, SequenceResults

MAX_SLOTS = 64
SEQUENCE_MASK = 0xFFFFFFFF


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

    def advance(self, answer: SequenceResults, slot: int, sequence: int) -> bool:
        """Tell whether the server took this request. It may resize the table (section 2.10.6.1)."""
        session, taken, where, highest, target, _ = answer
        if taken != sequence or where != slot or session != self.session:
            return False
        self.sequences[slot] = sequence
        if highest != self._highest or target != self.limit - 1:
            highest = min(highest, MAX_SLOTS - 1)
            for dropped in range(highest + 1, self._highest + 1):
                if not self.busy >> dropped & 1:
                    self.sequences[dropped] = 0
            self._highest, self.limit = highest, min(highest, target) + 1
        return True

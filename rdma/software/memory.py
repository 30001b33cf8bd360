"""Memory regions, and the checks that stand between a peer and them."""

import enum
import os
from collections.abc import Iterator

from ..verbs import Access, Buffer, MemoryRegion
from .buffers import pin_one

# Plain integers, as arithmetic on an IntFlag costs a microsecond.
READ = int(Access.REMOTE_READ)
WRITE = int(Access.REMOTE_WRITE)
INVALIDATE = int(Access.REMOTE_INVALIDATE)
ATOMIC = int(Access.REMOTE_ATOMIC)


class Denial(enum.Enum):
    KEY = enum.auto()
    RIGHTS = enum.auto()
    BOUNDS = enum.auto()


class AccessDeniedError(Exception):
    def __init__(self, denial: Denial) -> None:
        self.denial = denial


class Region(MemoryRegion):
    __slots__ = ("_table", "address", "key", "length", "rights", "view")

    def __init__(
        self, table: dict[int, "Region"], view: memoryview, rights: int, key: int, address: int
    ) -> None:
        self._table: dict[int, Region] | None = table
        self.view = view
        self.rights = rights
        self.key = key
        self.address = address
        self.length = len(view)

    @property
    def valid(self) -> bool:
        return self._table is not None

    def invalidate(self) -> None:
        if self._table is not None:
            del self._table[self.key]
            self._table = None
            # The device only ever holds this very view, so it cannot reach the bytes again.
            self.view.release()


def _random_words() -> Iterator[int]:
    while True:
        yield from memoryview(os.urandom(4096)).cast("Q").tolist()


class RegionTable:
    """The regions of one protection domain. Keys and addresses are random."""

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}
        self._random = _random_words()

    def register(self, buffer: Buffer, access: Access) -> Region:
        rights = int(access)
        view = pin_one(buffer, rights & (WRITE | ATOMIC) != 0)
        regions = self._regions
        while True:
            word = next(self._random)
            key = word & 0xFFFF_FFFF
            if key and key not in regions:  # upper layers take key 0 to mean "none"
                regions[key] = region = Region(regions, view, rights, key, word >> 32 << 12)
                return region

    def find(self, key: int, right: int, address: int, length: int) -> Region:
        """The region that grants this access, or `AccessDeniedError`."""
        region = self._regions.get(key)
        if region is None:
            raise AccessDeniedError(Denial.KEY)
        if not region.rights & right:
            raise AccessDeniedError(Denial.RIGHTS)
        if not 0 <= address - region.address <= region.length - length:
            raise AccessDeniedError(Denial.BOUNDS)
        return region

    def invalidate_for_peer(self, key: int) -> bool:
        """Carry out a Send with Invalidate, or return False if the peer may not."""
        region = self._regions.get(key)
        if region is None or not region.rights & INVALIDATE:
            return False
        region.invalidate()
        return True

    def invalidate_all(self) -> None:
        for region in list(self._regions.values()):
            region.invalidate()

"""Where a disk's bytes live."""

import errno
from abc import ABC, abstractmethod


class BackingStore(ABC):
    """Implement `read`, `write` and `flush`, and set `size`, to serve anything as a disk.

    Ranges always lie within `size`, and calls may overlap in time. A call fails with `OSError`:
    ENOSPC and EDQUOT reach the initiator as a full disk, the rest as a medium error.
    """

    size: int
    """In bytes."""
    read_only: bool = False
    allocation_unit: int | None = None
    """For a thin store, the bytes that `discard` frees at a time."""
    _starts_inline = False
    """True promises that the methods follow the rule of `ulps.inline`."""

    @abstractmethod
    async def read(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, which may hold another initiator's bytes."""

    @abstractmethod
    async def write(self, offset: int, data: memoryview) -> None:
        """`data` is valid only until this returns."""

    @abstractmethod
    async def flush(self) -> None:
        """Make every finished write and discard stable."""

    async def discard(self, offset: int, length: int) -> None:
        """In a thin store, make the range read as zeros, and free what can be freed."""
        raise OSError(errno.EOPNOTSUPP, "this store is not thin")

    async def extent(self, offset: int) -> tuple[bool, int]:
        """Whether the byte at `offset` is allocated, and for how many bytes that holds."""
        return True, self.size - offset

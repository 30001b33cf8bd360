"""A disk in memory."""

from collections.abc import Iterator

from .store import BackingStore

_PAGE = 4096
_ZEROS = memoryview(bytes(_PAGE))
_MAX_PAGES_SCANNED = 4096
"""By one call of `extent`, which may report less than the whole run."""


class MemoryStore(BackingStore):
    """`size` bytes of zeros. It takes memory as it is written, and is lost with the process."""

    allocation_unit = _PAGE
    _starts_inline = True

    def __init__(self, size: int) -> None:
        if size <= 0:
            raise ValueError(f"a store's size must be positive, not {size}")
        self.size = size
        self._pages: dict[int, bytearray] = {}

    async def read(self, offset: int, buffer: memoryview) -> None:
        for number, in_page, in_range in _pieces(offset, len(buffer)):
            buffer[in_range] = memoryview(self._pages.get(number, _ZEROS))[in_page]

    async def write(self, offset: int, data: memoryview) -> None:
        for number, in_page, in_range in _pieces(offset, len(data)):
            if number not in self._pages:
                self._pages[number] = bytearray(_PAGE)
            self._pages[number][in_page] = data[in_range]

    async def flush(self) -> None:
        """Memory gets no more stable than it is."""

    async def discard(self, offset: int, length: int) -> None:
        end = offset + length
        touched = range(offset // _PAGE, -(-end // _PAGE))
        candidates = touched if len(touched) < len(self._pages) else list(self._pages)
        for number in candidates:
            if number in touched and number in self._pages:
                start, stop = max(offset - number * _PAGE, 0), min(end - number * _PAGE, _PAGE)
                if stop - start == _PAGE:
                    del self._pages[number]
                else:
                    self._pages[number][start:stop] = _ZEROS[start:stop]

    async def extent(self, offset: int) -> tuple[bool, int]:
        first = offset // _PAGE
        allocated = first in self._pages
        limit = first + _MAX_PAGES_SCANNED
        end = next((n for n in range(first, limit) if (n in self._pages) != allocated), limit)
        return allocated, min(end * _PAGE, self.size) - offset


def _pieces(offset: int, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Each page that a range touches, and where their overlap lies in the page and in the range."""
    done = 0
    while done < length:
        number, start = divmod(offset + done, _PAGE)
        count = min(_PAGE - start, length - done)
        yield number, slice(start, start + count), slice(done, done + count)
        done += count

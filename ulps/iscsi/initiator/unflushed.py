"""Whether the writes that a target has acknowledged can still be made stable.

SYNCHRONIZE CACHE succeeds on a target that has lost its cache. Sending old writes again could undo
another initiator's, so a loss is only reported.
"""

import errno
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rdma import Buffer

from ...scsi.status import ScsiError, SenseKey

MAX_SAMPLES = 32
SAMPLE_SIZE = 4096

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sample:
    """A command that changes blocks."""

    start: int
    end: int
    number: int = 0
    head: bytes = b""
    """What its first blocks hold, if it is a write and was acknowledged."""


class Unflushed:
    """A cache epoch shows every loss. Without one, the latest writes are read back."""

    def __init__(self, block_size: int, epoch: bytes) -> None:
        self.changes = 0
        """Those that the target has acknowledged."""
        self._flushed = 0
        self._epoch = epoch
        self._sample_size = max(SAMPLE_SIZE // block_size, 1) * block_size
        self._samples: deque[_Sample] = deque(maxlen=MAX_SAMPLES)
        self._loss: Callable[[], OSError] | None = None

    def __bool__(self) -> bool:
        return self.changes != self._flushed

    async def change(
        self, command: Awaitable[bytes], start: int, length: int, data: Buffer = b""
    ) -> bytes:
        """Run a command that leaves `data` in the range, or anything if there is none."""
        sample = None
        if not self._epoch:
            sample = _Sample(start, start + length)
            self._samples.append(sample)
        answer = await command
        self.changes += 1
        if sample is not None:
            sample.number, sample.head = self.changes, bytes(memoryview(data)[: self._sample_size])
        return answer

    def note_flush(self, changes: int) -> None:
        """A flush that began after so many `changes` has succeeded. Raise if that means nothing."""
        if self._loss is not None:
            raise self._loss()
        self._flushed = max(self._flushed, changes)

    def note_failed_flush(self, error: ScsiError) -> None:
        """A target may report a lost write only once, as Linux's `fsync` does."""
        key = error.sense and error.sense.key
        is_loss = key in (SenseKey.MEDIUM_ERROR, SenseKey.HARDWARE_ERROR)
        if self and self._loss is None and (is_loss or error.errno == errno.ENOSPC):
            status, sense, message = error.status, error.sense, error.strerror or ""
            self._loss = lambda: ScsiError(status, sense, message)

    async def check(self, epoch: bytes, read: Callable[[int, int], Awaitable[bytes]]) -> None:
        """On a new connection, before any other command."""
        if self and self._loss is None and (epoch != self._epoch or await self._differs(read)):
            message = (
                "the target lost its write cache, and with it writes that were not flushed; "
                "open or mount the disk anew, and check its contents"
            )
            _log.warning("%s", message)
            self._loss = lambda: OSError(errno.EIO, message)
        self._epoch = epoch

    async def _differs(self, read: Callable[[int, int], Awaitable[bytes]]) -> bool:
        samples = list(self._samples)
        for index, sample in enumerate(samples):
            start, end = sample.start, sample.start + len(sample.head)
            replaced = any(
                later.start < end and start < later.end for later in samples[index + 1 :]
            )
            if sample.head and sample.number > self._flushed and not replaced:
                try:
                    if await read(len(sample.head), start) != sample.head:
                        return True
                except ScsiError:  # such as a reservation, which says nothing of the cache
                    continue
        return False

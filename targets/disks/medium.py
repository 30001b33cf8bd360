"""A backing store as command handlers use it: its failures become sense."""

import errno
import logging
from collections.abc import AsyncIterator

import trio

from ulps import inline
from ulps.scsi.status import Reason, SenseKey

from .gate import Gate
from .refusals import CheckConditionError
from .store import BackingStore

CHUNK = 1 << 20
"""The most that a long command moves before it lets others run."""

_log = logging.getLogger(__name__)


class Medium:
    def __init__(self, store: BackingStore, name: str) -> None:
        self._store, self._name = store, name
        self._must_detach = not store._starts_inline
        self._flushing = Gate()
        self._flushes_begun = self._last_good_flush = 0
        self._flush_failure: OSError | None = None
        self._logged: set[tuple[str, int | None]] = set()

    async def read(self, offset: int, buffer: memoryview) -> None:
        if self._must_detach:
            await inline.detach()
        try:
            await self._store.read(offset, buffer)
        except OSError as error:
            raise self._refusal("read", error, Reason.UNRECOVERED_READ_ERROR) from None

    async def fetch(self, offset: int, length: int) -> bytearray:
        content = bytearray(length)
        if length:
            await self.read(offset, memoryview(content))
        return content

    async def write(self, offset: int, data: memoryview) -> None:
        if self._must_detach:
            await inline.detach()
        try:
            await self._store.write(offset, data)
        except OSError as error:
            raise self._refusal("write", error) from None

    async def discard(self, offset: int, length: int) -> None:
        if self._must_detach:
            await inline.detach()
        try:
            await self._store.discard(offset, length)
        except OSError as error:
            raise self._refusal("discard", error) from None

    async def extent(self, offset: int) -> tuple[bool, int]:
        if self._must_detach:
            await inline.detach()
        try:
            return await self._store.extent(offset)
        except OSError as error:
            raise self._refusal("map", error, Reason.UNRECOVERED_READ_ERROR) from None

    async def flush(self) -> None:
        """Once a flush has failed, so does every later one.

        Linux drops the pages that it could not write and tells only one caller, so a flush that
        overlapped or followed the failure would succeed and prove nothing.
        """
        begun_before = self._flushes_begun
        async with self._flushing.entered(alone=True):
            if self._flush_failure is None and self._last_good_flush <= begun_before:
                await self._flush_store()
        if self._flush_failure is not None:
            raise self._refusal("flush", self._flush_failure)

    async def _flush_store(self) -> None:
        if self._must_detach:
            await inline.detach()
        self._flushes_begun += 1
        try:
            await self._store.flush()
        except OSError as error:
            self._flush_failure = error
        except Exception as error:
            self._flush_failure = OSError(errno.EIO, repr(error))
            raise
        else:
            self._last_good_flush = self._flushes_begun

    def _refusal(
        self, action: str, error: OSError, reason: Reason = Reason.WRITE_ERROR
    ) -> CheckConditionError:
        if (action, error.errno) not in self._logged:
            self._logged.add((action, error.errno))
            _log.error("cannot %s the disk with serial number %s: %s", action, self._name, error)
        if reason is Reason.WRITE_ERROR and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return CheckConditionError(SenseKey.DATA_PROTECT, Reason.SPACE_ALLOCATION_FAILED)
        return CheckConditionError(SenseKey.MEDIUM_ERROR, reason)


class Chunks(AsyncIterator[tuple[int, int]]):
    """The start and size of each piece of `length` bytes. Other tasks run between pieces."""

    def __init__(self, length: int, *, backwards: bool = False) -> None:
        self._length, self._begun = length, False
        starts = range(0, length, CHUNK)
        self._starts = reversed(starts) if backwards else iter(starts)

    async def __anext__(self) -> tuple[int, int]:
        start = next(self._starts, None)
        if start is None:
            raise StopAsyncIteration
        if self._begun:
            await inline.detach()
            await trio.lowlevel.checkpoint()
        self._begun = True
        return start, min(CHUNK, self._length - start)

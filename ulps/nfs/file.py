"""An open file on an NFS server."""

import errno
import io
import os
import random
from types import TracebackType
from typing import Self

import trio

from ..pipeline import MAX_OFFSET, Collector, read_to_end
from .client import Locks
from .model import Handle, NewAttributes
from .opening import Mode
from .paths import AnyPath, naming, os_error
from .session import Session, WrittenFile
from .status import stat_result
from .transfer import read_range
from .writeback import Buffer

FIRST_LOCK_PAUSE = 0.005
LONGEST_LOCK_PAUSE = 1.0


class File:
    """What `Filesystem.open` returns. Any number of tasks may use it at once."""

    def __init__(
        self, session: Session, handle: Handle, name: AnyPath, mode: Mode, size: int
    ) -> None:
        self.name = os.fspath(name)
        self.mode = mode.text
        self._session = session
        self._handle = handle
        self._mode = mode
        self._written = session.begin_writing(handle, name) if mode.writes else None
        self._locks: Locks | None = None
        self._closed = False
        self._size_hint = size
        self._position = size if mode.appends else 0
        self._position_lock = trio.Lock()

    def __repr__(self) -> str:
        return f"<ulps.File name={self.name!r} mode={self.mode!r}>"

    @property
    def closed(self) -> bool:
        return self._closed or self._session.closed

    async def pread(self, count: int, offset: int) -> bytes:
        """Read `count` bytes at `offset`; fewer only at the end of the file."""
        # The hottest path of the API, so it spells out what the helpers below would do.
        session = self._session
        if self._closed or session.closed or not self._mode.reads:
            self._check_open()
            raise io.UnsupportedOperation(errno.EBADF, "not open for reading", self.name)
        try:
            if count < 0 or not 0 <= offset <= MAX_OFFSET:
                raise os_error(errno.EINVAL)
            if count > MAX_OFFSET - offset:
                count = MAX_OFFSET - offset
            if (written := session.written.get(self._handle)) and written.writer.least_size:
                data = await written.writer.read(session.who, offset, count)
            else:
                data = await read_range(session.client, session.who, self._handle, offset, count)
            if self._locks is not None:
                self._locks.check()
            return data
        except OSError as error:
            error.filename = self.name
            raise

    async def pwrite(self, data: Buffer, offset: int) -> int:
        """Write all of `data` at `offset`, and return its length once the server has it."""
        writer = self._for_writing().writer
        with naming(self.name):
            check_offset(offset)
            self._check_locks()
            await writer.write(self._session.who, offset, data)
            await writer.drain()
            self._check_locks()
        return memoryview(data).nbytes

    async def read(self, size: int | None = -1) -> bytes:
        """Read `size` bytes from the current position, or all the rest."""
        async with self._position_lock:
            if size is None or size < 0:
                parts = Collector()
                step = self._session.client.limits.max_read
                await read_to_end(
                    self.pread, parts, offset=self._position, size=self._size_hint, step=step
                )
                data = b"".join(parts)
            else:
                data = await self.pread(size, self._position)
            self._position += len(data)
        return data

    async def write(self, data: Buffer) -> int:
        """Like `pwrite`, at the current position, or at the end in append mode."""
        written = self._for_writing()
        async with self._position_lock:
            if self._mode.appends:
                async with written.appending:
                    self._position = (await self.stat()).st_size
                    length = await self.pwrite(data, self._position)
            else:
                length = await self.pwrite(data, self._position)
            self._position += length
        return length

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        async with self._position_lock:
            if whence == os.SEEK_END:
                offset += (await self.stat()).st_size
            elif whence == os.SEEK_CUR:
                offset += self._position
            elif whence != os.SEEK_SET:
                raise ValueError(f"invalid whence {whence!r}; use SEEK_SET, SEEK_CUR or SEEK_END")
            with naming(self.name):
                check_offset(offset)
            self._position = offset
        return offset

    async def tell(self) -> int:
        return await self.seek(0, os.SEEK_CUR)

    async def truncate(self, size: int | None = None) -> int:
        """Cut or extend the file to `size`, or to the current position, which stays."""
        self._for_writing()
        size = self._position if size is None else size
        with naming(self.name):
            check_offset(size)
            self._check_locks()
            await self._session.set_attributes(self._handle, NewAttributes(size=size))
        return size

    async def stat(self) -> os.stat_result:
        self._check_open()
        session = self._session
        with naming(self.name):
            if self._written:
                await self._written.writer.drain()
            attributes = await session.client.getattr(session.who, self._handle)
        return stat_result(session.corrected(self._handle, attributes), session.client.limits)

    async def fsync(self) -> None:
        """Return once everything written is on the server's stable storage."""
        self._check_open()
        await trio.lowlevel.checkpoint()
        with naming(self.name):
            await self._session.settle(self._handle)
            self._check_locks()

    async def lock(
        self, length: int = 0, offset: int = 0, *, exclusive: bool = True, wait: bool = True
    ) -> None:
        """Lock `length` bytes at `offset`, or with 0 all that follow, for this open file.

        Without `wait`, another's lock in the way raises `BlockingIOError`.
        """
        self._check_open()
        if not (self._mode.writes if exclusive else self._mode.reads):
            needed = "writing" if exclusive else "reading"
            raise io.UnsupportedOperation(errno.EBADF, f"not open for {needed}", self.name)
        with naming(self.name):
            locks, pause = await self._locks_for(length, offset), FIRST_LOCK_PAUSE
            while True:
                try:
                    return await locks.lock(offset, length, exclusive=exclusive)
                except BlockingIOError:
                    if not wait:
                        raise
                # NFS leaves waiting to the client (RFC 8881, section 9.6).
                await trio.sleep(random.uniform(pause / 2, pause))
                pause = min(2 * pause, LONGEST_LOCK_PAUSE)
                self._check_open()

    async def unlock(self, length: int = 0, offset: int = 0) -> None:
        """`fsync`, and if that works, give up this file's locks on the range."""
        self._check_open()
        with naming(self.name):
            locks = await self._locks_for(length, offset)
            await locks.unlock(offset, length)

    async def aclose(self) -> None:
        """`fsync`, then give up the locks and close whatever the outcome."""
        await self._close(commit=True)
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Ctrl-C must not wait for a server that may be gone.
        await self._close(commit=error is None or isinstance(error, Exception))

    async def _close(self, *, commit: bool) -> None:
        was_closed, self._closed = self.closed, True
        if was_closed:
            return
        settled = False
        try:
            with naming(self.name):
                if self._written:
                    await self._session.end_writing(self._written, commit=commit)
                if settled := commit:
                    self._check_locks()
        except OSError:
            settled = True
            raise
        finally:
            if self._locks and settled:
                await self._session.release(self._locks)
            elif self._locks:
                self._session.release_later(self._locks, self._written)

    async def _locks_for(self, length: int, offset: int) -> Locks:
        """Prepare to change a range's locks. Whoever holds it next must find our writes stable."""
        check_offset(offset)
        check_offset(length)
        check_offset(offset + max(length - 1, 0))
        session, mode = self._session, self._mode
        if self._locks is None:
            self._locks = session.client.locks(
                session.who, self._handle, reads=mode.reads, writes=mode.writes
            )
            session.lock_owners[self._locks] = self.name
        if self._written:
            await self._written.writer.commit()
            self._check_open()
        return self._locks

    def _check_locks(self) -> None:
        if self._locks is not None:
            self._locks.check()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    def _for_writing(self) -> WrittenFile:
        self._check_open()
        if self._written is None:
            raise io.UnsupportedOperation(errno.EBADF, "not open for writing", self.name)
        return self._written


def check_offset(offset: int) -> None:
    if not 0 <= offset <= MAX_OFFSET:
        raise os_error(errno.EINVAL)

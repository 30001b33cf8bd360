"""An open file on an NFS server."""

import errno
import io
import os
from types import TracebackType
from typing import Self

import trio

from ..pipeline import MAX_OFFSET, Collector, read_to_end
from .model import Handle, NewAttributes
from .opening import Mode
from .paths import AnyPath, naming, os_error
from .session import Session, WrittenFile
from .status import stat_result
from .transfer import read_range
from .writeback import Buffer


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
                return await written.writer.read(session.who, offset, count)
            return await read_range(session.client, session.who, self._handle, offset, count)
        except OSError as error:
            error.filename = self.name
            raise

    async def pwrite(self, data: Buffer, offset: int) -> int:
        """Write all of `data` at `offset`, and return its length once the server has it."""
        writer = self._for_writing().writer
        with naming(self.name):
            check_offset(offset)
            await writer.write(self._session.who, offset, data)
            await writer.drain()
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

    async def aclose(self) -> None:
        """`fsync`, and close whatever the outcome."""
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
        if self._written and not was_closed:
            with naming(self.name):
                await self._session.end_writing(self._written, commit=commit)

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

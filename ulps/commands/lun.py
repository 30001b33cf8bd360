"""A LUN, as one end of a copy."""

import errno
import os
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import ulps

from ..iscsi.url import redacted
from ..nfs.paths import naming
from ..pipeline import Consumer, read_ahead, write_behind
from .places import Origin

_STEP = 1 << 20


@asynccontextmanager
async def open_lun(url: str) -> AsyncIterator["Lun"]:
    async with ulps.open_disk(url) as disk:
        yield Lun(redacted(url).partition("?")[0], disk)


@dataclass(frozen=True)
class Lun(Origin):
    """It reads as a regular file that is named by its number."""

    disk: "ulps.Disk"

    async def stat(self, *, follow: bool) -> os.stat_result:
        return os.stat_result((stat.S_IFREG | 0o666, 0, 0, 1, 0, 0, self.disk.size, 0, 0, 0))

    async def send(self, size: int, consume: Consumer) -> None:
        async def pread(count: int, offset: int) -> bytes:
            with naming(self.label):
                return await self.disk.pread(count, offset)

        await read_ahead(pread, consume, offset=0, count=size, step=_STEP)

    @asynccontextmanager
    async def overwrite(self, length: int | None) -> AsyncIterator[Consumer]:
        """Write `length` bytes, if that is known, from the start. They are stable afterwards."""

        async def pwrite(data: bytes, offset: int) -> None:
            with naming(self.label):
                if offset + len(data) > self.disk.size:
                    raise self._too_small("more, and part of it has been written")
                await self.disk.pwrite(data, offset)

        with naming(self.label):
            if self.disk.read_only:
                raise OSError(errno.EROFS, "the LUN is read-only; choose a writable one")
            if length is not None and length > self.disk.size:
                raise self._too_small(f"{length:,}, so nothing was written")
        async with write_behind(pwrite) as consume:
            yield consume
        with naming(self.label):
            await self.disk.flush()

    def _too_small(self, source_size: str) -> OSError:
        sizes = f"the LUN holds {self.disk.size:,} bytes and the source {source_size}"
        return OSError(errno.ENOSPC, f"{sizes}; use a larger LUN")

"""`ulps cp`."""

import errno
import os
import secrets
import signal
import stat
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from operator import attrgetter

import click
import trio

from rdma.nurseries import open_background_nursery

from ..iscsi.url import is_disk_url
from ..nfs.opening import apply_umask
from ..nfs.paths import MAX_SYMLINKS
from ..pipeline import Consumer
from ..terminal import KILLED_BY
from ..urls import is_url
from .local import LocalPlace
from .lun import Lun, open_lun
from .places import Origin, Place
from .progress import Progress, show_progress
from .remote import open_remote_place

MAX_DEPTH = 256
CLEANUP_SECONDS = 2

_PERMISSIONS = 0o777  # as with cp, a copy is never set-user-ID
# A server may export the very disk that we write to, under another device number.
_identity = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


@click.command()
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories and their contents.")
@click.argument("source", metavar="FROM")
@click.argument("destination", metavar="TO")
def cp(source: str, destination: str, recursive: bool) -> None:
    """Copy FROM to TO, or into TO if that is a directory. Each is a URL or a local path.

    A LUN is written from its first byte, and keeps whatever lies beyond the copy.
    """
    with show_progress() as progress:
        trio.run(_run, source, destination, recursive, progress)


async def _run(source: str, destination: str, recursive: bool, progress: Progress) -> None:
    async with _open(source) as origin, _open(destination) as target, _stopping_on_signals():
        if isinstance(target, Lun):
            await _Copier(progress).fill(origin, target)
        else:
            await _Copier(progress).copy(origin, target, recursive=recursive)


def _open(argument: str) -> AbstractAsyncContextManager[Place | Lun]:
    if is_disk_url(argument):
        return open_lun(argument)
    return open_remote_place(argument) if is_url(argument) else nullcontext(LocalPlace(argument))


@asynccontextmanager
async def _stopping_on_signals() -> AsyncIterator[None]:
    """Stop just the block, so that it still has its connections to clean up with."""

    async def watch(signals: AsyncIterator[int]) -> None:
        raise SystemExit(KILLED_BY + await anext(signals))

    # `nohup` and background jobs ignore these two, and that must hold.
    heeded = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    with trio.open_signal_receiver(signal.SIGTERM, *heeded) as signals:
        async with open_background_nursery() as nursery:
            nursery.start_soon(watch, signals)
            yield


class _Copier:
    """Follows links only in the two arguments: one inside a tree could lead anywhere."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._skipped: list[Place] = []

    async def fill(self, source: Origin, target: Lun) -> None:
        status = await source.stat(follow=True)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, "Is a directory; a LUN takes one image", source.label)
        async with target.overwrite(await source.length(status)) as consume:
            await self._transfer(source, status, consume)

    async def copy(self, source: Origin, target: Place, *, recursive: bool) -> None:
        status = await source.stat(follow=not recursive)
        is_directory = stat.S_ISDIR(status.st_mode)
        if is_directory and not recursive:
            raise OSError(errno.EISDIR, "Is a directory; add -r to copy it", source.label)
        existing = await target.stat_or_none(follow=True)
        if existing and stat.S_ISDIR(existing.st_mode):
            target = target.child("." if source.name in ("", "..") else source.name)
            existing = await target.stat_or_none(follow=True)
        elif target.path.endswith("/") and not is_directory:
            raise OSError(errno.ENOTDIR, "no such directory; create it first", target.label)
        if existing and _identity(existing) == _identity(status):
            message = f"is the same file as {source.label}; choose another destination"
            raise OSError(errno.EINVAL, message, target.label)
        if isinstance(source, Place) and (is_directory or stat.S_ISLNK(status.st_mode)):
            await self._copy_entry(source, status, target, top=target, depth=0)
        elif existing is None:
            await self._copy_file(source, status, target, None)
        elif stat.S_IFMT(existing.st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            await self._copy_file(source, status, await _follow(target), existing)
        else:
            async with target.open_special() as consume:
                await self._transfer(source, status, consume)
        if self._skipped:
            others = len(self._skipped) - 1
            also = f", nor {others} more like it" if others else ""
            message = f"not copied{also}; use a mount for devices, FIFOs and sockets"
            raise OSError(errno.EOPNOTSUPP, message, self._skipped[0].label)

    async def _copy_entry(
        self, source: Place, status: os.stat_result, target: Place, *, top: Place, depth: int
    ) -> None:
        existing = await target.stat_or_none(follow=False)
        if stat.S_ISDIR(status.st_mode):
            await self._copy_directory(source, status, target, existing, top=top, depth=depth)
        elif stat.S_ISREG(status.st_mode):
            await self._copy_file(source, status, target, existing)
        elif stat.S_ISLNK(status.st_mode):
            text = await source.readlink()
            async with _replacing(target, existing) as temporary:
                await temporary.symlink_to(text)
        else:
            self._skipped.append(source)

    async def _copy_directory(
        self,
        source: Place,
        status: os.stat_result,
        target: Place,
        existing: os.stat_result | None,
        *,
        top: Place,
        depth: int,
    ) -> None:
        if depth > MAX_DEPTH:
            message = f"is over {MAX_DEPTH} directories deep; copy the tree in parts"
            raise OSError(errno.ELOOP, message, source.label)
        if depth and await _is_same(source, top):
            message = "cannot copy a directory into itself; choose another destination"
            raise OSError(errno.EINVAL, message, top.label)
        entries = await source.entries()
        permissions = status.st_mode & _PERMISSIONS
        if existing is None:
            await target.mkdir(permissions | stat.S_IRWXU)
        elif not stat.S_ISDIR(existing.st_mode):
            message = "is in the way of a directory; remove it first"
            raise OSError(errno.ENOTDIR, message, target.label)
        for name in sorted(entries):
            await self._copy_entry(
                source.child(name), entries[name], target.child(name), top=top, depth=depth + 1
            )
        if existing is None and ~permissions & stat.S_IRWXU:
            await target.chmod(apply_umask(permissions))

    async def _copy_file(
        self, source: Origin, status: os.stat_result, target: Place, existing: os.stat_result | None
    ) -> None:
        replaced = existing if existing and stat.S_ISREG(existing.st_mode) else None
        permissions = (replaced or status).st_mode & _PERMISSIONS
        if replaced:
            await target.check_writable()
        async with _replacing(target, existing) as temporary:
            self._progress.begin(source.name, await source.length(status))
            if not await temporary.create_as_copy(source, permissions, self._progress.advance):
                async with temporary.create(permissions) as consume:
                    await self._send(source, status, consume)
            if replaced:
                await temporary.chmod(permissions)

    async def _transfer(self, source: Origin, status: os.stat_result, consume: Consumer) -> None:
        self._progress.begin(source.name, await source.length(status))
        await self._send(source, status, consume)

    async def _send(self, source: Origin, status: os.stat_result, consume: Consumer) -> None:
        async def count(data: bytes) -> None:
            await consume(data)
            self._progress.advance(len(data))

        await source.send(status.st_size, count)


async def _is_same(one: Place, other: Place) -> bool:
    return _identity(await one.stat(follow=False)) == _identity(await other.stat(follow=False))


async def _follow(place: Place) -> Place:
    for _ in range(MAX_SYMLINKS):
        if not stat.S_ISLNK((await place.stat(follow=False)).st_mode):
            return place
        place = place.sibling(await place.readlink())
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), place.label)


@asynccontextmanager
async def _replacing(target: Place, existing: os.stat_result | None) -> AsyncIterator[Place]:
    """Yield a new name beside `target`. What the block makes there then takes `target`'s place."""
    if existing and stat.S_IFMT(existing.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
        message = "is in the way, and is not a regular file; remove it first"
        raise OSError(errno.EEXIST, message, target.label)
    temporary = target.sibling(f".ulps-{secrets.token_hex(8)}.part")
    try:
        yield temporary
        await temporary.rename(target)
    except BaseException as error:
        with trio.move_on_after(CLEANUP_SECONDS, shield=True), suppress(OSError):
            await temporary.unlink()
        if isinstance(error, OSError) and error.filename == temporary.label:
            error.filename = target.label
        raise

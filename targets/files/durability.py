"""Makes changes stable, and owns the write verifier (RFC 1813, section 3.3.7)."""

import logging
import os
import stat
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from .. import linux
from .resolver import Descriptor, File, Resolver

logger = logging.getLogger(__name__)

_VERIFIER_SIZE = 8
_LOCKS = 64


class _Unsynced(NamedTuple):
    file: File
    writer: Descriptor
    when: float


class Durability:
    """Safe to use from any thread. Whatever syncs belongs off the loop.

    A file with unstable writes stays open until it is synced, because the kernel may forget a
    write-back error that no descriptor is there to hear.
    """

    def __init__(self, resolver: Resolver, max_unsynced: int) -> None:
        self.verifier = os.urandom(_VERIFIER_SIZE)
        self._resolver = resolver
        self._max_unsynced = max_unsynced
        self._unsynced: dict[bytes, _Unsynced] = {}
        # The kernel reports an error once. Whoever syncs next must find the verifier changed.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def can_defer(self, file: File) -> bool:
        return file.handle in self._unsynced or len(self._unsynced) < self._max_unsynced

    def defer(self, file: File, writer: Descriptor) -> None:
        """Note an unstable write that has just been made."""
        # The oldest descriptor stays: only it is sure to hear of every error.
        earlier = self._unsynced.get(file.handle)
        self._unsynced[file.handle] = _Unsynced(
            file, earlier.writer if earlier else writer, time.monotonic()
        )

    def forget(self, file: File) -> None:
        """The file is deleted, so its data no longer matters."""
        self._unsynced.pop(file.handle, None)

    def holds_files(self) -> bool:
        return bool(self._unsynced)

    def sync_data(self, file: File, descriptor: Descriptor) -> None:
        self._sync(file, descriptor, metadata=False)

    def sync_inode(self, file: File, status: os.stat_result) -> None:
        """Make a file's attributes stable, or a directory's entries."""
        if file.filesystem.in_memory:
            return
        with suppress(PermissionError, BlockingIOError):
            if stat.S_ISREG(status.st_mode):
                self._sync(file, file.writer or file.reader or _open_to_sync(file), metadata=True)
                return
            if stat.S_ISDIR(status.st_mode):
                _sync_directory(file)
                return
        # The file cannot be opened. Syncing its directory commits the journal that holds it.
        try:
            _sync_directory(self._resolver.open_parent(file)[0])
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            linux.sync_filesystem(self._resolver.root_descriptor)

    def _sync(self, file: File, descriptor: Descriptor, *, metadata: bool) -> None:
        with self._locks[hash(file.handle) % _LOCKS]:
            unsynced = self._unsynced.pop(file.handle, None)
            if unsynced:
                descriptor = unsynced.writer
            try:
                (os.fsync if metadata else os.fdatasync)(descriptor.number)
            except OSError as error:
                self.verifier = os.urandom(_VERIFIER_SIZE)
                logger.error("cannot make %r stable: %s", os.fsdecode(file.path), error.strerror)
                raise

    def sync_idle(self, idle_seconds: float) -> OSError | None:
        """Sync and close what clients wrote but have not committed. Return the last failure."""
        failure = None
        for file, writer, when in list(self._unsynced.values()):
            try:
                if os.fstat(writer.number).st_nlink == 0:
                    self.forget(file)
                elif time.monotonic() - when >= idle_seconds:
                    self.sync_data(file, writer)
            except OSError as error:
                failure = OSError(error.errno, error.strerror)
        return failure


def _sync_directory(directory: File) -> None:
    descriptor = Descriptor(os.open(linux.path_of(directory.pin), os.O_RDONLY | os.O_DIRECTORY))
    os.fsync(descriptor.number)


def _open_to_sync(file: File) -> Descriptor:
    return Descriptor(os.open(linux.path_of(file.pin), os.O_RDONLY | os.O_NONBLOCK))

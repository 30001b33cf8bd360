"""Finds the file of a handle that the index cannot place."""

import enum
import errno
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

import trio

from ulps.nfs.errors import Status, error_for
from ulps.nfs.model import Handle

from .handles import inode_of
from .resolver import Descriptor, Resolver

logger = logging.getLogger(__name__)

_MAX_PASSES = 4
_TRUSTED_SECONDS = 60.0
"""For how long a file's absence from a survey is final, though it might be moved back in."""
_TRUSTED_DURATIONS = 20
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE directories (id INTEGER PRIMARY KEY, path BLOB UNIQUE, version TEXT);
    CREATE TABLE names (directory INTEGER, name BLOB, inode BLOB, PRIMARY KEY (directory, name))
        WITHOUT ROWID;
"""


class _Finding(enum.Enum):
    FOUND = enum.auto()
    MOVED = enum.auto()
    ABSENT = enum.auto()


def _version_of(directory: os.stat_result) -> str:
    return f"{directory.st_ino} {directory.st_ctime_ns}"


class Survey:
    """The inode behind every name in the export.

    It lives in a temporary database, which holds two megabytes in memory and the rest on disk.
    """

    def __init__(self, resolver: Resolver) -> None:
        """Walk the export. Call in a worker thread."""
        self._resolver = resolver
        self.started = time.monotonic()
        self._database = sqlite3.connect("", check_same_thread=False)
        try:
            self._database.executescript(_SCHEMA)
            self._add_directory(b".")
            # A rename during a pass can hide a file from it, but not without changing a directory.
            for _ in range(_MAX_PASSES):
                if not self._scan_changed_directories():
                    break
            self._database.execute("CREATE INDEX by_inode ON names (inode)")
        except BaseException:
            self.close()
            raise
        duration = time.monotonic() - self.started
        self.trusted_until = self.started + max(_TRUSTED_SECONDS, _TRUSTED_DURATIONS * duration)
        logger.info("searched the export for moved files in %.2f s", duration)

    def _add_directory(self, path: bytes) -> None:
        self._database.execute("INSERT OR IGNORE INTO directories (path) VALUES (?)", (path,))

    def _scan_changed_directories(self) -> bool:
        changed, number = False, 0
        query = "SELECT id, path, version FROM directories WHERE id > ? ORDER BY id LIMIT 1"
        while row := self._database.execute(query, (number,)).fetchone():
            trio.from_thread.check_cancelled()
            number, path, version = row
            try:
                changed |= self._scan(number, path, version)
            except OSError as error:
                # An unreadable directory hides its files. A shortage must not make them stale.
                if error.errno in _SHORTAGES:
                    raise
        return changed

    def _scan(self, number: int, path: bytes, scanned_version: str | None) -> bool:
        pin = self._resolver.pin_path(path)
        status = os.fstat(pin.number)
        version = _version_of(status)
        if version == scanned_version:
            return False
        self._database.execute("UPDATE directories SET version = ? WHERE id = ?", (version, number))
        self._database.execute("DELETE FROM names WHERE directory = ?", (number,))
        overlay = self._resolver.handles.filesystem_of(pin.number, status).overlay
        directory = Descriptor(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=pin.number))
        self._database.executemany(
            "INSERT OR REPLACE INTO names VALUES (?, ?, ?)",
            ((number, *entry) for entry in self._entries(directory, path, overlay)),
        )
        return True

    def _entries(
        self, directory: Descriptor, path: bytes, overlay: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        with os.scandir(directory.number) as entries:
            for entry in entries:
                name, inode = os.fsencode(entry.name), entry.inode()
                is_directory = entry.is_dir(follow_symlinks=False)
                if is_directory:
                    self._add_directory(path + b"/" + name)
                if is_directory or overlay:  # A listing gives the inode beneath a mount or layer.
                    try:
                        inode = entry.stat(follow_symlinks=False).st_ino
                    except OSError:
                        continue
                yield name, inode.to_bytes(8)

    def locate(self, handle: Handle) -> _Finding:
        """Put the file in the index, if it is where the survey saw it."""
        query = (
            "SELECT path, version, name FROM names JOIN directories ON id = directory "
            "WHERE inode = ?"
        )
        inode, finding = inode_of(handle), _Finding.ABSENT
        with closing(self._database.execute(query, (inode.to_bytes(8),))) as rows:
            for directory, version, name in rows:
                if self._resolver.learn(handle, [(directory + b"/" + name).removeprefix(b"./")]):
                    return _Finding.FOUND
                if self._has_left(directory, version, name, inode):
                    finding = _Finding.MOVED
        return finding

    def _has_left(self, directory: bytes, version: str, name: bytes, inode: int) -> bool:
        """False if the name is out of reach, or belongs to a later file with the same inode."""
        try:
            pin = self._resolver.pin_path(directory)
            if _version_of(os.fstat(pin.number)) == version:
                return False
            return os.lstat(name, dir_fd=pin.number).st_ino != inode
        except OSError as error:
            return error.errno != errno.EACCES

    def close(self) -> None:
        self._database.close()


class Searcher:
    """One survey at a time, which answers every miss that it can."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._survey: Survey | None = None
        self._turn = trio.Lock()

    async def locate(self, handle: Handle) -> None:
        """Put the file in the index or raise STALE. May return with neither if the file moves."""
        asked = time.monotonic()
        async with self._turn:
            try:
                await trio.to_thread.run_sync(self._locate, handle, asked)
            except sqlite3.Error as error:
                logger.error("cannot search the export: %s; check the space in $TMPDIR", error)
                raise error_for(Status.IO) from error

    def _locate(self, handle: Handle, asked: float) -> None:
        survey = self._survey
        finding = survey.locate(handle) if survey else _Finding.ABSENT
        if finding is _Finding.FOUND:
            return
        if (
            survey is None
            or finding is _Finding.MOVED
            or not self._is_current(survey, handle, asked)
        ):
            self.close()
            self._survey = Survey(self._resolver)
            finding = self._survey.locate(handle)
        # A client's rename may have put the file in the index meanwhile.
        indexed = self._resolver.index.paths(handle)
        if finding is _Finding.ABSENT and not self._resolver.learn(handle, indexed):
            raise error_for(Status.STALE)

    def _is_current(self, survey: Survey, handle: Handle, asked: float) -> bool:
        seen = self._resolver.index.last_seen(handle)
        return survey.started > asked or (survey.started > seen and asked < survey.trusted_until)

    def close(self) -> None:
        if self._survey is not None:
            self._survey.close()
            self._survey = None

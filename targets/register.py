"""The stable record of an NFS server's version 4 clients (RFC 8881, section 8.4.2.1).

Each server has a folder in the state directory, which it locks while it runs.
"""

import errno
import fcntl
import hashlib
import hmac
import itertools
import json
import logging
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import trio

from ulps.nfs.v4.server.grace import Register, Stake
from ulps.nfs.v4.server.limits import MAX_LEASE

from .state import load_key, sync_directory, unusable

logger = logging.getLogger(__name__)

_FILE = "clients"
_VERSION = 1
_CANNOT_WRITE = errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT
_FORMAT = re.compile(rb"ulps-nfs-clients (\d{1,9})\n(.*)", re.DOTALL)


class _Contents(NamedTuple):
    listen: list[str]
    lease: int
    stakes: Mapping[bytes, Stake]


def _encode(contents: _Contents) -> bytes:
    clients = {name.hex(): stake.name.lower() for name, stake in contents.stakes.items()}
    body = json.dumps({"listen": contents.listen, "lease": contents.lease, "clients": clients})
    return f"ulps-nfs-clients {_VERSION}\n{body}\n".encode()


def _read(path: Path) -> _Contents | None:
    """None if it is missing or damaged."""
    try:
        stored = _FORMAT.fullmatch(path.read_bytes())
    except FileNotFoundError:
        return None
    if stored and int(stored[1]) > _VERSION:
        raise OSError(errno.EINVAL, f"{str(path)!r} is from a newer ulps")
    try:
        body = json.loads(stored[2] if stored else b"")
        stakes = {bytes.fromhex(k): Stake[v.upper()] for k, v in body["clients"].items()}
        return _Contents(body["listen"], min(max(int(body["lease"]), 0), MAX_LEASE), stakes)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


class _StoredRegister(Register):
    def __init__(self, folder: Path, key: bytes, listen: list[str]) -> None:
        self._path, self._listen = folder / _FILE, listen
        self.server_name = hmac.digest(key, b"server " + os.fsencode(folder), "sha256")[:16]
        contents = _read(self._path)
        if contents is None and self._path.exists():
            # Section 8.4.3: without the record, no reclaim is known to be safe.
            logger.warning(
                "%r is damaged, so NFSv4 clients cannot reclaim their locks; starting it afresh",
                str(self._path),
            )
        _, self.previous_lease, self.previous = contents or _Contents([], 0, {})
        if contents is None or contents.listen != listen:
            self._write(self.previous, self.previous_lease)
            sync_directory(folder.parent)

    async def save(self, stakes: Mapping[bytes, Stake], lease: int) -> None:
        await trio.to_thread.run_sync(self._write_or_remove, stakes, lease)

    def _write_or_remove(self, stakes: Mapping[bytes, Stake], lease: int) -> None:
        try:
            self._write(stakes, lease)
        except OSError:
            self._path.unlink(missing_ok=True)
            sync_directory(self._path.parent)
            raise

    def _write(self, stakes: Mapping[bytes, Stake], lease: int) -> None:
        draft = self._path.with_suffix(".new")
        with draft.open("wb") as file:
            file.write(_encode(_Contents(self._listen, lease, stakes)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        sync_directory(self._path.parent)


def _lock_folder(directory: Path, subject: Path, listen: list[str]) -> tuple[Path, int]:
    """Servers of one subject are told apart by where they listened, or else by who came first."""
    stem = "nfs-" + hashlib.sha256(os.fsencode(os.path.realpath(subject))).hexdigest()[:16]
    familiar = [
        folder
        for folder in sorted(directory.glob(f"{stem}-*"))
        if (contents := _read(folder / _FILE)) and contents.listen == listen
    ]
    numbered = (directory / f"{stem}-{number}" for number in itertools.count())
    folders = itertools.chain(familiar, numbered)
    while True:
        folder = next(folders)
        folder.mkdir(mode=0o700, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            if not isinstance(error, BlockingIOError):
                raise
        else:
            return folder, lock


def _open(directory: Path, subject: Path, listen: list[str]) -> tuple[Register, int | None]:
    key, lock = load_key(directory), None
    try:
        folder, lock = _lock_folder(directory, subject, listen)
        return _StoredRegister(folder, key, listen), lock
    except OSError as error:
        if lock is not None:
            os.close(lock)
        if error.errno not in _CANNOT_WRITE:
            raise unusable(directory, error) from None
        logger.warning(
            "NFSv4 locks will not survive a restart: %s", unusable(directory, error).strerror
        )
        return Register(), None


@asynccontextmanager
async def open_register(
    directory: Path, subject: Path, listen: Iterable[str]
) -> AsyncIterator[Register]:
    """`subject` is what a server keeps across restarts: its export, or its configuration file."""
    register, lock = await trio.to_thread.run_sync(_open, directory, subject, sorted(listen))
    try:
        yield register
    finally:
        if lock is not None:
            os.close(lock)

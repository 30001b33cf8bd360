"""Reads a whole directory, from a server that may be broken or hostile."""

import errno

from ..rpc.credentials import Credentials
from .client import Client, Cursor
from .errors import NfsError, Status
from .model import Entry, Handle

MAX_ENTRIES = 10_000_000
MAX_RESTARTS = 3
"""A server may refuse to go on with a listing once the directory has changed."""


async def list_directory(client: Client, who: Credentials, directory: Handle) -> list[Entry]:
    """Each name once, and each safe to join to a path."""
    for _ in range(MAX_RESTARTS):
        try:
            return await _list_once(client, who, directory)
        except NfsError as error:
            if error.status != Status.BAD_COOKIE:
                raise
    return await _list_once(client, who, directory)


async def _list_once(client: Client, who: Credentials, directory: Handle) -> list[Entry]:
    entries: dict[bytes, Entry] = {}
    cookies: set[int] = set()
    cursor: Cursor | None = Cursor()
    while cursor is not None:
        if cursor.cookie in cookies:
            raise OSError(errno.ELOOP, "the server's listing runs in a circle; check the server")
        if max(len(entries), len(cookies)) > MAX_ENTRIES:
            raise OSError(errno.EOVERFLOW, f"over {MAX_ENTRIES:,} entries; split the directory")
        cookies.add(cursor.cookie)
        page = await client.readdir(who, directory, cursor)
        for entry in page.entries:
            if entry.name in (b"", b".", b"..") or b"/" in entry.name or b"\0" in entry.name:
                message = f"the server listed the impossible name {entry.name!r}; do not trust it"
                raise OSError(errno.EPROTO, message)
            entries[entry.name] = entry
        cursor = page.following
    return list(entries.values())

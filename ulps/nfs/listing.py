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
    """Each name once, even if the server repeats some."""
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
        entries.update((entry.name, entry) for entry in page.entries)
        cursor = page.following
    return list(entries.values())

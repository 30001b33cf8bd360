"""Recognizes a change of names that succeeded, though its second copy failed.

A server that restarts forgets its replies. If it had made the change, the copy that we send again
fails with ENOENT or EEXIST. What is on the server now tells the two cases apart, unless another
client made the very same change at that time.

Nothing tells our new directory, node or empty file from another client's, and programs use those
as locks. So their EEXIST always stands.
"""

import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from ..rpc.credentials import Credentials
from .client import Client
from .model import Attributes, Change, FileType, Handle, Node

T = TypeVar("T")
Watch: TypeAlias = Callable[[], Callable[[], bool]]
"""Called before a request. What it returns tells whether the server may have run it twice."""

_SECOND = 1_000_000_000
_CLOCK_SLACK = _SECOND // 10


def _changed_since(attributes: Attributes, start_ns: int) -> bool:
    """A server whose clock is slow makes this false, which leaves the error as it was."""
    is_coarse = attributes.ctime_ns % _SECOND == 0
    return attributes.ctime_ns >= start_ns - _CLOCK_SLACK - is_coarse * 2 * _SECOND


class Repeats:
    def __init__(self, client: Client, watch: Watch) -> None:
        self._client = client
        self._watch = watch

    async def symlink(
        self,
        who: Credentials,
        directory: Handle,
        name: bytes,
        target: bytes,
        request: Awaitable[tuple[Node, Change]],
    ) -> tuple[Node, Change]:
        async def find(start_ns: int) -> tuple[Node, Change] | None:
            node = await self._client.lookup(who, directory, name)
            found = node.attributes
            if found.type is not FileType.SYMLINK or not _changed_since(found, start_ns):
                return None
            if await self._client.readlink(who, node.handle) != target:
                return None
            return node, Change()

        return await self._settle(request, FileExistsError, find)

    async def remove(
        self, who: Credentials, directory: Handle, request: Awaitable[Change]
    ) -> Change:
        async def find(start_ns: int) -> Change | None:
            after = await self._client.getattr(who, directory)
            return Change(after=after) if _changed_since(after, start_ns) else None

        return await self._settle(request, FileNotFoundError, find)

    async def rename(
        self,
        who: Credentials,
        directory: Handle,
        to_directory: Handle,
        to_name: bytes,
        request: Awaitable[tuple[Change, Change]],
    ) -> tuple[Change, Change]:
        async def find(start_ns: int) -> tuple[Change, Change] | None:
            moved = await self._client.lookup(who, to_directory, to_name)
            left = await self._client.getattr(who, directory)
            if _changed_since(moved.attributes, start_ns) and _changed_since(left, start_ns):
                return Change(), Change()
            return None

        return await self._settle(request, FileNotFoundError, find)

    async def link(
        self,
        who: Credentials,
        handle: Handle,
        directory: Handle,
        name: bytes,
        request: Awaitable[tuple[Attributes | None, Change]],
    ) -> tuple[Attributes | None, Change]:
        async def find(start_ns: int) -> tuple[Attributes | None, Change] | None:
            found, attributes = await self._client.lookup(who, directory, name)
            is_ours = found == handle and _changed_since(attributes, start_ns)
            return (attributes, Change()) if is_ours else None

        return await self._settle(request, FileExistsError, find)

    async def _settle(
        self,
        request: Awaitable[T],
        symptom: type[OSError],
        find: Callable[[int], Awaitable[T | None]],
    ) -> T:
        start_ns, was_repeated = time.time_ns(), self._watch()
        try:
            return await request
        except symptom as error:
            if not was_repeated():
                raise
            try:
                found = await find(start_ns)
            except FileNotFoundError:
                found = None
            if found is None:
                raise error from None
            return found

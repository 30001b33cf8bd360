"""Finds a client that keeps a server waiting, and so keeps its memory."""

from collections.abc import Callable, Hashable

import trio

STALL_SECONDS = 60.0
CONTENDED_STALL_SECONDS = 15.0
"""While other clients wait for memory."""
_LOOKS = 12


class StallWatch:
    """What one client owes: data that was asked for, or the taking of a reply."""

    def __init__(self) -> None:
        self._owed: dict[Hashable, None] = {}
        self._idle: trio.Event | None = None

    def expect(self, what: Hashable) -> None:
        self._owed[what] = None
        if self._idle is not None:
            self._idle.set()
            self._idle = None

    def settle(self, what: Hashable) -> None:
        self._owed.pop(what, None)

    async def wait_for_stall(self, is_contended: Callable[[], bool]) -> str:
        """Return the reason, in words. An idle connection costs no timer."""
        oldest, looks = None, 0
        while True:
            if not self._owed:
                self._idle, oldest = trio.Event(), None
                await self._idle.wait()
            # Counting looks rather than time, we blame no client for a pause of our own.
            interval = STALL_SECONDS / _LOOKS
            await trio.sleep(interval)
            first = next(iter(self._owed), None)
            looks = looks + 1 if first is not None and first is oldest else 0
            oldest = first
            patience = CONTENDED_STALL_SECONDS if is_contended() else STALL_SECONDS
            if looks >= max(round(patience / interval), 1):
                return f"it has kept a transfer waiting for {patience:g} seconds"

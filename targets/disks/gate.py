"""A fair shared-or-exclusive lock that follows the rule of `ulps.inline`."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ulps import inline


class Gate:
    """Costs a counter until somebody wants to be alone."""

    def __init__(self) -> None:
        self._holders = 0
        self._held_alone = False
        self._queue: deque[tuple[bool, trio.Event]] = deque()

    def try_enter(self, alone: bool) -> bool:
        if self._queue or (self._holders and (alone or self._held_alone)):
            return False
        self._holders += 1
        self._held_alone = alone
        return True

    async def wait_to_enter(self, alone: bool) -> None:
        """After `try_enter` has failed."""
        admitted = trio.Event()
        self._queue.append((alone, admitted))
        try:
            await inline.detach()
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self.leave()
            else:
                self._queue.remove((alone, admitted))
                self._admit()
            raise

    def leave(self) -> None:
        self._holders -= 1
        if self._queue:
            self._admit()

    @asynccontextmanager
    async def entered(self, *, alone: bool) -> AsyncIterator[None]:
        if not self.try_enter(alone):
            await self.wait_to_enter(alone)
        try:
            yield
        finally:
            self.leave()

    def _admit(self) -> None:
        while self._queue and not (self._holders and (self._queue[0][0] or self._held_alone)):
            self._held_alone, admitted = self._queue.popleft()
            self._holders += 1
            admitted.set()

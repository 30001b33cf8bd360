"""One change of configuration, which happens wholly or not at all."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TypeVar

from ..holding import Held, Holder

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Change:
    """Whatever can fail is done while preparing, and changes nothing that clients see."""

    def __init__(self, holder: Holder, on_failure: AsyncExitStack) -> None:
        self._holder, self._on_failure = holder, on_failure
        self.switches: list[Callable[[], object]] = []
        """Run in one step once all is prepared. They must not fail."""
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        """Run in order after that, to give up what the old configuration alone used."""

    async def hold(self, manager: AbstractAsyncContextManager[T]) -> Held[T]:
        held = await self._holder.hold(manager)
        self._on_failure.push_async_callback(held.release)
        return held


@asynccontextmanager
async def prepare_change(holder: Holder) -> AsyncIterator[Change]:
    async with AsyncExitStack() as on_failure:
        change = Change(holder, on_failure)
        yield change
        on_failure.pop_all()
    for switch in change.switches:
        switch()
    for cleanup in change.cleanups:
        try:
            await cleanup()
        except OSError as error:
            logger.error("%s", error.strerror)

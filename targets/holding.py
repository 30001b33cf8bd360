"""Keeps `async with` blocks open that must end in any order, as a reload needs."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Generic, TypeVar

import trio

from rdma.nurseries import open_background_nursery

T = TypeVar("T")


class Held(Generic[T]):
    value: T

    def __init__(self, among: dict["Held[Any]", None]) -> None:
        self._among = among
        self._released, self._ended = trio.Event(), trio.Event()
        self._failure: OSError | None = None

    async def release(self) -> None:
        """End the block, and raise the `OSError` that it ends with, if any."""
        self._released.set()
        with trio.CancelScope(shield=True):
            await self._ended.wait()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _run(
        self, manager: AbstractAsyncContextManager[T], task_status: trio.TaskStatus[None]
    ) -> None:
        try:
            # Shielded, so that it outlasts its users when all are cancelled at once.
            with trio.CancelScope(shield=True):
                async with manager as self.value:
                    self._among[self] = None
                    task_status.started()
                    await self._released.wait()
        except OSError as error:
            if not self._released.is_set():
                raise
            self._failure = error
        finally:
            self._among.pop(self, None)
            self._ended.set()


class Holder:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._held: dict[Held[Any], None] = {}

    async def hold(self, manager: AbstractAsyncContextManager[T]) -> Held[T]:
        await trio.lowlevel.checkpoint_if_cancelled()
        held: Held[T] = Held(self._held)
        with trio.CancelScope(shield=True):
            await self._nursery.start(held._run, manager)
        return held

    async def release_all(self) -> None:
        async with AsyncExitStack() as newest_first:
            for held in self._held:
                newest_first.push_async_callback(held.release)


@asynccontextmanager
async def open_holder() -> AsyncIterator[Holder]:
    async with open_background_nursery() as nursery:
        holder = Holder(nursery)
        try:
            yield holder
        finally:
            await holder.release_all()

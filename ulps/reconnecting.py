"""Calls that outlive connections, whatever the protocol."""

import errno
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import ClassVar, Generic, Protocol, TypeVar

import trio

from rdma.nurseries import open_background_nursery

log = logging.getLogger(__name__)

FIRST_RETRY_DELAY = 0.02
MAX_RETRY_DELAY = 2.0
CONNECT_TIMEOUT = 20.0
STALL_TIMEOUT = 60.0
"""Seconds of silence after which a connection is presumed dead and made anew."""
WATCH_INTERVAL = 1.0


class _Fallible(Protocol):
    def fail(self, error: OSError) -> None: ...


C = TypeVar("C", bound=_Fallible)


class Link(ABC, Generic[C]):
    """One connection to a server."""

    @abstractmethod
    def submit(self, call: C) -> None: ...

    @abstractmethod
    async def run(self) -> None:
        """Carry calls until the connection ends. An `OSError` tells why it did."""

    @abstractmethod
    def close(self) -> None:
        """Make `run` end."""


class Reconnector(Generic[C]):
    """Reconnects when a call needs it, and sends the unanswered calls again, in order.

    A call takes itself out of `pending` when it ends, and adds to `answers` if the server ended it.
    """

    _refusals: ClassVar[frozenset[int]] = frozenset()
    """Errors in connecting that waiting does not cure. They fail the calls that are pending."""

    def __init__(
        self, connect: Callable[[], Awaitable[Link[C]]], server: str, timeout: float
    ) -> None:
        self._connect = connect
        self._server = server
        self._timeout = timeout
        self._link: Link[C] | None = None
        self._sleepers = trio.lowlevel.ParkingLot()
        self._last_failure: OSError | None = None
        self._closed = False
        self.pending: dict[int, C] = {}
        self.answers = 0

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """The first connection is tried once, so that a wrong address fails at once."""
        link = await self._open_link()
        try:
            async with open_background_nursery() as nursery:
                nursery.start_soon(self._stay_connected, link)
                nursery.start_soon(self._watch_for_silence)
                yield
        finally:
            self._closed = True
            self._fail_all(self._closed_error)

    def submit(self, key: int, call: C) -> None:
        if self._closed:
            raise self._closed_error()
        if not self.pending and self._sleepers:
            self._sleepers.unpark_all()
        self.pending[key] = call
        if self._link is not None:
            self._link.submit(call)

    async def _open_link(self) -> Link[C]:
        limit = min(self._timeout, CONNECT_TIMEOUT)
        with trio.move_on_after(limit):
            return await self._connect()
        raise OSError(
            errno.ETIMEDOUT,
            f"{self._server} did not answer within {limit:g} s; check the address and any firewall",
        )

    async def _wait_for_work(self) -> None:
        while not self.pending:
            await self._sleepers.park()

    async def _stay_connected(self, link: Link[C] | None) -> None:
        delay = 0.0
        while True:
            answers = self.answers
            try:
                await self._use(link or await self._open_link())
            except OSError as error:
                self._last_failure = error
                if error.errno in self._refusals:
                    self._fail_all(partial(OSError, error.errno, error.strerror))
            link = None
            if self.answers != answers:
                delay = 0.0
            if self.pending and not delay:
                log.info("lost the connection to %s; reconnecting", self._server)
            await trio.sleep(delay)
            delay = min(max(2 * delay, FIRST_RETRY_DELAY), MAX_RETRY_DELAY)
            await self._wait_for_work()

    async def _use(self, link: Link[C]) -> None:
        self._link, self._last_failure = link, None
        try:
            for call in list(self.pending.values()):
                link.submit(call)
            await link.run()
        finally:
            self._link = None
            link.close()

    async def _watch_for_silence(self) -> None:
        """Counts answers now and then, so that a call needs no timer of its own."""
        interval = min(self._timeout / 4, WATCH_INTERVAL)
        while True:
            await self._wait_for_work()
            answers, silence, stalled = self.answers, 0.0, 0.0
            while self.pending and self.answers == answers:
                if silence >= self._timeout:
                    self._fail_all(self._timeout_error)
                    stalled = STALL_TIMEOUT
                if stalled >= STALL_TIMEOUT and self._link is not None:
                    log.info("%s is silent; dropping the connection", self._server)
                    self._link.close()
                    stalled = 0.0
                if self.pending:
                    await trio.sleep(interval)
                    silence, stalled = silence + interval, stalled + interval

    def _fail_all(self, make_error: Callable[[], OSError]) -> None:
        for call in list(self.pending.values()):
            call.fail(make_error())

    def _timeout_error(self) -> OSError:
        cause = f" ({self._last_failure.strerror})" if self._last_failure else ""
        return OSError(
            errno.ETIMEDOUT,
            f"{self._server} has not answered for {self._timeout:g} s{cause}; "
            "check the server, or raise `timeout`",
        )

    def _closed_error(self) -> OSError:
        return OSError(errno.ENOTCONN, f"the connection to {self._server} is closed")

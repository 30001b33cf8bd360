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

from .retries import Retries

log = logging.getLogger(__name__)

FIRST_RETRY_DELAY = 0.02
MAX_RETRY_DELAY = 2.0
CONNECT_TIMEOUT = 20.0
WATCH_INTERVAL = 1.0

_NEARLY = 1e-6  # makes up for rounding in a sum of intervals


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
        self,
        connect: Callable[[], Awaitable[Link[C]]],
        server: str,
        timeout: float,
        retries: Retries,
    ) -> None:
        self._connect = connect
        self._server = server
        self._timeout = timeout
        self._retries = retries
        self._link: Link[C] | None = None
        self._sleepers = trio.lowlevel.ParkingLot()
        self._last_failure: OSError | None = None
        self._closed = False
        self.pending: dict[int, C] = {}
        self.answers = 0
        self.losses = 0
        """Counts the connections that have ended."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """The first connection is tried once, so that a wrong address fails at once."""
        link = await self._open_link()
        try:
            async with open_background_nursery() as nursery:
                nursery.start_soon(self._stay_connected, link)
                nursery.start_soon(self._watch_calls)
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
            self.losses += 1
            link.close()

    async def _watch_calls(self) -> None:
        """Looks at the calls now and then, so that none needs a timer of its own.

        A call's wait begins anew when the oldest is answered, as a long queue is no outage.
        Time is counted in looks, so that a process which was suspended does not blame the server.
        """
        interval = min(self._timeout / 4, self._retries.first_wait / 4, WATCH_INTERVAL)
        while True:
            await self._wait_for_work()
            waits = dict.fromkeys(self.pending.values(), 0.0)
            retries, since_retry, silence = 0, 0.0, 0.0
            while waits:
                oldest, answers = next(iter(waits)), self.answers
                await trio.sleep(interval)
                waits = {
                    call: waits.get(call, -interval) + interval for call in self.pending.values()
                }
                since_retry += interval
                silence = silence + interval if self.answers == answers else 0.0
                if not silence and oldest not in waits:
                    if retries > self._retries.limit:
                        log.warning("%s answers again", self._server)
                    waits, retries, since_retry = dict.fromkeys(waits, 0.0), 0, 0.0
                if overdue := [call for call in waits if waits[call] + _NEARLY >= self._timeout]:
                    for call in overdue:
                        call.fail(self._timeout_error())
                        del waits[call]
                    if silence + _NEARLY >= self._timeout:
                        self._drop_link()
                elif since_retry + _NEARLY >= self._retries.wait(retries):
                    if retries == self._retries.limit:
                        log.warning("%s is not responding; still trying", self._server)
                    retries, since_retry = retries + 1, 0.0
                    self._drop_link()

    def _drop_link(self) -> None:
        """The only way to send a call again: a reliable connection must not carry it twice."""
        if self._link is not None:
            log.info("%s is silent; dropping the connection", self._server)
            self._link.close()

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

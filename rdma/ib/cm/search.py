"""Asks a peer one question by any number of routes, and takes the first real answer."""

import errno
from collections.abc import Callable

import trio

from ...errors import RdmaError
from ...verbs import Address
from ..mad import Patience
from . import wire
from .manager import Connection, Manager
from .route import Route


class Search:
    def __init__(self, peer: Address, ask: Callable[["Search", Route], "Inquiry"]) -> None:
        self.peer = peer
        self._ask = ask
        self._inquiries: list[Inquiry] = []
        self._changed = trio.lowlevel.ParkingLot()
        self._stopped = False
        self.answer: tuple[Route, wire.Message] | None = None
        self.refusal: RdmaError | None = None
        """The service's own word. That a route leads to no service is not final."""

    @property
    def is_settled(self) -> bool:
        """Whether further routes are of no use."""
        return self._stopped or self.answer is not None or self.refusal is not None

    def try_route(self, route: Route) -> None:
        self._inquiries.append(self._ask(self, route))

    def notify(self) -> None:
        self._changed.unpark_all()

    async def wait(self) -> None:
        """Return once the search is settled, or every route so far has failed."""
        while not self.is_settled and any(each.is_pending for each in self._inquiries):
            await self._changed.park()

    def stop(self) -> None:
        self._stopped = True
        for inquiry in self._inquiries:
            inquiry.withdraw()

    def failure(self, fabric: str, advice: str) -> OSError:
        silent = self._inquiries and all(each.timed_out for each in self._inquiries)
        code, cause = (
            (errno.ETIMEDOUT, "no answer") if silent else (errno.ECONNREFUSED, "connection refused")
        )
        return OSError(code, f"cannot connect to {self.peer} over {fabric}: {cause}; {advice}")


class Inquiry(Connection):
    """A search's question on one route."""

    def __init__(self, manager: Manager, search: Search, route: Route) -> None:
        super().__init__(manager, route)
        self.search = search
        self.is_pending = True
        self.timed_out = False

    def ask(self, question: wire.Message) -> None:
        self.number = self.manager.mads.new_transaction_number()
        patience = Patience(first=0.1, longest=1.0, total=self.manager.longest_wait)
        self.await_reply(question, self.number, patience, self._time_out)

    def _time_out(self) -> None:
        self.timed_out = True
        self.withdraw()

    def withdraw(self) -> None:
        if self.is_pending:
            self.end()

    def succeed(self, answer: wire.Message) -> None:
        self.stop_waiting()
        self.is_pending = False
        self.search.answer = self.search.answer or (self.route, answer)
        self.search.notify()

    def end(self, error: OSError | None = None) -> None:
        self.is_pending = False
        self.search.notify()
        super().end(error)

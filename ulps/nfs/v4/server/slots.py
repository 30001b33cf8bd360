"""Sessions, whose slots make each request run once (RFC 8881, section 2.10.6)."""

import secrets
from typing import TYPE_CHECKING
from weakref import WeakSet

import trio

from .... import inline
from ....rpc.codec import Message
from ...visitor import Visitor
from ..wire.sessions import Channel

if TYPE_CHECKING:
    from .clients import Client


class Slot:
    __slots__ = ("_finished", "busy", "reply", "sequence", "shape")

    def __init__(self) -> None:
        self.sequence = 0
        self.shape: tuple[int, int] | None = None
        """The last request's user and number of operations, to catch a false retry."""
        self.reply: Message | None = None
        self.busy = False
        self._finished: trio.Event | None = None

    async def wait(self) -> None:
        await inline.detach()
        while self.busy:
            if self._finished is None:
                self._finished = trio.Event()
            await self._finished.wait()

    def finish(self, reply: Message | None) -> None:
        self.reply, self.busy = reply, False
        if self._finished is not None:
            self._finished.set()
            self._finished = None


class Session:
    def __init__(self, client: "Client", terms: Channel, connection: Visitor) -> None:
        self.id = secrets.token_bytes(16)
        self.client = client
        self.terms = terms
        self.slots = [Slot() for _ in range(terms.slots)]
        self.connections = WeakSet([connection])
        self.latest = connection

    def bind(self, connection: Visitor) -> None:
        self.connections.add(connection)
        self.latest = connection

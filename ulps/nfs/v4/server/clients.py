"""The server's clients, and their leases (RFC 8881, sections 2.4 and 8.3)."""

import logging
import math
import secrets
from collections import Counter

import trio

from ...errors import Status, error_for
from ...visitor import Visitor
from ..wire.sessions import Channel, CreateSessionResults
from . import limits
from .grace import Grace, Register, Stake
from .holdings import Holdings, Locker, Open
from .slots import Session

log = logging.getLogger(__name__)

SWEEPS_PER_LEASE = 10


class Client:
    def __init__(self, name: bytes, verifier: bytes, user: int, host: str) -> None:
        self.id = secrets.randbits(64)
        self.name, self.verifier, self.user, self.host = name, verifier, user, host
        self.confirmed = self.has_reclaimed = self.lapsed = self.gone = self.warned = False
        self.renewed = trio.current_time()
        self.sequence = 0
        self.last_creation: CreateSessionResults | None = None
        self.sessions: set[Session] = set()
        self.states: dict[bytes, Open | Locker] = {}
        self.has_stale_opens = False
        self.ranges = 0
        self.stake = self.recorded = Stake.NONE

    def requests_running(self) -> int:
        return sum(slot.busy for session in self.sessions for slot in session.slots)


class Clients:
    def __init__(self, register: Register, lease: int) -> None:
        self.server_name, self.lease = register.server_name, lease
        self.grace = Grace(register, lease)
        self.holdings = Holdings(self._evict, self._evict_any)
        self.by_id: dict[int, Client] = {}
        self.confirmed: dict[bytes, Client] = {}
        self.unconfirmed: dict[bytes, Client] = {}
        self.sessions: dict[bytes, Session] = {}
        self._per_host: Counter[str] = Counter()
        self._slots = 0
        self._stirred = trio.Event()

    def add(self, client: Client) -> None:
        if client.name in self.unconfirmed:
            self.discard(self.unconfirmed[client.name])
        self._make_room(client.host)
        self.by_id[client.id] = self.unconfirmed[client.name] = client
        self._per_host[client.host] += 1
        self._stirred.set()

    def _make_room(self, host: str) -> None:
        host_is_full = self._per_host[host] >= limits.MAX_CLIENTS_PER_HOST
        if not host_is_full and len(self.by_id) < limits.MAX_CLIENTS:
            return
        for other in self.by_id.values():
            if (other.lapsed or not other.confirmed) and (other.host == host or not host_is_full):
                self.discard(other)
                return
        log.warning("refusing a new NFSv4 client from %s, as a limit is reached", host)
        raise error_for(Status.JUKEBOX)

    def confirm(self, client: Client) -> None:
        if (earlier := self.confirmed.get(client.name)) is not None:
            self.discard(earlier)
            client.recorded = earlier.recorded
        self.confirmed[client.name] = self.unconfirmed.pop(client.name)
        client.confirmed = True

    def discard(self, client: Client) -> None:
        """Its line in the register stays until `record` is called."""
        for session in list(client.sessions):
            self.end_session(session)
        self.holdings.remove_all(client)
        del self.by_id[client.id]
        del (self.confirmed if client.confirmed else self.unconfirmed)[client.name]
        self._per_host[client.host] -= 1
        if not self._per_host[client.host]:
            del self._per_host[client.host]
        client.gone, client.stake = True, Stake.NONE

    def _evict(self, client: Client) -> None:
        if not client.gone:
            log.warning("%s loses its opens and locks, as its lease has lapsed", client.host)
            self.discard(client)

    def _evict_any(self) -> None:
        lapsed = (client for client in self.by_id.values() if client.lapsed and client.states)
        if (client := next(lapsed, None)) is not None:
            self._evict(client)

    def begin_session(self, client: Client, terms: Channel, connection: Visitor) -> Session:
        if self._slots >= limits.MAX_TOTAL_SLOTS:
            terms = terms._replace(slots=min(terms.slots, limits.FEW_SLOTS))
        session = Session(client, terms, connection)
        self.sessions[session.id] = session
        client.sessions.add(session)
        self._slots += terms.slots
        return session

    def end_session(self, session: Session) -> None:
        del self.sessions[session.id]
        session.client.sessions.remove(session)
        self._slots -= session.terms.slots

    async def record(self, client: Client) -> None:
        """Bring the register up to date, before a reply tells the client what it holds."""
        if client.gone and client.name in self.confirmed:
            return  # the line is its successor's
        stake = client.stake
        await self.grace.note(client.name, stake)
        client.recorded = stake

    def renew(self, client: Client) -> None:
        client.renewed = trio.current_time()
        if client.lapsed:
            client.lapsed = False
            self._stirred.set()

    async def watch_leases(self) -> None:
        """Runs as long as the server does."""
        self.grace.begin()
        while True:
            if trio.current_time() >= self.grace.ends:
                await self.grace.end()
            self._stirred = trio.Event()
            due = min([await self._sweep(), self.grace.ends])
            with trio.move_on_at(due):
                await self._stirred.wait()
            await trio.sleep(min(self.lease / SWEEPS_PER_LEASE, max(due - trio.current_time(), 0)))

    async def _sweep(self) -> float:
        """Deal with the leases that have run out, and tell when to look again."""
        due = math.inf
        for client in list(self.by_id.values()):
            if not client.gone and trio.current_time() >= self._deadline(client):
                await self._time_out(client)
            if not client.gone:
                due = min(due, self._deadline(client))
        return max(due, trio.current_time() + self.lease / SWEEPS_PER_LEASE)

    def _deadline(self, client: Client) -> float:
        return client.renewed + (limits.COURTESY if client.lapsed else self.lease)

    async def _time_out(self, client: Client) -> None:
        if client.requests_running():
            client.renewed = trio.current_time()
        elif client.lapsed or not client.states:
            self.discard(client)
            if client.recorded:
                await self.record(client)
        else:
            # Its locks may go to others only once it can no longer reclaim them (section 8.4.3).
            renewed, client.recorded = client.renewed, Stake.NONE
            await self.grace.note(client.name, Stake.NONE)
            client.lapsed = client.renewed == renewed

"""Who may reclaim after a restart, and what must wait for them (RFC 8881, section 8.4.2)."""

import enum
import logging
import math
import secrets
from collections.abc import Mapping

import trio

from .... import inline
from ...errors import Status, error_for

log = logging.getLogger(__name__)

RECLAIM_PAUSE = 2.0
"""Seconds without a reclaim, after which a client no longer counts as reclaiming."""


class Stake(enum.IntEnum):
    """The strongest kind of state that a client has held."""

    NONE = 0
    OPENS = 1
    LOCKS = 2
    DENIALS = 3


class Register:
    """What a server knows of its clients across a restart. This one keeps nothing."""

    def __init__(self) -> None:
        self.server_name = secrets.token_bytes(16)
        """The same after a restart, and no other server's."""
        self.previous: Mapping[bytes, Stake] = {}
        """By the name that each client gave itself."""
        self.previous_lease = 0

    async def save(self, stakes: Mapping[bytes, Stake], lease: int) -> None:
        """Replace the stored record, stably. A failure leaves none, not an old one."""


class Grace:
    def __init__(self, register: Register, lease: int) -> None:
        self._register, self._lease = register, lease
        self._awaited = dict(register.previous)
        self._strongest = max(self._awaited.values(), default=Stake.NONE)
        self._stakes: dict[bytes, Stake] = {}
        self._unfinished: set[bytes] = set()
        """Those that the period ended on. What they did not reclaim, others may have held since."""
        self._saved: dict[bytes, Stake] | None = dict(self._awaited)
        self._saving = trio.Lock()
        self.period = max(lease, register.previous_lease) if self._awaited else 0
        self.ends = self._ends_at_last = math.inf

    def begin(self) -> None:
        if self._awaited:
            self.ends = trio.current_time() + self.period
            self._ends_at_last = self.ends + self.period
            log.info("%d clients have %d s to reclaim their state", len(self._awaited), self.period)

    def admit_reclaim(self, name: bytes, stake: Stake) -> None:
        """A client that is still reclaiming prolongs the period, to twice its length at most."""
        if name not in self._awaited:
            raise error_for(Status.NO_GRACE)
        if self._awaited[name] < stake:  # so nobody was held back for it
            raise error_for(Status.RECLAIM_BAD)
        self.ends = min(max(self.ends, trio.current_time() + RECLAIM_PAUSE), self._ends_at_last)

    def hold_back(self, rival: Stake) -> None:
        """Refuse a request that a reclaim of `rival`, or of more, could conflict with."""
        if self._strongest >= rival:
            raise error_for(Status.GRACE)

    async def note(self, name: bytes, stake: Stake) -> None:
        if stake:
            self._stakes[name] = stake
        else:
            self._stakes.pop(name, None)
        await self._save()

    async def stop_waiting_for(self, name: bytes) -> None:
        if self._awaited.pop(name, None) or name in self._unfinished:
            self._unfinished.discard(name)
            await self._save()

    async def end(self) -> None:
        self._unfinished.update(self._awaited)
        self._awaited.clear()
        self.ends = math.inf
        await self._save()

    async def _save(self) -> None:
        await inline.detach()
        async with self._saving:
            stakes = self._stakes | self._awaited
            for name in self._awaited.keys() & self._stakes.keys():
                stakes[name] = max(self._stakes[name], self._awaited[name])
            for name in self._unfinished:  # section 8.4.3
                stakes.pop(name, None)
            strongest = max(self._awaited.values(), default=Stake.NONE)
            if stakes != self._saved:
                try:
                    await self._register.save(stakes, self.period if strongest else self._lease)
                    self._saved = stakes
                except OSError as error:
                    self._saved = None
                    log.error("locks may not survive a restart: cannot record clients (%s)", error)
            # Only now, lest a second restart let a client reclaim what others have held since.
            self._strongest = strongest

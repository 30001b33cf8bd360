"""Byte-range locks, and the state IDs that tie reads and writes to them (RFC 8881, section 9)."""

import errno
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from ....rpc.credentials import Credentials
from ...client import Locks
from ...errors import NfsError, Status
from ...model import Handle
from ...paths import os_error
from .. import ranges
from ..ranges import END, Range
from ..wire import operations as ops
from ..wire import state as wire
from ..wire.basics import ANONYMOUS, Owner, StateId
from .channel import NOTHING_MORE, Patience, closed_error
from .lease import Lease
from .shapes import Shape
from .slots import SlotTable

log = logging.getLogger(__name__)

MAX_OFFSET = (1 << 63) - 1
MAX_ATTEMPTS = 8
"""At one request, while the state that it names keeps being replaced."""
VOID = frozenset({Status.EXPIRED, Status.BAD_STATEID, Status.STALE_STATEID, Status.ADMIN_REVOKED})

_OPEN = Shape(ops.PUTFH, ops.OPEN, once=True)
_LOCK = Shape(ops.PUTFH, ops.LOCK, once=True)
_UNLOCK = Shape(ops.PUTFH, ops.LOCKU, once=True)
CLOSE = Shape(ops.PUTFH, ops.CLOSE, once=True)
_FREE = Shape(ops.FREE_STATEID, once=True)
_TEST = Shape(ops.TEST_STATEID)
_EVERYTHING = Range(0, END, exclusive=True)


def _latest(state: StateId) -> StateId:
    return StateId(0, state.other)


def _range(offset: int, length: int, *, exclusive: bool) -> Range:
    if offset < 0 or length < 0 or offset + max(length - 1, 0) > MAX_OFFSET:
        raise os_error(errno.EINVAL)
    return Range(offset, offset + length if length else END, exclusive)


def _unlocking(state: StateId, part: Range) -> wire.UnlockArguments:
    return wire.UnlockArguments(wire.LockType.WRITE, 0, state, part.start, part.length)


class _Errand:
    """Work that goes on when its caller gives up, as we must learn what the server did."""

    def __init__(self) -> None:
        self.abandoned = False
        self._over = trio.Event()
        self._error: OSError | None = None

    def finish(self, error: OSError | None = None) -> None:
        if not self._over.is_set():
            self._error, self.abandoned = error, self.abandoned or error is not None
            self._over.set()

    async def wait(self) -> None:
        try:
            await self._over.wait()
        except BaseException:
            self.abandoned = True
            raise
        if self._error is not None:
            raise self._error


class Holder(Locks):
    """An open owner and a lock owner that serve one `Locks`."""

    def __init__(self, holders: "Holders", who: Credentials, handle: Handle, access: int) -> None:
        self.handle, self.access = handle, access
        self.held: list[Range] = []
        self.state: StateId | None = None
        self.lost = False
        self._holders, self._lease, self._who = holders, holders.lease, who
        self._opened: StateId | None = None
        self._owner = b""
        self._incarnation = 0
        """Of the client ID that the state belongs to."""
        self._turn = trio.StrictFIFOLock()
        self._errands: set[_Errand] = set()
        self._releasing: _Errand | None = None

    async def lock(self, offset: int, length: int, *, exclusive: bool) -> None:
        wanted = _range(offset, length, exclusive=exclusive)
        if not self.access & (wire.WRITING if exclusive else wire.READING):
            kind, mode = ("an exclusive", "writing") if exclusive else ("a shared", "reading")
            raise OSError(errno.EBADF, f"{kind} lock needs the file open for {mode}")
        await self._run(partial(self._acquire, wanted))

    async def unlock(self, offset: int, length: int) -> None:
        await self._run(partial(self._unlock, _range(offset, length, exclusive=True)))

    def check(self) -> None:
        if self.lost:
            message = "the server has dropped our locks on this file; close it and lock it again"
            raise OSError(errno.ENOLCK, message)

    def release(self) -> None:
        if self._releasing is None:
            self._holders.remove(self)
            self._releasing = self._start(self._let_go)

    async def released(self) -> None:
        self.release()
        assert self._releasing is not None
        await self._releasing.wait()

    async def _run(self, work: Callable[[_Errand], Awaitable[None]]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check()
        if self._releasing is not None:
            raise os_error(errno.EBADF)
        if self._lease.closed:
            raise closed_error()
        self._holders.add(self)
        await self._start(work).wait()

    def _start(self, work: Callable[[_Errand], Awaitable[None]]) -> _Errand:
        errand = _Errand()

        async def run() -> None:
            try:
                async with self._turn:
                    await work(errand)
            except OSError as error:
                errand.finish(error)
            except BaseException:
                errand.finish(closed_error())
                raise
            finally:
                errand.finish()
                self._errands.remove(errand)

        if self._lease.closed:
            errand.finish()
        else:
            self._errands.add(errand)
            self._lease.start(run)
        return errand

    def _time_out(self, error: OSError) -> None:
        for errand in self._errands:
            errand.finish(OSError(error.errno, error.strerror))

    async def _call(self, shape: Shape, *arguments: Any, own: SlotTable | None = None) -> Any:
        lease = self._lease
        patience: Patience = lease.outwait if own else self._time_out
        values = await lease.call(
            self._who, shape, *arguments, epoch=lease.epoch, patience=patience, own=own
        )
        return values[-1]

    async def _persist(self, step: Callable[[], Awaitable[None]]) -> None:
        for _ in range(MAX_ATTEMPTS):
            self.check()
            epoch = self._lease.epoch
            try:
                return await step()
            except NfsError as error:
                if error.status not in VOID:
                    raise
                if epoch == self._lease.epoch:
                    self.lose()
        self.check()
        raise OSError(errno.ENOLCK, "the server refuses the state that it gave us; see its log")

    async def _acquire(self, wanted: Range, errand: _Errand) -> None:
        if errand.abandoned:
            return
        before = self.held

        async def step() -> None:
            await self._lock(wanted)
            self.check()
            self.held = ranges.locked(self.held, wanted)

        await self._persist(step)
        if errand.abandoned:
            await self._undo(wanted, before, errand)

    async def _undo(self, unwanted: Range, before: list[Range], errand: _Errand) -> None:
        """Give back what a caller that has gone does not know it has."""
        gained = [unwanted]
        for old in before:
            gained = ranges.unlocked(gained, old.start, old.end)
            start, end = max(old.start, unwanted.start), min(old.end, unwanted.end)
            if start < end and old.exclusive != unwanted.exclusive:
                with suppress(BlockingIOError):
                    await self._acquire(Range(start, end, old.exclusive), _Errand())
        for part in gained:
            await self._unlock(part, errand)

    async def _lock(self, wanted: Range, own: SlotTable | None = None) -> None:
        """With `own`, this reclaims."""
        if self._opened is None:
            self._owner = self._holders.new_owner()
            claim = (
                (wire.Claim.PREVIOUS, wire.Delegation.NONE) if own else (wire.Claim.HANDLE, None)
            )
            # Unless told not to, Linux grants a delegation even to a reclaim that names none.
            access = self.access | wire.WANT_NO_DELEGATION
            owner = Owner(self._lease.client_id, self._owner)
            opening = wire.OpenArguments(0, access, 0, owner, None, claim)
            try:
                opened = await self._call(_OPEN, self.handle, opening, own=own)
            except NfsError as error:
                if error.status == Status.ACCES:
                    error.strerror = "the server will not open the file to lock it; check its mode"
                raise
            self._opened = _latest(opened.state)
        locker: tuple[int, wire.NewLocker | wire.KnownLocker]
        if self.state is None:
            owner = Owner(self._lease.client_id, self._owner)
            locker = True, wire.NewLocker(0, self._opened, 0, owner)
        else:
            locker = False, wire.KnownLocker(self.state, 0)
        kind = wire.LockType.WRITE if wanted.exclusive else wire.LockType.READ
        asked = wire.LockArguments(kind, own is not None, wanted.start, wanted.length, locker)
        self.state = _latest(await self._call(_LOCK, self.handle, asked, own=own))

    async def _unlock(self, part: Range, _: _Errand) -> None:
        async def step() -> None:
            if any(part.excludes(lock._replace(exclusive=True)) for lock in self.held):
                # During a reclaim there is no state ID, and the call ends with the epoch.
                await self._call(_UNLOCK, self.handle, _unlocking(self.state or ANONYMOUS, part))
                self.held = ranges.unlocked(self.held, part.start, part.end)

        await self._persist(step)

    async def _let_go(self, _: _Errand) -> None:
        self.held = []
        while self in self._lease.states and self._lease.table is None and not self._lease.closed:
            # A reclaim may be under way, whose new state must be freed too.
            with suppress(OSError):
                await self._lease.call(self._who, NOTHING_MORE, patience=self._time_out)
        await self._free(*self._forget(), self._lease.epoch)
        self._lease.states.pop(self, None)

    def _forget(self) -> tuple[StateId | None, StateId | None]:
        states, self.state, self._opened = (self.state, self._opened), None, None
        return states

    async def _free(self, state: StateId | None, opened: StateId | None, epoch: int | None) -> None:
        """Each step may fail, as the server may have revoked any part."""

        async def attempt(shape: Shape, *arguments: Any) -> bool:
            with suppress(OSError):
                await self._lease.call(
                    self._who, shape, *arguments, epoch=epoch, patience=self._time_out
                )
                return True
            return False

        if state is not None:
            await attempt(_UNLOCK, self.handle, _unlocking(state, _EVERYTHING))
            await attempt(_FREE, state)
        if opened and not await attempt(CLOSE, self.handle, wire.CloseArguments(0, opened)):
            await attempt(_FREE, opened)

    def lose(self) -> None:
        """Locks are never taken anew, since another owner may have had them meanwhile."""
        self._note_loss()
        self._lease.start(self._free, *self._forget(), self._lease.epoch)

    def _note_loss(self) -> None:
        if self.held:
            log.warning("the server has dropped our locks on a file; writes to it will fail")
            self.lost, self.held = True, []

    async def reclaim(self, table: SlotTable) -> None:
        if self._incarnation == self._lease.incarnation:
            return
        self._forget()
        try:
            for lock in self.held:
                await self._lock(lock, table)
        except OSError:
            if table.retired:
                raise
            self._note_loss()
            # What was reclaimed before the failure belongs to the epoch that is about to begin.
            self._lease.start(self._free, *self._forget(), None)
        self._incarnation = self._lease.incarnation

    async def audit(self) -> None:
        states = [state for state in (self.state, self._opened) if state is not None]
        if states:
            lease = self._lease
            _, statuses = await lease.call(self._who, _TEST, states, epoch=lease.epoch)
            if self._opened == states[-1] and not VOID.isdisjoint(statuses):
                self.lose()


class Holders:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.by_file: dict[Handle, list[Holder]] = {}
        self._owners = itertools.count()

    def new_owner(self) -> bytes:
        """A name that no other open shares, so that closing one leaves the others alone."""
        return b"%d" % next(self._owners)

    def add(self, holder: Holder) -> None:
        if holder not in self.lease.states:
            self.lease.states[holder] = None
            self.by_file.setdefault(holder.handle, []).append(holder)

    def remove(self, holder: Holder) -> None:
        if holder in (holders := self.by_file.get(holder.handle, [])):
            holders.remove(holder)
            if not holders:
                del self.by_file[holder.handle]

    async def release_all(self) -> None:
        holders = [state for state in self.lease.states if isinstance(state, Holder)]
        for holder in holders:
            holder.release()
        for holder in holders:
            with suppress(OSError):
                await holder.released()

    async def guarded(
        self,
        handle: Handle,
        access: int,
        offset: int,
        send: Callable[[StateId, int | None], Awaitable[list[Any]]],
    ) -> list[Any]:
        """Read or write under a lock's state ID, which the server refuses if the lock is lost."""
        watched = self.by_file.get(handle, [])[:]
        for _ in range(MAX_ATTEMPTS):
            if access == wire.WRITING:
                for each in watched:
                    each.check()
            able = [each for each in self.by_file.get(handle, []) if each.held]
            able = [each for each in able if each.access & access]
            if not able:
                return await send(ANONYMOUS, None)
            holder = max(able, key=lambda each: any(r.start <= offset < r.end for r in each.held))
            watched.append(holder)
            state, epoch = holder.state, self.lease.epoch
            try:
                # During a reclaim there is no state ID, and the call ends with the epoch.
                return await send(state or ANONYMOUS, epoch)
            except NfsError as error:
                if error.status not in VOID:
                    raise
                if epoch == self.lease.epoch and state == holder.state:
                    holder.lose()
        raise OSError(errno.ENOLCK, "the server refuses the state that it gave us; see its log")

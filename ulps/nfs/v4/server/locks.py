"""LOCK, LOCKT and LOCKU. Locks are advisory, and bind only this server's version 4 clients."""

from ...errors import Status, error_for
from ..ranges import END, Range
from ..wire import operations as ops
from ..wire import state as wire
from ..wire.basics import TO_THE_END, Owner, StateId
from ..wire.state import READING, WRITING, LockType
from .checks import check_regular
from .compound import Compound, RefusalError, handles
from .grace import Stake
from .holdings import Locker, Open
from .states import check_may_gain, find_state


def _range(kind: LockType, offset: int, length: int) -> Range:
    if not length or (length != TO_THE_END and offset + length >= END):
        raise error_for(Status.INVAL)
    exclusive = kind in (LockType.WRITE, LockType.WRITE_WAITING)
    return Range(offset, END if length == TO_THE_END else offset + length, exclusive)


def _check_free(compound: Compound, wanted: Range, owner: bytes, *, reclaim: bool = False) -> None:
    holdings = compound.clients.holdings
    file = compound.identity(compound.handle)
    if conflict := holdings.lock_conflict(file, wanted, compound.client, owner):
        if reclaim:
            raise error_for(Status.RECLAIM_CONFLICT)
        locker, held = conflict
        kind = LockType.WRITE if held.exclusive else LockType.READ
        # The holder's client ID stays secret, as it would let the asker act as that client.
        raise RefusalError(
            Status.DENIED, wire.Conflict(held.start, held.length, kind, Owner(0, locker.owner))
        )


@handles(ops.LOCK)
async def _lock(compound: Compound, call: wire.LockArguments) -> StateId:
    compound.enter()
    client, holdings, handle = compound.client, compound.clients.holdings, compound.handle
    wanted, who = _range(call.type, call.offset, call.length), call.locker[1]
    if isinstance(who, wire.NewLocker):
        opened, owner = find_state(compound, who.open_state, handle), who.owner.name
    else:
        known = find_state(compound, who.state, handle)
        if not isinstance(known, Locker):
            raise error_for(Status.BAD_STATEID)
        opened, owner = known.opened, known.owner
    if not isinstance(opened, Open):
        raise error_for(Status.BAD_STATEID)
    if not opened.access & (WRITING if wanted.exclusive else READING):
        raise error_for(Status.OPENMODE)
    check_may_gain(compound, Stake.LOCKS, Stake.LOCKS, reclaim=call.reclaim)
    _check_free(compound, wanted, owner, reclaim=call.reclaim)
    locker = opened.lockers.get(owner) or holdings.add_locker(opened, owner)
    try:
        holdings.lock(locker, wanted)
    except OSError:
        if not locker.id.sequence:  # the client never learns of it
            holdings.remove(locker)
        raise
    client.stake = max(client.stake, Stake.LOCKS)
    compound.state = locker.advance()
    return compound.state


@handles(ops.LOCKT)
async def _test_lock(compound: Compound, call: wire.LockQuery) -> None:
    tree, _ = compound.enter()
    check_regular(await tree.getattr(compound.handle))
    wanted = _range(call.type, call.offset, call.length)
    compound.clients.grace.hold_back(Stake.LOCKS)
    _check_free(compound, wanted, call.owner.name)


@handles(ops.LOCKU)
async def _unlock(compound: Compound, call: wire.UnlockArguments) -> StateId:
    start, end, _ = _range(call.type, call.offset, call.length)
    locker = find_state(compound, call.state, compound.handle)
    if not isinstance(locker, Locker):
        raise error_for(Status.BAD_STATEID)
    compound.clients.holdings.unlock(locker, start, end)
    compound.state = locker.advance()
    return compound.state

"""OPEN, OPEN_DOWNGRADE and CLOSE (RFC 8881, sections 18.16, 18.18 and 18.2)."""

from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import Status, error_for
from ...model import Change, CreateMode, FileType, Handle, NewAttributes, Node, Permission, Version
from ..wire import operations as ops
from ..wire import state as wire
from ..wire.attributes import Attribute, mask_of
from ..wire.basics import INVALID, ChangeInfo, StateId
from ..wire.state import BOTH, READING, WRITING, Claim, CreateHow, Delegation, NoDelegation
from .attributes import change_info, new_attributes
from .checks import check_name, check_regular
from .compound import Compound, handles
from .grace import Stake
from .holdings import Open
from .states import check_may_gain, find_state

_MAX_RACES = 4
_VERIFIER_PLACES = mask_of(Attribute.TIME_ACCESS, Attribute.TIME_MODIFY)
_NO_DIRECTORY = ChangeInfo(atomic=False, before=0, after=0)
_WHY_NO_DELEGATION = {
    wire.WANT_NO_DELEGATION: NoDelegation.NOT_WANTED,
    wire.WANT_CANCEL: NoDelegation.CANCELLED,
}


class _Found(NamedTuple):
    """A regular file that the caller has the permission to open."""

    handle: Handle
    directory: ChangeInfo = _NO_DIRECTORY
    attributes_set: int = 0
    to_truncate: bool = False


def _shares(access: int, deny: int) -> tuple[int, int]:
    unknown = access & ~(BOTH | wire.WANT_MASK | wire.WANT_FLAGS) or deny & ~BOTH
    if unknown or not access & BOTH or access & wire.WANT_MASK > wire.WANT_CANCEL:
        raise error_for(Status.INVAL)
    return access & BOTH, deny


@handles(ops.OPEN)
async def _open(compound: Compound, call: wire.OpenArguments) -> wire.OpenResults:
    access, deny = _shares(call.access, call.deny)
    claim, detail = call.claim
    compound.enter()
    if claim in (Claim.DELEGATE_CURRENT, Claim.DELEGATE_CURRENT_HANDLE):
        raise error_for(Status.BAD_STATEID)
    if claim in (Claim.DELEGATE_PREVIOUS, Claim.DELEGATE_PREVIOUS_HANDLE):
        raise error_for(Status.NOTSUPP)
    if call.create and claim != Claim.NAME:
        raise error_for(Status.INVAL)
    _check_may_open(compound, call)
    compound.clients.holdings.tidy(compound.client)
    if claim == Claim.NAME:
        found = await _find_by_name(compound, detail, access, call.create)
    elif claim == Claim.HANDLE:
        await _check_permission(compound, compound.handle, access)
        found = _Found(compound.handle)
    elif detail == Delegation.NONE:
        await _check_return(compound, compound.handle, access)
        found = _Found(compound.handle)
    else:
        raise error_for(Status.RECLAIM_BAD)
    _check_may_open(compound, call)  # again, as finding the file may have taken long
    state = await _grant(compound, call, found, access, deny)
    compound.move_to(found.handle, state)
    return wire.OpenResults(
        state, found.directory, wire.POSIX_LOCKS, found.attributes_set, _decline(call.access)
    )


def _stake(deny: int) -> Stake:
    return Stake.DENIALS if deny else Stake.OPENS


def _check_may_open(compound: Compound, call: wire.OpenArguments) -> None:
    rival = Stake.OPENS if call.deny else Stake.DENIALS
    check_may_gain(compound, _stake(call.deny), rival, reclaim=call.claim[0] == Claim.PREVIOUS)


def _decline(access: int) -> tuple[int, Any]:
    if not access & ~BOTH:
        return Delegation.NONE, None
    why = _WHY_NO_DELEGATION.get(access & wire.WANT_MASK, NoDelegation.NOT_FOR_THIS_TYPE)
    return Delegation.NONE_BECAUSE, (why, None)


async def _grant(
    compound: Compound, call: wire.OpenArguments, found: _Found, access: int, deny: int
) -> StateId:
    """Shares are taken before truncating, so that an open that is refused destroys nothing."""
    client, holdings, handle = compound.client, compound.clients.holdings, found.handle
    file = compound.identity(handle)
    # The owner's own earlier open is no exception (section 18.16.3).
    if holdings.shares_conflict(file, access | (WRITING if found.to_truncate else 0), deny):
        is_reclaim = call.claim[0] == Claim.PREVIOUS
        raise error_for(Status.RECLAIM_CONFLICT if is_reclaim else Status.SHARE_DENIED)
    key = client, file, handle, call.owner.name
    opened = holdings.find_open(*key) or holdings.add_open(*key)
    opened.seems_gone = False
    old_state, old_shares = opened.id, (opened.access, opened.deny)
    holdings.set_shares(opened, opened.access | access, opened.deny | deny)
    state = opened.advance()
    client.stake = max(client.stake, _stake(deny))
    if found.to_truncate:
        compound.seen.clear()
        try:
            tree, who = compound.visitor.enter(handle, compound.request.who, to_change=True)
            await tree.setattr(who, handle, NewAttributes(size=0))
        except OSError:
            # Unless another request has closed it or opened it further meanwhile.
            if opened.id == state and state.other in client.states:
                opened.id = old_state
                holdings.set_shares(opened, *old_shares)
                if not opened.access:
                    holdings.remove(opened)
            raise
    return state


async def _check_permission(compound: Compound, handle: Handle, access: int) -> None:
    tree, who = compound.visitor.enter(handle, compound.request.who)
    allowed, attributes = await tree.access(who, handle)
    check_regular(attributes)
    if access & WRITING:
        compound.visitor.enter(handle, compound.request.who, to_change=True)
        if not allowed & Permission.MODIFY:
            raise error_for(Status.ACCES)
    # To run a program, a client has to read it.
    if access & READING and not allowed & (Permission.READ | Permission.EXECUTE):
        raise error_for(Status.ACCES)


async def _check_return(compound: Compound, handle: Handle, access: int) -> None:
    """Whoever had a file open may have it again, though its mode would now forbid that."""
    try:
        await _check_permission(compound, handle, access)
    except PermissionError:
        # The tree lets an owner read whatever the mode, and judges each write by itself.
        tree, who = compound.enter()
        await tree.read(who, handle, 0, memoryview(bytearray()))


async def _find_by_name(
    compound: Compound, name: bytes, access: int, create: tuple[int, Any] | None
) -> _Found:
    check_name(name)
    try:
        if create is None:
            return await _find_existing(compound, name, access)
        how, terms = create
        if how == CreateHow.UNCHECKED:
            new, mask = await new_attributes(compound, terms)
            return await _find_or_create(compound, name, access, new, mask)
        if how == CreateHow.GUARDED:
            new, mask = await new_attributes(compound, terms)
            node, directory = await _create(compound, name, CreateMode.GUARDED, new)
            return _Found(node.handle, directory, mask)
        return await _create_exclusively(compound, name, access, terms)
    except NotADirectoryError:
        tree, _ = compound.enter()
        if (await tree.getattr(compound.handle)).type is FileType.SYMLINK:
            raise error_for(Status.SYMLINK) from None
        raise


async def _find_existing(compound: Compound, name: bytes, access: int) -> _Found:
    tree, who = compound.enter()
    node = await tree.lookup(who, compound.handle, name)
    if node.attributes.type not in (FileType.REGULAR, FileType.DIRECTORY):
        # Linux goes on to open a FIFO or a device itself after this, but fails after WRONG_TYPE.
        raise error_for(Status.SYMLINK)
    await _check_permission(compound, node.handle, access)
    now = await tree.getattr(compound.handle)
    unchanged = Change(Version(now.size, now.mtime_ns, now.ctime_ns, now.revision), now)
    return _Found(node.handle, change_info(compound, unchanged))


async def _find_or_create(
    compound: Compound, name: bytes, access: int, new: NewAttributes, mask: int
) -> _Found:
    """Of an existing file's attributes, only a size of 0 is set."""
    for _ in range(_MAX_RACES):
        with suppress(FileNotFoundError):
            if new.size != 0:
                return await _find_existing(compound, name, access)
            found = await _find_existing(compound, name, access | WRITING)
            return found._replace(attributes_set=Attribute.SIZE.bit, to_truncate=True)
        with suppress(FileExistsError):
            node, directory = await _create(compound, name, CreateMode.GUARDED, new)
            return _Found(node.handle, directory, mask)
    raise error_for(Status.JUKEBOX)


async def _create_exclusively(
    compound: Compound, name: bytes, access: int, terms: bytes | wire.Exclusive
) -> _Found:
    if isinstance(terms, bytes):
        verifier, new, mask = terms, NewAttributes(), 0
    else:
        verifier, (new, mask) = terms.verifier, await new_attributes(compound, terms.attributes)
    if new.atime_ns is not None or new.mtime_ns is not None:
        raise error_for(Status.INVAL)
    node, directory = await _create(compound, name, CreateMode.EXCLUSIVE, new, verifier)
    if node.attributes.uid != compound.enter()[1].uid:
        # Anyone can read a verifier from the times, and present it as a retry.
        await _check_return(compound, node.handle, access)
    return _Found(node.handle, directory, mask | _VERIFIER_PLACES)


async def _create(
    compound: Compound, name: bytes, mode: CreateMode, new: NewAttributes, verifier: bytes = b""
) -> tuple[Node, ChangeInfo]:
    """The file's own mode does not bind its creator."""
    tree, who = compound.enter(to_change=True)
    compound.clients.holdings.check_room(compound.client)
    node, change = await tree.create(who, compound.handle, name, mode, new, verifier)
    compound.seen = {compound.handle: change.after, node.handle: node.attributes}
    return node, change_info(compound, change)


def _find_open(compound: Compound, state: StateId) -> Open:
    opened = find_state(compound, state, compound.handle, exactly=True)
    if not isinstance(opened, Open):
        raise error_for(Status.BAD_STATEID)
    return opened


@handles(ops.OPEN_DOWNGRADE)
async def _downgrade(compound: Compound, call: wire.DowngradeArguments) -> StateId:
    opened = _find_open(compound, call.state)
    access, deny = _shares(call.access, call.deny)
    if access & ~opened.access or deny & ~opened.deny:
        raise error_for(Status.INVAL)
    compound.clients.holdings.set_shares(opened, access, deny)
    compound.state = opened.advance()
    return compound.state


@handles(ops.CLOSE)
async def _close(compound: Compound, call: wire.CloseArguments) -> StateId:
    """The locks that were taken through the open end with it."""
    compound.clients.holdings.remove(_find_open(compound, call.state))
    compound.state = INVALID
    return INVALID

"""The operations that choose the current file."""

from typing import Any

from ....rpc.messages import AUTH_SYS
from ...errors import Status, error_for
from ...export import HANDLE_PREFIX_SIZE
from ...model import FileType, Handle
from ..wire import files
from ..wire import operations as ops
from .checks import check_name
from .compound import Compound, handles


def saved_handle(compound: Compound) -> Handle:
    if compound.saved is None:
        raise error_for(Status.NOFILEHANDLE)
    return compound.saved[0]


@handles(ops.PUTFH)
async def _put(compound: Compound, handle: Handle) -> None:
    """Whether the file exists is for the next operation to find, which looks at it anyway."""
    if len(handle) < HANDLE_PREFIX_SIZE:
        raise error_for(Status.BADHANDLE)
    try:
        compound.visitor.enter(handle, compound.request.who)
    except OSError:
        # A client that has lost an export may still unlock and close. All else enters by itself.
        if not any(each.handle == handle for each in compound.client.states.values()):
            raise
    compound.move_to(handle)


@handles(ops.PUTROOTFH)
@handles(ops.PUTPUBFH)
async def _put_root(compound: Compound, _: None) -> None:
    await _put(compound, compound.visitor.namespace.top)


@handles(ops.GETFH)
async def _get(compound: Compound, _: None) -> Handle:
    return compound.handle


@handles(ops.SAVEFH)
async def _save(compound: Compound, _: None) -> None:
    compound.saved = compound.handle, compound.state


@handles(ops.RESTOREFH)
async def _restore(compound: Compound, _: None) -> None:
    if compound.saved is None:
        raise error_for(Status.NOFILEHANDLE)
    compound.move_to(*compound.saved)


async def _in_tree(compound: Compound, name: bytes) -> Handle:
    tree, who = compound.enter()
    try:
        node = await tree.lookup(who, compound.handle, name)
    except NotADirectoryError:
        if (await tree.getattr(compound.handle)).type is FileType.SYMLINK:
            raise error_for(Status.SYMLINK) from None
        raise
    compound.seen[node.handle] = node.attributes
    return node.handle


async def _child(compound: Compound, name: bytes) -> Handle:
    directory = compound.handle
    check_name(name)
    crossing = (await compound.visitor.namespace.crossings(directory)).get(name)
    return (crossing and crossing.handle) or await _in_tree(compound, name)


async def _parent(compound: Compound) -> Handle:
    parent = await compound.visitor.namespace.above(compound.handle)
    return parent or await _in_tree(compound, b"..")


@handles(ops.LOOKUP)
async def _lookup(compound: Compound, name: bytes) -> None:
    compound.move_to(await _child(compound, name))


@handles(ops.LOOKUPP)
async def _lookup_parent(compound: Compound, _: None) -> None:
    compound.move_to(await _parent(compound))


def _flavors(compound: Compound) -> list[tuple[int, Any]]:
    compound.move_to(None)  # RFC 8881, section 2.6.3.1.1.8
    return [(AUTH_SYS, None)]


@handles(ops.SECINFO)
async def _security(compound: Compound, name: bytes) -> list[tuple[int, Any]]:
    await _child(compound, name)
    return _flavors(compound)


@handles(ops.SECINFO_NO_NAME)
async def _security_without_name(compound: Compound, style: int) -> list[tuple[int, Any]]:
    compound.enter()
    if style == files.ITS_PARENT:
        await _parent(compound)
    elif style != files.CURRENT_FILE:
        raise error_for(Status.INVAL)
    return _flavors(compound)

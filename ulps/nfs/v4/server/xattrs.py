"""The operations on extended attributes (RFC 8276, section 8.4)."""

from ....rpc.xdr import UNIT, padding
from ...errors import Status, error_for
from ...model import MAX_XATTR
from ..wire import files
from ..wire import operations as ops
from ..wire.basics import ChangeInfo
from .attributes import change_info
from .compound import Compound, handles

_LISTING_OVERHEAD = 16


@handles(ops.GETXATTR)
async def _get(compound: Compound, name: bytes) -> bytes:
    tree, who = compound.enter()
    return await tree.getxattr(who, compound.handle, name)


@handles(ops.SETXATTR)
async def _set(compound: Compound, call: files.SetXattrArguments) -> ChangeInfo:
    tree, who = compound.enter(to_change=True)
    if len(call.value) > MAX_XATTR:
        raise error_for(Status.XATTR2BIG)
    return change_info(
        compound, await tree.setxattr(who, compound.handle, call.name, call.value, call.mode)
    )


@handles(ops.REMOVEXATTR)
async def _remove(compound: Compound, name: bytes) -> ChangeInfo:
    tree, who = compound.enter(to_change=True)
    return change_info(compound, await tree.removexattr(who, compound.handle, name))


@handles(ops.LISTXATTRS)
async def _list(compound: Compound, call: files.ListXattrsArguments) -> files.XattrNames:
    """A cookie counts the names that have been listed."""
    tree, who = compound.enter()
    rest = sorted(await tree.listxattr(who, compound.handle))[call.cookie :]
    room = min(call.max_size, compound.room, files.MAX_LISTING) - _LISTING_OVERHEAD
    names = []
    for name in rest:
        room -= UNIT + len(name) + padding(len(name))
        if room < 0:
            break
        names.append(name)
    if not names and room < 0:
        raise error_for(Status.TOOSMALL if call.max_size <= compound.room else compound.too_big)
    return files.XattrNames(call.cookie + len(names), names, len(names) == len(rest))

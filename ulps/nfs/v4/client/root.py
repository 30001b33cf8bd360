"""Finds an export by walking the server's namespace (RFC 8881, section 7)."""

import functools
import os
from typing import NamedTuple

from ...client import Source
from ...errors import NfsError, Status, error_for
from ...model import MAX_TRANSFER, FileType, Handle, Limits, Permission
from ..wire import operations as ops
from ..wire.attributes import Attribute
from ..wire.basics import MAX_TEXT
from .attributes import Selection
from .lease import Lease
from .shapes import Shape

_FACTS = Selection(
    {
        Attribute.TYPE: None,
        Attribute.FSID: None,
        Attribute.SUPPATTR_EXCLCREAT: 0,
        Attribute.MAXREAD: 0,
        Attribute.MAXWRITE: 0,
        Attribute.MAXFILESIZE: 0,
        Attribute.MAXNAME: 0,
        Attribute.MAXLINK: Limits.max_links,
    }
)
_STEP = ops.LOOKUP, ops.GETFH, ops.GETATTR
_LOOKUP = Shape(ops.PUTFH, *_STEP)
_ACCESS = Shape(ops.PUTFH, ops.ACCESS)


class _Stop(NamedTuple):
    handle: Handle
    type: int
    fsid: tuple[int, int]
    exclusive_attributes: int
    max_read: int
    max_write: int
    max_file_size: int
    max_name: int
    max_links: int


class Root(NamedTuple):
    path: bytes
    handle: Handle
    limits: Limits
    exclusive_attributes: int
    """Those that an exclusive create can set."""
    dead_end: int | None
    """How many names of the path exist, if the next may be an export that version 4 lacks."""


@functools.cache
def _from_the_top(steps: int) -> Shape:
    return Shape(ops.PUTROOTFH, ops.GETFH, ops.GETATTR, afterwards=_STEP * steps)


async def find_root(lease: Lease, source: Source) -> Root:
    """The export is the last filesystem that the path enters before it ends, or meets a link."""
    names = [name for name in source.path.split(b"/") if name not in (b"", b".")]
    plain = next((at for at, n in enumerate(names) if n == b".." or len(n) > MAX_TEXT), len(names))
    try:
        stops, missing = await _walk(lease, names[:plain])
    except NfsError as error:
        if error.status != Status.WRONGSEC:
            raise
        message = (
            f"{source.host} wants Kerberos for {os.fsdecode(source.path)!r}; export it with sec=sys"
        )
        raise error_for(Status.ACCES, message) from None
    dead_end = None
    if missing:
        # A pseudo-filesystem is read-only, so a name missing from any other is just a new file's.
        _, _, access = await lease.call(lease.who, _ACCESS, stops[-1].handle, Permission.MODIFY)
        dead_end = None if access.allowed & Permission.MODIFY else len(stops) - 1
    depth = max(
        (at for at in range(1, len(stops)) if stops[at].fsid != stops[at - 1].fsid), default=0
    )
    last = stops[-1]
    limits = Limits(
        max_read=min(last.max_read or MAX_TRANSFER, lease.max_read),
        max_write=min(last.max_write or MAX_TRANSFER, lease.max_write),
        max_file_size=min(last.max_file_size or Limits.max_file_size, Limits.max_file_size),
        max_name=last.max_name or Limits.max_name,
        max_links=last.max_links,
    )
    path = b"/" + b"/".join(names[:depth])
    return Root(path, stops[depth].handle, limits, last.exclusive_attributes, dead_end)


async def _walk(lease: Lease, names: list[bytes]) -> tuple[list[_Stop], bool]:
    """The directories on the way, the top included, and whether a name was refused."""
    most = (lease.table.max_operations - 4) // len(_STEP) if lease.table else 0
    first = names[: min(most, 8)]
    arguments = [each for name in (None, *first) for each in (name, None, _FACTS.mask)]
    values = await lease.call(lease.who, _from_the_top(len(first)), *arguments)
    found = zip(values[2::3], values[3::3], strict=False)
    stops = [_Stop(handle, *_FACTS.read(facts)) for handle, facts in found]
    while len(stops) <= len(names) and stops[-1].type == FileType.DIRECTORY:
        name = names[len(stops) - 1]
        try:
            *_, handle, facts = await lease.call(
                lease.who, _LOOKUP, stops[-1].handle, name, None, _FACTS.mask
            )
        except NfsError as error:
            # PERM is Linux's answer to a client whose port is not reserved.
            if error.status in (Status.WRONGSEC, Status.PERM):
                raise
            return stops, True
        stops.append(_Stop(handle, *_FACTS.read(facts)))
    if len(stops) > 1 and stops[-1].type != FileType.DIRECTORY:
        stops.pop()
    return stops, False

"""Arguments and results of the operations on names, data and extended attributes."""

from typing import Annotated, Any, NamedTuple, TypeAlias

from rdma import Buffer

from ....rpc.xdr import (
    U32,
    U64,
    Array,
    Bool,
    Chain,
    Enumeration,
    Opaque,
    Payload,
    Union,
    Void,
)
from ...model import MAX_TRANSFER, MAX_XATTR, FileType, Stability, XattrMode
from .basics import Bitmap, ChangeInfo, DeviceNumber, Packed, StateId, Text, Verifier
from .sessions import MAX_CHOICES, RPCSEC_GSS

MAX_LISTING = 64 << 10
"""Bytes in one reply to READDIR or LISTXATTRS."""
CURRENT_FILE, ITS_PARENT = 0, 1
"""The styles of SECINFO_NO_NAME."""
DATA, HOLE = 0, 1
XATTR_READ, XATTR_WRITE, XATTR_LIST = 0x40, 0x80, 0x100
"""More bits for ACCESS (RFC 8276, section 8.5)."""

_Stability: TypeAlias = Annotated[Stability, Enumeration(Stability)]
XattrValue: TypeAlias = Annotated[bytes, Opaque(2 * MAX_XATTR)]
"""With room for one too long to draw XATTR2BIG."""


class AccessResults(NamedTuple):
    supported: U32
    allowed: U32


class CreateArguments(NamedTuple):
    what: Annotated[
        tuple[int, Any],
        Union(
            {
                FileType.SYMLINK: Text,
                FileType.BLOCK_DEVICE: DeviceNumber,
                FileType.CHARACTER_DEVICE: DeviceNumber,
            },
            default=Void,
        ),
    ]
    name: Text
    attributes: Packed


class CreateResults(NamedTuple):
    directory: ChangeInfo
    attributes_set: Bitmap


class RenameArguments(NamedTuple):
    old_name: Text
    new_name: Text


class RenameResults(NamedTuple):
    source: ChangeInfo
    destination: ChangeInfo


class ReaddirArguments(NamedTuple):
    cookie: U64
    verifier: Verifier
    max_names_size: U32
    max_size: U32
    wanted: Bitmap


class Entry(NamedTuple):
    cookie: U64
    name: Text
    attributes: Packed


class Listing(NamedTuple):
    verifier: Verifier
    entries: Annotated[list[Entry], Chain(Entry, MAX_LISTING // 24)]
    at_end: Bool


class GssMechanism(NamedTuple):
    oid: Text
    protection: U32
    service: U32


FLAVORS = Array(Union({RPCSEC_GSS: GssMechanism}, default=Void), MAX_CHOICES)


class SetattrArguments(NamedTuple):
    state: StateId
    attributes: Packed


class ReadArguments(NamedTuple):
    state: StateId
    offset: U64
    length: U32


class ReadResults(NamedTuple):
    at_end: Bool
    data: Annotated[Buffer, Payload(MAX_TRANSFER, copied=True)]


class WriteArguments(NamedTuple):
    state: StateId
    offset: U64
    stability: _Stability
    data: Annotated[memoryview, Payload(2 * MAX_TRANSFER, copied=False)]


class WriteResults(NamedTuple):
    length: U32
    stability: _Stability
    verifier: Verifier


class CommitArguments(NamedTuple):
    offset: U64
    length: U32


class Extent(NamedTuple):
    state: StateId
    offset: U64
    length: U64


class SeekArguments(NamedTuple):
    state: StateId
    offset: U64
    what: U32


class SeekResults(NamedTuple):
    at_end: Bool
    offset: U64


class NetworkAddress(NamedTuple):
    network: Text
    address: Text


class CopyArguments(NamedTuple):
    source: StateId
    destination: StateId
    source_offset: U64
    destination_offset: U64
    length: U64
    """0 reaches the source's end."""
    consecutive: Bool
    synchronous: Bool
    source_servers: Annotated[
        list[tuple[int, Any]], Array(Union({1: Text, 2: Text, 3: NetworkAddress}), MAX_CHOICES)
    ]


class CopyTerms(NamedTuple):
    consecutive: Bool
    synchronous: Bool


class CopyResults(NamedTuple):
    callback: Annotated[list[StateId], Array(StateId, 1)]
    length: U64
    stability: _Stability
    verifier: Verifier
    terms: CopyTerms


class SetXattrArguments(NamedTuple):
    mode: Annotated[XattrMode, Enumeration(XattrMode)]
    name: Text
    value: XattrValue


class ListXattrsArguments(NamedTuple):
    cookie: U64
    max_size: U32


class XattrNames(NamedTuple):
    cookie: U64
    names: Annotated[list[bytes], Array(Text, MAX_LISTING // 8)]
    at_end: Bool

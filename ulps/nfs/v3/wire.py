"""NFS version 3 on the wire (RFC 1813, sections 2.5 to 3.3)."""

import enum
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from rdma import Buffer

from ...rpc.codec import Codec
from ...rpc.messages import NOTHING, SMALL_REPLY, Procedure
from ...rpc.xdr import (
    U32,
    U64,
    Bool,
    Chain,
    Converted,
    Enumeration,
    FixedOpaque,
    Maybe,
    Opaque,
    Payload,
    Record,
    Union,
    Void,
    declaration_of,
)
from ..errors import Status
from ..model import (
    MAX_HANDLE,
    MAX_TRANSFER,
    NOW,
    Attributes,
    Change,
    CreateMode,
    Entry,
    FileType,
    NewAttributes,
    NewTime,
    Stability,
    Usage,
    Version,
    Written,
)

A = TypeVar("A")
R = TypeVar("R")

PROGRAM, VERSION = 100003, 3
MAX_PATH = 4096
"""For names too, so that one too long draws NAMETOOLONG."""
MAX_LISTING = 64 << 10
"""Bytes in one reply to READDIR or READDIRPLUS."""
MAX_ENTRIES = MAX_LISTING // 24

SECOND = 10**9
LAST_TIME = (1 << 32) * SECOND - 1


class TimeHow(enum.IntEnum):
    KEEP = 0
    SERVER = 1
    CLIENT = 2


def _split_time(ns: int) -> tuple[int, int]:
    return divmod(ns if 0 <= ns <= LAST_TIME else 0 if ns < 0 else LAST_TIME, SECOND)


def _combine_new_time(choice: tuple[int, int | None]) -> NewTime:
    return NOW if choice[0] == TimeHow.SERVER else choice[1]


def _split_new_time(time: NewTime) -> tuple[tuple[int, int | None]]:
    if time is NOW:
        return ((TimeHow.SERVER, None),)
    return ((TimeHow.KEEP if time is None else TimeHow.CLIENT, time),)


TIME = Converted(U32, U32, combine=lambda seconds, ns: seconds * SECOND + ns, split=_split_time)
NEW_TIME = Converted(
    Union({TimeHow.KEEP: Void, TimeHow.SERVER: Void, TimeHow.CLIENT: TIME}),
    combine=_combine_new_time,
    split=_split_new_time,
)
HANDLE = Opaque(MAX_HANDLE)
TEXT = Opaque(MAX_PATH)
VERIFIER = FixedOpaque(8)
ATTRIBUTES = Record(
    Attributes,
    type=Enumeration(FileType),
    # Some servers send the type bits too.
    mode=Converted(U32, combine=lambda mode: mode & 0o7777, split=lambda mode: (mode,)),
    nlink=U32,
    uid=U32,
    gid=U32,
    size=U64,
    used=U64,
    major=U32,
    minor=U32,
    fsid=U64,
    fileid=U64,
    atime_ns=TIME,
    mtime_ns=TIME,
    ctime_ns=TIME,
)
NEW_ATTRIBUTES = Record(
    NewAttributes,
    mode=Maybe(U32),
    uid=Maybe(U32),
    gid=Maybe(U32),
    size=Maybe(U64),
    atime_ns=NEW_TIME,
    mtime_ns=NEW_TIME,
)
POST_ATTRIBUTES = Maybe(ATTRIBUTES)
CHANGE = Record(
    Change,
    before=Maybe(Record(Version, size=U64, mtime_ns=TIME, ctime_ns=TIME)),
    after=POST_ATTRIBUTES,
)
ENTRY = Record(Entry, fileid=U64, name=TEXT, cookie=U64)
ENTRY_PLUS = Record(Entry, **ENTRY.fields, attributes=POST_ATTRIBUTES, handle=Maybe(HANDLE))
WRITTEN = Record(
    Written, change=CHANGE, length=U32, stability=Enumeration(Stability), verifier=VERIFIER
)

WireHandle: TypeAlias = Annotated[bytes, HANDLE]
Text: TypeAlias = Annotated[bytes, TEXT]
Verifier: TypeAlias = Annotated[bytes, VERIFIER]
PostAttributes: TypeAlias = Annotated[Attributes | None, POST_ATTRIBUTES]
WireChange: TypeAlias = Annotated[Change, CHANGE]
WireNewAttributes: TypeAlias = Annotated[NewAttributes, NEW_ATTRIBUTES]


class Place(NamedTuple):
    directory: WireHandle
    name: Text


class SetattrArguments(NamedTuple):
    handle: WireHandle
    new: WireNewAttributes
    if_ctime_ns: Annotated[int | None, Maybe(TIME)]


class LookupResults(NamedTuple):
    handle: WireHandle
    attributes: PostAttributes
    directory: PostAttributes


class AccessArguments(NamedTuple):
    handle: WireHandle
    wanted: U32


class AccessResults(NamedTuple):
    attributes: PostAttributes
    allowed: U32


class ReadlinkResults(NamedTuple):
    attributes: PostAttributes
    target: Annotated[bytes, Payload(MAX_PATH, copied=True)]


class Range(NamedTuple):
    handle: WireHandle
    offset: U64
    length: U32


class ReadResults(NamedTuple):
    attributes: PostAttributes
    length: U32
    at_end: Bool
    data: Annotated[Buffer, Payload(MAX_TRANSFER, copied=True)]


class WriteArguments(NamedTuple):
    handle: WireHandle
    offset: U64
    length: U32
    stability: Annotated[Stability, Enumeration(Stability)]
    data: Annotated[memoryview, Payload(MAX_TRANSFER, copied=False)]


class CreateArguments(NamedTuple):
    place: Place
    how: Annotated[
        tuple[int, NewAttributes | bytes],
        Union(
            {
                CreateMode.UNCHECKED: NEW_ATTRIBUTES,
                CreateMode.GUARDED: NEW_ATTRIBUTES,
                CreateMode.EXCLUSIVE: VERIFIER,
            }
        ),
    ]


class Created(NamedTuple):
    handle: Annotated[bytes | None, Maybe(HANDLE)]
    attributes: PostAttributes
    directory: WireChange


class MkdirArguments(NamedTuple):
    place: Place
    new: WireNewAttributes


class SymlinkArguments(NamedTuple):
    place: Place
    new: WireNewAttributes
    target: Text


class NewDevice(NamedTuple):
    new: WireNewAttributes
    major: U32
    minor: U32


class MknodArguments(NamedTuple):
    place: Place
    what: Annotated[
        tuple[int, NewDevice | NewAttributes | None],
        Union(
            {
                FileType.BLOCK_DEVICE: NewDevice,
                FileType.CHARACTER_DEVICE: NewDevice,
                FileType.SOCKET: NEW_ATTRIBUTES,
                FileType.FIFO: NEW_ATTRIBUTES,
            },
            default=Void,
        ),
    ]


class RenameArguments(NamedTuple):
    source: Place
    destination: Place


class RenameResults(NamedTuple):
    source: WireChange
    destination: WireChange


class LinkArguments(NamedTuple):
    handle: WireHandle
    place: Place


class LinkResults(NamedTuple):
    attributes: PostAttributes
    directory: WireChange


class ReaddirArguments(NamedTuple):
    directory: WireHandle
    cookie: U64
    verifier: Verifier
    max_size: U32


class ReaddirplusArguments(NamedTuple):
    directory: WireHandle
    cookie: U64
    verifier: Verifier
    names_size: U32
    max_size: U32


class Listing(NamedTuple):
    directory: Attributes | None
    verifier: bytes
    entries: list[Entry]
    at_end: bool


def _listing_of(entry: Record) -> Codec[Listing]:
    entries = Chain(entry, MAX_ENTRIES)
    return Codec(
        Record(Listing, directory=POST_ATTRIBUTES, verifier=VERIFIER, entries=entries, at_end=Bool)
    )


class FsstatResults(NamedTuple):
    attributes: PostAttributes
    usage: Annotated[Usage, Record(Usage, **dict.fromkeys(Usage._fields, U64))]
    constant_for: U32


class Property(enum.IntFlag):
    LINKS = 0x01
    SYMLINKS = 0x02
    HOMOGENEOUS = 0x08
    CAN_SET_TIME = 0x10


class FsinfoResults(NamedTuple):
    attributes: PostAttributes
    max_read: U32
    preferred_read: U32
    read_multiple: U32
    max_write: U32
    preferred_write: U32
    write_multiple: U32
    preferred_listing: U32
    max_file_size: U64
    time_granularity_ns: Annotated[int, TIME]
    properties: U32


class PathconfResults(NamedTuple):
    attributes: PostAttributes
    max_links: U32
    max_name: U32
    refuses_long_names: Bool
    chown_restricted: Bool
    case_insensitive: Bool
    case_preserving: Bool


class CommitResults(NamedTuple):
    change: WireChange
    verifier: Verifier


Reply: TypeAlias = tuple[int, R]
"""A status, and the results. They are of another type unless the status is OK."""

EMPTY_FAILURES: dict[Procedure[Any, Any], object] = {}
"""For each procedure, the results of a failure that tell nothing further."""

_NOTHING_MORE = (Void, None)
_WITH_ATTRIBUTES = (POST_ATTRIBUTES, None)
_WITH_CHANGE = (CHANGE, Change())


def _procedure(
    number: int,
    arguments: Codec[A],
    results: Codec[R],
    failure: tuple[Any, object],
    *,
    reply_size: int = SMALL_REPLY,
    idempotent: bool = True,
    overwrites: bool = False,
) -> Procedure[A, Reply[R]]:
    declared, empty = failure
    reply: Codec[Reply[R]] = Codec(
        Union({Status.OK: results.declaration}, default=declaration_of(declared))
    )
    procedure = Procedure(
        PROGRAM, VERSION, number, arguments, reply, reply_size, idempotent, overwrites
    )
    EMPTY_FAILURES[procedure] = empty
    return procedure


_HANDLE: Codec[bytes] = Codec(HANDLE)
_ATTRIBUTES: Codec[Attributes] = Codec(ATTRIBUTES)
_CHANGE: Codec[Change] = Codec(CHANGE)
_WRITTEN: Codec[Written] = Codec(WRITTEN)
_CREATED = Codec(Created)
_PLACE = Codec(Place)
_LONG_LISTING = MAX_LISTING + SMALL_REPLY

NULL = Procedure(PROGRAM, VERSION, 0, NOTHING, NOTHING)
GETATTR = _procedure(1, _HANDLE, _ATTRIBUTES, _NOTHING_MORE)
SETATTR = _procedure(2, Codec(SetattrArguments), _CHANGE, _WITH_CHANGE, idempotent=False)
LOOKUP = _procedure(3, _PLACE, Codec(LookupResults), _WITH_ATTRIBUTES)
ACCESS = _procedure(4, Codec(AccessArguments), Codec(AccessResults), _WITH_ATTRIBUTES)
READLINK = _procedure(
    5, _HANDLE, Codec(ReadlinkResults), _WITH_ATTRIBUTES, reply_size=MAX_PATH + SMALL_REPLY
)
READ = _procedure(6, Codec(Range), Codec(ReadResults), _WITH_ATTRIBUTES)
WRITE = _procedure(7, Codec(WriteArguments), _WRITTEN, _WITH_CHANGE, overwrites=True)
CREATE = _procedure(8, Codec(CreateArguments), _CREATED, _WITH_CHANGE, idempotent=False)
MKDIR = _procedure(9, Codec(MkdirArguments), _CREATED, _WITH_CHANGE, idempotent=False)
SYMLINK = _procedure(10, Codec(SymlinkArguments), _CREATED, _WITH_CHANGE, idempotent=False)
MKNOD = _procedure(11, Codec(MknodArguments), _CREATED, _WITH_CHANGE, idempotent=False)
REMOVE = _procedure(12, _PLACE, _CHANGE, _WITH_CHANGE, idempotent=False)
RMDIR = _procedure(13, _PLACE, _CHANGE, _WITH_CHANGE, idempotent=False)
RENAME = _procedure(
    14,
    Codec(RenameArguments),
    Codec(RenameResults),
    (RenameResults, RenameResults(Change(), Change())),
    idempotent=False,
)
LINK = _procedure(
    15,
    Codec(LinkArguments),
    Codec(LinkResults),
    (LinkResults, LinkResults(None, Change())),
    idempotent=False,
)
READDIR = _procedure(
    16, Codec(ReaddirArguments), _listing_of(ENTRY), _WITH_ATTRIBUTES, reply_size=_LONG_LISTING
)
READDIRPLUS = _procedure(
    17,
    Codec(ReaddirplusArguments),
    _listing_of(ENTRY_PLUS),
    _WITH_ATTRIBUTES,
    reply_size=_LONG_LISTING,
)
FSSTAT = _procedure(18, _HANDLE, Codec(FsstatResults), _WITH_ATTRIBUTES)
FSINFO = _procedure(19, _HANDLE, Codec(FsinfoResults), _WITH_ATTRIBUTES)
PATHCONF = _procedure(20, _HANDLE, Codec(PathconfResults), _WITH_ATTRIBUTES)
COMMIT = _procedure(21, Codec(Range), Codec(CommitResults), _WITH_CHANGE)

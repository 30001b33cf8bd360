"""File attributes: a bitmap, then the value of each one that it names (RFC 8881, section 5)."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

from construct import Int64sb

from ....rpc.codec import Codec, XdrError
from ....rpc.xdr import U32, U64, Bool, Converted, Union, Void
from .basics import SECOND, Bitmap, DeviceNumber, FileHandle, Packed, Text, Time

SERVER_TIME, CLIENT_TIME = 0, 1
USES_BEFORE_COMPILING = 64

_NANOSECONDS = Converted(
    Int64sb,
    U32,
    combine=lambda seconds, ns: seconds * SECOND + (ns if ns < SECOND else SECOND - 1),
    split=lambda ns: divmod(ns, SECOND),
)
_NEW_TIME = Union({SERVER_TIME: Void, CLIENT_TIME: Time})
_PAIR = Converted(U64, U64, combine=lambda *pair: pair, split=tuple)


class Attribute(enum.Enum):
    """Those that either of our ends uses, in the order of their numbers."""

    SUPPORTED_ATTRS = 0, Bitmap
    TYPE = 1, U32
    FH_EXPIRE_TYPE = 2, U32
    CHANGE = 3, U64
    SIZE = 4, U64
    LINK_SUPPORT = 5, Bool
    SYMLINK_SUPPORT = 6, Bool
    NAMED_ATTR = 7, Bool
    FSID = 8, _PAIR
    UNIQUE_HANDLES = 9, Bool
    LEASE_TIME = 10, U32
    RDATTR_ERROR = 11, U32
    ACLSUPPORT = 13, U32
    CANSETTIME = 15, Bool
    CASE_INSENSITIVE = 16, Bool
    CASE_PRESERVING = 17, Bool
    CHOWN_RESTRICTED = 18, Bool
    FILEHANDLE = 19, FileHandle
    FILEID = 20, U64
    FILES_AVAIL = 21, U64
    FILES_FREE = 22, U64
    FILES_TOTAL = 23, U64
    HOMOGENEOUS = 26, Bool
    MAXFILESIZE = 27, U64
    MAXLINK = 28, U32
    MAXNAME = 29, U32
    MAXREAD = 30, U64
    MAXWRITE = 31, U64
    MODE = 33, U32
    NO_TRUNC = 34, Bool
    NUMLINKS = 35, U32
    OWNER = 36, Text
    OWNER_GROUP = 37, Text
    RAWDEV = 41, DeviceNumber
    SPACE_AVAIL = 42, U64
    SPACE_FREE = 43, U64
    SPACE_TOTAL = 44, U64
    SPACE_USED = 45, U64
    TIME_ACCESS = 47, _NANOSECONDS
    TIME_ACCESS_SET = 48, _NEW_TIME
    TIME_DELTA = 51, _NANOSECONDS
    TIME_METADATA = 52, _NANOSECONDS
    TIME_MODIFY = 53, _NANOSECONDS
    TIME_MODIFY_SET = 54, _NEW_TIME
    MOUNTED_ON_FILEID = 55, U64
    SUPPATTR_EXCLCREAT = 75, Bitmap
    CHANGE_ATTR_TYPE = 79, U32
    XATTR_SUPPORT = 82, Bool

    __hash__ = object.__hash__  # an enum's own runs in Python

    def __init__(self, number: int, declaration: Any) -> None:
        self.bit = 1 << number
        self.declaration = declaration


def mask_of(*attributes: Attribute) -> int:
    return sum(attribute.bit for attribute in set(attributes))


KNOWN = mask_of(*Attribute)


@functools.lru_cache(maxsize=256)
def named_by(mask: int) -> tuple[Attribute, ...]:
    return tuple(attribute for attribute in Attribute if mask & attribute.bit)


def _codec_of(*attributes: Attribute) -> Codec[Sequence[Any]]:
    parts = [attribute.declaration for attribute in attributes]
    return Codec(Converted(*parts, combine=lambda *values: values, split=tuple))


_SINGLE = {attribute: _codec_of(attribute) for attribute in Attribute}


class _MaskCodec:
    """A peer chooses the mask, so one gets a codec of its own only when that has paid off."""

    def __init__(self, mask: int) -> None:
        if mask & ~KNOWN:
            raise XdrError("an attribute is unknown, and so is its length")
        self._attributes = named_by(mask)
        self._uses = 0

    def _count_use(self) -> None:
        self._uses += 1
        if self._uses == USES_BEFORE_COMPILING:
            whole = _codec_of(*self._attributes)
            vars(self).update(to_bytes=whole.to_bytes, decode=whole.decode)

    def to_bytes(self, values: Sequence[Any]) -> bytes:
        self._count_use()
        pairs = zip(self._attributes, values, strict=True)
        return b"".join([_SINGLE[attribute].to_bytes((value,)) for attribute, value in pairs])

    def decode(self, view: memoryview) -> tuple[Sequence[Any], int]:
        self._count_use()
        values, at = [], 0
        for attribute in self._attributes:
            (value,), at = _SINGLE[attribute].decode(view, at)
            values.append(value)
        return tuple(values), at


_codec = functools.lru_cache(maxsize=256)(_MaskCodec)


def pack(mask: int, values: Sequence[Any]) -> Packed:
    """`values` are in the order of `named_by(mask)`."""
    return Packed(mask, _codec(mask).to_bytes(values) if mask else b"")


def unpack(packed: Packed) -> Sequence[Any]:
    """The values, in the order of `named_by(packed.mask)`. Raises `XdrError`."""
    values, end = _codec(packed.mask).decode(memoryview(packed.values)) if packed.mask else ((), 0)
    if end != len(packed.values):
        raise XdrError("bytes follow the last attribute")
    return values

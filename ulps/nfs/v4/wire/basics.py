"""The types that many operations share (RFC 8881, section 3)."""

import functools
from typing import Annotated, NamedTuple, TypeAlias

from construct import Int64sb

from ....rpc.xdr import U32, U64, Array, Bool, Converted, FixedOpaque, Opaque

MAX_TEXT = 4096
"""For names too, so that one too long draws NAMETOOLONG."""
MAX_ATTRIBUTE_BYTES = 16 << 10
MAX_BITMAP_WORDS = 8
SECOND = 10**9
TO_THE_END = (1 << 64) - 1
"""As the length of a range."""


def _combine_words(words: list[int]) -> int:
    bits = 0
    for word in reversed(words):
        bits = bits << 32 | word
    return bits


@functools.lru_cache(maxsize=256)
def _split_words(bits: int) -> tuple[list[int]]:
    return ([bits >> shift & 0xFFFFFFFF for shift in range(0, bits.bit_length(), 32)],)


Bitmap: TypeAlias = Annotated[
    int, Converted(Array(U32, MAX_BITMAP_WORDS), combine=_combine_words, split=_split_words)
]
Text: TypeAlias = Annotated[bytes, Opaque(MAX_TEXT)]
Identity: TypeAlias = Annotated[bytes, Opaque(1024)]
FileHandle: TypeAlias = Annotated[bytes, Opaque(128)]
Verifier: TypeAlias = Annotated[bytes, FixedOpaque(8)]


class Time(NamedTuple):
    seconds: Annotated[int, Int64sb]
    nanoseconds: U32


class StateId(NamedTuple):
    sequence: U32
    """0 stands for the latest."""
    other: Annotated[bytes, FixedOpaque(12)]


# Section 8.2.3.
ANONYMOUS = StateId(0, bytes(12))
BYPASS = StateId(0xFFFFFFFF, b"\xff" * 12)
CURRENT = StateId(1, bytes(12))
INVALID = StateId(0xFFFFFFFF, bytes(12))


class Packed(NamedTuple):
    """Attributes, which `attributes.unpack` reads."""

    mask: Bitmap
    values: Annotated[bytes, Opaque(MAX_ATTRIBUTE_BYTES)]


class ChangeInfo(NamedTuple):
    atomic: Bool
    before: U64
    after: U64


class Owner(NamedTuple):
    """Of an open or of locks."""

    client_id: U64
    name: Identity


class DeviceNumber(NamedTuple):
    major: U32
    minor: U32

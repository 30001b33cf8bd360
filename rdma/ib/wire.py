"""Transport headers and opcodes (InfiniBand Architecture, volume 1, chapter 9)."""

import enum
from typing import Annotated, NamedTuple, TypeAlias

from construct import BitsInteger, Flag, Int8ub, Int16ub, Int24ub, Int32ub, Int64ub, Padding

from ..layout import Layout

PSN_SPACE = 1 << 24
PSN_MASK = PSN_SPACE - 1
DEFAULT_PARTITION = 0xFFFF
MTUS = (256, 512, 1024, 2048, 4096)

_U32: TypeAlias = Annotated[int, Int32ub]
_U64: TypeAlias = Annotated[int, Int64ub]


class BaseHeader(NamedTuple):
    """BTH, section 9.2."""

    opcode: Annotated[int, Int8ub]
    solicited: Annotated[bool, Flag]
    migrated: Annotated[bool, Flag]
    padding: Annotated[int, BitsInteger(2)]
    version: Annotated[int, BitsInteger(4)]
    partition: Annotated[int, Int16ub]
    queue_pair: Annotated[int, Padding(8), Int24ub]
    wants_ack: Annotated[bool, Flag, Padding(7)]
    psn: Annotated[int, Int24ub]


class DatagramHeader(NamedTuple):
    """DETH, section 9.3.2."""

    queue_key: _U32
    source: Annotated[int, Padding(8), Int24ub]


class RdmaHeader(NamedTuple):
    """RETH, section 9.3.3."""

    address: _U64
    key: _U32
    length: _U32


class AtomicHeader(NamedTuple):
    """AtomicETH, section 9.3.4."""

    address: _U64
    key: _U32
    operand: _U64
    expected: _U64


class AckHeader(NamedTuple):
    """AETH, section 9.3.5."""

    kind: Annotated[int, Padding(1), BitsInteger(2)]
    detail: Annotated[int, BitsInteger(5)]
    messages: Annotated[int, Int24ub]


class AtomicAckHeader(NamedTuple):
    original: _U64


class Word(NamedTuple):
    """Immediate data, or the key of a Send with Invalidate."""

    value: _U32


BTH = Layout(BaseHeader)
DETH = Layout(DatagramHeader)
RETH = Layout(RdmaHeader)
ATOMIC_ETH = Layout(AtomicHeader)
AETH = Layout(AckHeader)
ATOMIC_ACK_ETH = Layout(AtomicAckHeader)
WORD = Layout(Word)

# An opcode is a service and an operation. Plain integers, as they are on the per-packet path.
RC, UC, UD = 0x00, 0x20, 0x60
SERVICE_MASK, OPERATION_MASK = 0xE0, 0x1F

SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_LAST_IMMEDIATE = 0x00, 0x01, 0x02, 0x03
SEND_ONLY, SEND_ONLY_IMMEDIATE = 0x04, 0x05
WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_LAST_IMMEDIATE = 0x06, 0x07, 0x08, 0x09
WRITE_ONLY, WRITE_ONLY_IMMEDIATE = 0x0A, 0x0B
READ_REQUEST = 0x0C
RESPONSE_FIRST, RESPONSE_MIDDLE, RESPONSE_LAST, RESPONSE_ONLY = 0x0D, 0x0E, 0x0F, 0x10
ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, COMPARE_SWAP, FETCH_ADD = 0x11, 0x12, 0x13, 0x14
SEND_LAST_INVALIDATE, SEND_ONLY_INVALIDATE = 0x16, 0x17

ACK, RNR_NAK, NAK = 0, 1, 3
NO_CREDITS = 0x1F


class NakCode(enum.IntEnum):
    SEQUENCE_ERROR = 0
    INVALID_REQUEST = 1
    ACCESS_ERROR = 2
    OPERATIONAL_ERROR = 3


class Shape(NamedTuple):
    """The operations of a message's packets, by their place in it."""

    first: int
    middle: int
    last: int
    only: int


SEND = Shape(SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_ONLY)
SEND_IMMEDIATE = SEND._replace(last=SEND_LAST_IMMEDIATE, only=SEND_ONLY_IMMEDIATE)
SEND_INVALIDATE = SEND._replace(last=SEND_LAST_INVALIDATE, only=SEND_ONLY_INVALIDATE)
WRITE = Shape(WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_ONLY)
WRITE_IMMEDIATE = WRITE._replace(last=WRITE_LAST_IMMEDIATE, only=WRITE_ONLY_IMMEDIATE)
RESPONSE = Shape(RESPONSE_FIRST, RESPONSE_MIDDLE, RESPONSE_LAST, RESPONSE_ONLY)

_UNRELIABLE_SIZES = {
    **dict.fromkeys([*SEND, WRITE_MIDDLE, WRITE_LAST], 0),
    **dict.fromkeys([SEND_LAST_IMMEDIATE, SEND_ONLY_IMMEDIATE, WRITE_LAST_IMMEDIATE], WORD.size),
    **dict.fromkeys([WRITE_FIRST, WRITE_ONLY], RETH.size),
    WRITE_ONLY_IMMEDIATE: RETH.size + WORD.size,
}
HEADER_SIZES = {
    **_UNRELIABLE_SIZES,
    **dict.fromkeys([SEND_LAST_INVALIDATE, SEND_ONLY_INVALIDATE], WORD.size),
    **dict.fromkeys([RESPONSE_FIRST, RESPONSE_LAST, RESPONSE_ONLY, ACKNOWLEDGE], AETH.size),
    **dict.fromkeys([COMPARE_SWAP, FETCH_ADD], ATOMIC_ETH.size),
    READ_REQUEST: RETH.size,
    RESPONSE_MIDDLE: 0,
    ATOMIC_ACKNOWLEDGE: AETH.size + ATOMIC_ACK_ETH.size,
    **{UC | operation: size for operation, size in _UNRELIABLE_SIZES.items()},
    UD | SEND_ONLY: DETH.size,
    UD | SEND_ONLY_IMMEDIATE: DETH.size + WORD.size,
}
"""The bytes between the base header and the payload, for each opcode that we know."""
MIDDLES = frozenset(
    [SEND_MIDDLE, WRITE_MIDDLE, RESPONSE_MIDDLE, UC | SEND_MIDDLE, UC | WRITE_MIDDLE]
)


def psn_distance(start: int, end: int) -> int:
    """How far `end` is ahead of `start`; negative if behind."""
    return (end - start + PSN_SPACE // 2 & PSN_MASK) - PSN_SPACE // 2


def packet_count(length: int, mtu: int) -> int:
    return -(-length // mtu) or 1


def rnr_seconds(timer: int) -> float:
    """Section 9.7.5.2.8: every second step doubles it, and 0 is the longest."""
    timer = timer or 32
    return 1e-5 * (1 << timer // 2) * (1.5 if timer % 2 and timer > 1 else 1)

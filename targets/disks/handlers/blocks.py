"""Commands that read, write and compare blocks (SBC-3, section 5)."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from construct import BitsInteger, Int8ub, Int16ub, Int32ub, Padding

from rdma import Buffer
from rdma.layout import Layout
from ulps.scsi.commands import BLOCKS_16, FUA, Opcode
from ulps.scsi.status import Reason, SenseKey

from ..refusals import CheckConditionError, invalid_field
from ..table import Group, Request, Turn
from ..unit import Access

COMMANDS = Group()
MAX_COMPARE_AND_WRITE = 255

# The usage of the address, length and group number, by the size of the CDB.
RANGE_10 = "ffffffff 1f ffff"
RANGE_12 = "ffffffff ffffffff 1f"
RANGE_16 = "ffffffffffffffff ffffffff 1f"

_BYTE_CHECK = 0x06
_COMPARE_ALL, _COMPARE_WITH_ONE_BLOCK = 0x02, 0x06


class _Blocks6(NamedTuple):
    address: Annotated[int, Padding(11), BitsInteger(21)]
    blocks: Annotated[int, Int8ub]


class _Blocks10(NamedTuple):
    opcode: Annotated[int, Int8ub]
    flags: Annotated[int, Int8ub]
    address: Annotated[int, Int32ub, Padding(8)]
    blocks: Annotated[int, Int16ub]


class _Blocks12(NamedTuple):
    opcode: Annotated[int, Int8ub]
    flags: Annotated[int, Int8ub]
    address: Annotated[int, Int32ub]
    blocks: Annotated[int, Int32ub]


_BLOCKS_6 = Layout(_Blocks6)


def _parse_6(cdb: bytes) -> tuple[int, int, int, int]:
    address, blocks = _BLOCKS_6.parse(cdb)
    return cdb[0], 0, address, blocks or 256


# The parser and the place of the length field, by the top three bits of the operation code.
_FORMS: dict[int, tuple[Callable[[bytes], tuple[int, int, int, int]], int]] = {
    0: (_parse_6, 4),
    1: (Layout(_Blocks10).parse, 7),
    2: (Layout(_Blocks10).parse, 7),
    4: (BLOCKS_16.parse, 10),
    5: (Layout(_Blocks12).parse, 6),
}


def named_range(
    request: Request, max_blocks: int, zero_is_rest: bool = False
) -> tuple[int, int, int]:
    """The flags of the CDB, and the offset and length in bytes of its range."""
    parse, length_field = _FORMS[request.cdb[0] >> 5]
    _, flags, address, blocks = parse(request.cdb)
    if zero_is_rest and not blocks:
        blocks = max(request.unit.blocks - address, 1)
    offset, length = request.unit.locate(address, blocks)
    if blocks > max_blocks:
        raise invalid_field(length_field)
    return flags, offset, length


def exact_data(request: Request, length: int) -> memoryview:
    """For commands whose data would be misread if it had another length."""
    request.wanted = length
    if len(request.data) != length:
        raise invalid_field(_FORMS[request.cdb[0] >> 5][1])
    return request.data


def _whole_blocks(request: Request, length: int) -> memoryview:
    """A short data-out is not an error, but a residual (RFC 7143, section 11.4.5.1)."""
    request.wanted = length
    data = request.data
    if len(data) == length:
        return data
    return data[: min(length, len(data) - len(data) % request.unit.block_size)]


def _compare(found: bytearray, expected: Buffer) -> None:
    if found != expected:
        difference = int.from_bytes(found) ^ int.from_bytes(expected)
        first = len(found) - (difference.bit_length() + 7) // 8
        raise CheckConditionError(SenseKey.MISCOMPARE, Reason.MISCOMPARE_DURING_VERIFY, first)


@COMMANDS.add(Opcode.READ_6, "1fffff ff", Access.READ)
@COMMANDS.add(Opcode.READ_10, "1a" + RANGE_10, Access.READ)
@COMMANDS.add(Opcode.READ_12, "1a" + RANGE_12, Access.READ)
@COMMANDS.add(Opcode.READ_16, "1a" + RANGE_16, Access.READ)
async def read(request: Request) -> Buffer | None:
    unit = request.unit
    flags, offset, length = named_range(request, unit.max_transfer_blocks)
    if not length:
        return None
    if flags & FUA and not unit.read_only:
        await unit.medium.flush()
    buffer = request.borrow(length)
    await unit.medium.read(offset, buffer)
    return buffer


@COMMANDS.add(Opcode.WRITE_6, "1fffff ff", Access.WRITE)
@COMMANDS.add(Opcode.WRITE_10, "1a" + RANGE_10, Access.WRITE)
@COMMANDS.add(Opcode.WRITE_12, "1a" + RANGE_12, Access.WRITE)
@COMMANDS.add(Opcode.WRITE_16, "1a" + RANGE_16, Access.WRITE)
async def write(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, unit.max_transfer_blocks)
    if data := _whole_blocks(request, length):
        await unit.medium.write(offset, data)
        await unit.settle(flags & FUA)


@COMMANDS.add(Opcode.SYNCHRONIZE_CACHE_10, "06" + RANGE_10, Access.CONTROL)
@COMMANDS.add(Opcode.SYNCHRONIZE_CACHE_16, "06" + RANGE_16, Access.CONTROL)
async def synchronize_cache(request: Request) -> None:
    """Flushes the whole disk, and waits for that even with IMMED, so that a failure is seen."""
    named_range(request, request.unit.blocks)
    if not request.unit.read_only:
        await request.unit.medium.flush()


@COMMANDS.add(Opcode.PRE_FETCH_10, "02" + RANGE_10, Access.READ)
@COMMANDS.add(Opcode.PRE_FETCH_16, "02" + RANGE_16, Access.READ)
async def pre_fetch(request: Request) -> None:
    """GOOD, unlike CONDITION MET, does not claim that the blocks are now cached."""
    named_range(request, request.unit.blocks)


@COMMANDS.add(Opcode.VERIFY_10, "16" + RANGE_10, Access.READ)
@COMMANDS.add(Opcode.VERIFY_12, "16" + RANGE_12, Access.READ)
@COMMANDS.add(Opcode.VERIFY_16, "16" + RANGE_16, Access.READ)
async def verify(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, unit.max_transfer_blocks)
    check = flags & _BYTE_CHECK
    if check not in (0, _COMPARE_ALL, _COMPARE_WITH_ONE_BLOCK):
        raise invalid_field(1)
    found = await unit.medium.fetch(offset, length)
    if check == _COMPARE_ALL:
        _compare(found, exact_data(request, length))
    elif check and length:
        _compare(found, bytes(exact_data(request, unit.block_size)) * (length // unit.block_size))


@COMMANDS.add(Opcode.WRITE_AND_VERIFY_10, "12" + RANGE_10, Access.WRITE, turn=Turn.ALONE)
@COMMANDS.add(Opcode.WRITE_AND_VERIFY_12, "12" + RANGE_12, Access.WRITE, turn=Turn.ALONE)
@COMMANDS.add(Opcode.WRITE_AND_VERIFY_16, "12" + RANGE_16, Access.WRITE, turn=Turn.ALONE)
async def write_and_verify(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, unit.max_transfer_blocks)
    if data := _whole_blocks(request, length):
        await unit.medium.write(offset, data)
        await unit.medium.flush()
        found = await unit.medium.fetch(offset, len(data))
        if flags & _COMPARE_ALL:
            _compare(found, data)


@COMMANDS.add(Opcode.ORWRITE_16, "1a" + RANGE_16, Access.WRITE, turn=Turn.ALONE)
async def or_write(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, unit.max_transfer_blocks)
    if data := _whole_blocks(request, length):
        merged = int.from_bytes(await unit.medium.fetch(offset, len(data))) | int.from_bytes(data)
        await unit.medium.write(offset, memoryview(merged.to_bytes(len(data))))
        await unit.settle(flags & FUA)


@COMMANDS.add(
    Opcode.COMPARE_AND_WRITE, "1a ffffffffffffffff 000000ff 1f", Access.WRITE, turn=Turn.ALONE
)
async def compare_and_write(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, MAX_COMPARE_AND_WRITE)
    if data := exact_data(request, 2 * length):
        _compare(await unit.medium.fetch(offset, length), data[:length])
        await unit.medium.write(offset, data[length:])
        await unit.settle(flags & FUA)

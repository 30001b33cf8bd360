"""Commands that free, fill and map ranges of blocks (SBC-3, section 4.7)."""

from typing import Annotated, NamedTuple

from construct import Flag, Int32ub, Int64ub, Padding

from rdma.layout import Layout
from ulps.scsi.commands import BLOCKS_16, UNMAP, UNMAP_HEADER, UNMAP_RANGE, Opcode

from ..medium import CHUNK, Chunks
from ..refusals import invalid_field, invalid_parameter
from ..table import Group, Request, parse_parameter
from ..unit import Access, LogicalUnit
from .blocks import RANGE_10, RANGE_16, exact_data, named_range

COMMANDS = Group()
MAX_UNMAP_BLOCKS = 1 << 20
MAX_UNMAP_RANGES = 256
MAX_WRITE_SAME_BLOCKS = 0xFFFF
MAX_STATUS_EXTENTS = 64

_UNMAP = 0x08
_GET_LBA_STATUS = 0x12


class _StatusHeader(NamedTuple):
    length: Annotated[int, Int32ub, Padding(32)]


class _Extent(NamedTuple):
    address: Annotated[int, Int64ub]
    blocks: Annotated[int, Int32ub, Padding(7)]
    deallocated: Annotated[bool, Flag, Padding(24)]


_STATUS_HEADER = Layout(_StatusHeader)
_EXTENT = Layout(_Extent)


@COMMANDS.add(Opcode.UNMAP, "00 00000000 1f ffff", Access.WRITE, needs_thin=True)
async def unmap(request: Request) -> None:
    unit = request.unit
    parameters = request.parameters(UNMAP.parse(request.cdb).parameter_length)
    if not parameters:
        return
    header = parse_parameter(UNMAP_HEADER, parameters)
    # An incomplete last descriptor is ignored (SBC-3, section 5.28.2).
    count = header.ranges_length // UNMAP_RANGE.size
    if count > MAX_UNMAP_RANGES:
        raise invalid_parameter()
    ranges = [
        parse_parameter(UNMAP_RANGE, parameters, UNMAP_HEADER.size + index * UNMAP_RANGE.size)
        for index in range(count)
    ]
    spans = [unit.locate(address, blocks) for address, blocks in ranges]
    if sum(blocks for _, blocks in ranges) > MAX_UNMAP_BLOCKS:
        raise invalid_parameter()
    for offset, length in spans:
        if length:
            await unit.medium.discard(offset, length)
    await unit.settle()


@COMMANDS.add(Opcode.WRITE_SAME_10, "08" + RANGE_10, Access.WRITE)
@COMMANDS.add(Opcode.WRITE_SAME_16, "08" + RANGE_16, Access.WRITE)
async def write_same(request: Request) -> None:
    unit = request.unit
    flags, offset, length = named_range(request, MAX_WRITE_SAME_BLOCKS, zero_is_rest=True)
    if flags & _UNMAP and not unit.thin:
        raise invalid_field(1)
    block = bytes(exact_data(request, unit.block_size))
    # Unmapped blocks read as zeros, so any other pattern has to be written.
    if flags & _UNMAP and block == bytes(unit.block_size):
        await unit.medium.discard(offset, length)
    else:
        pattern = memoryview(block * (min(length, CHUNK) // unit.block_size))
        async for start, size in Chunks(length):
            await unit.medium.write(offset + start, pattern[:size])
    await unit.settle()


@COMMANDS.add(
    Opcode.SERVICE_ACTION_IN_16,
    "00 ffffffffffffffff ffffffff 00",
    Access.READ,
    action=_GET_LBA_STATUS,
)
async def get_lba_status(request: Request) -> bytes:
    _, _, address, allocation_length = BLOCKS_16.parse(request.cdb)
    request.unit.locate(address, 1)
    room = (allocation_length - _STATUS_HEADER.size) // _EXTENT.size
    extents = b""
    for _ in range(max(1, min(room, MAX_STATUS_EXTENTS))):
        extent = await _extent_at(request.unit, address)
        extents += _EXTENT.build(extent)
        address += extent.blocks
        if address >= request.unit.blocks:
            break
    return (_STATUS_HEADER.build(_StatusHeader(4 + len(extents))) + extents)[:allocation_length]


async def _extent_at(unit: LogicalUnit, address: int) -> _Extent:
    """A block is deallocated only if all of it is."""
    allocated, length = await unit.medium.extent(address * unit.block_size)
    whole = length // unit.block_size
    blocks = min(max(whole, 1), unit.blocks - address, 0xFFFFFFFF)
    return _Extent(address, blocks, deallocated=whole > 0 and not allocated)

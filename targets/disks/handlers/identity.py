"""Commands that say what a unit is (SPC-4, sections 6.6, 6.33 and 7.8; SBC-3, section 6.6)."""

from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

from construct import BitsInteger, Flag, Int8ub, Padding

from rdma.layout import Layout
from ulps.scsi import commands as wire
from ulps.scsi.commands import Opcode, VpdPage
from ulps.scsi.device import encode_lun
from ulps.scsi.status import Reason

from ..refusals import illegal, invalid_field
from ..table import Group, Request
from ..unit import Access, Link, LogicalUnit
from .blocks import MAX_COMPARE_AND_WRITE
from .provisioning import MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, MAX_WRITE_SAME_BLOCKS

COMMANDS = Group()
TARGET_PORT = 1
"""The relative identifier of the only port."""

_VENDOR, _PRODUCT, _REVISION = wire.OUR_VENDOR, b"DISK".ljust(16), b"0001"
_SPC_4 = 6
_STANDARDS = bytes.fromhex("00a0 0960 0460 04c0")  # SAM-5, iSCSI, SPC-4, SBC-3
_STANDARDS_OFFSET, _STANDARD_DATA_SIZE = 58, 96
_NO_UNIT = (3, 0x1F)  # The qualifier and the device type
_THIN = 2
_PROMISES_ZEROS = False  # LBPRZ. Unmapped blocks do read as zeros; docs/scsi.md has the reason.
_ISCSI = 5
_BINARY, _ASCII, _UTF_8 = 1, 2, 3
_OF_UNIT, _OF_PORT, _OF_DEVICE = 0, 1, 2
_T10_VENDOR, _NAA, _RELATIVE_PORT, _NAME = 1, 3, 4, 8
_ORDINARY_UNITS, _WELL_KNOWN_UNITS, _ALL_UNITS = 0, 1, 2


class _Designator(NamedTuple):
    protocol: Annotated[int, BitsInteger(4)]
    code_set: Annotated[int, BitsInteger(4)]
    has_protocol: Annotated[bool, Flag, Padding(1)]
    association: Annotated[int, BitsInteger(2)]
    kind: Annotated[int, BitsInteger(4), Padding(8)]
    length: Annotated[int, Int8ub]


_DESIGNATOR = Layout(_Designator)


def terminated(name: str) -> bytes:
    """With at least one zero after it, in a multiple of four bytes."""
    encoded = name.encode(errors="replace")
    return encoded + bytes(4 - len(encoded) % 4)


def _designator(code_set: int, association: int, kind: int, value: bytes) -> bytes:
    protocol = 0 if association == _OF_UNIT else _ISCSI
    header = _Designator(protocol, code_set, bool(protocol), association, kind, len(value))
    return _DESIGNATOR.build(header) + value


def wwn_designator(unit: LogicalUnit) -> bytes:
    return _designator(_BINARY, _OF_UNIT, _NAA, unit.wwn)


def _device_identification(request: Request) -> bytes:
    return (
        wwn_designator(request.unit)
        + _designator(_ASCII, _OF_UNIT, _T10_VENDOR, _VENDOR + request.unit.serial.encode())
        + _designator(_BINARY, _OF_PORT, _RELATIVE_PORT, TARGET_PORT.to_bytes(4))
        + _designator(_UTF_8, _OF_DEVICE, _NAME, terminated(request.target_name))
    )


def _block_limits(request: Request) -> bytes:
    unit = request.unit
    granularity = -(-(unit.store.allocation_unit or 0) // unit.block_size)
    limits = wire.BlockLimits(
        write_same_needs_length=False,
        max_compare_and_write=MAX_COMPARE_AND_WRITE,
        optimal_granularity=4096 // unit.block_size,
        max_transfer=unit.max_transfer_blocks,
        optimal_transfer=(1 << 20) // unit.block_size,
        max_unmap=MAX_UNMAP_BLOCKS if unit.thin else 0,
        max_unmap_ranges=MAX_UNMAP_RANGES if unit.thin else 0,
        unmap_granularity=granularity,
        has_unmap_alignment=unit.thin,
        unmap_alignment=0,
        max_write_same=MAX_WRITE_SAME_BLOCKS,
    )
    return wire.BLOCK_LIMITS.build(limits)


def _provisioning(request: Request) -> bytes:
    thin = request.unit.thin
    page = wire.Provisioning(thin, thin, thin, thin and _PROMISES_ZEROS, _THIN if thin else 0)
    return wire.PROVISIONING.build(page)


_PAGES: dict[int, Callable[[Request], bytes]] = {
    VpdPage.SUPPORTED_PAGES: lambda _: bytes(_PAGES.keys()),
    VpdPage.SERIAL_NUMBER: lambda request: request.unit.serial.encode(),
    VpdPage.DEVICE_IDENTIFICATION: _device_identification,
    VpdPage.BLOCK_LIMITS: _block_limits,
    # A store's rotation rate and form factor are unknown, which is what zeros say.
    VpdPage.BLOCK_CHARACTERISTICS: lambda _: bytes(60),
    VpdPage.PROVISIONING: _provisioning,
    VpdPage.CACHE_EPOCH: lambda request: request.unit.cache_epoch,
}


def _standard_data(qualifier: int, device_type: int) -> bytes:
    data = wire.InquiryData(
        qualifier,
        device_type,
        version=_SPC_4,
        hierarchical_luns=True,
        response_format=2,
        additional_length=_STANDARD_DATA_SIZE - 5,
        third_party_copy=True,
        queues_commands=True,
        vendor=_VENDOR,
        product=_PRODUCT,
        revision=_REVISION,
    )
    start = wire.INQUIRY_DATA.build(data).ljust(_STANDARDS_OFFSET, b"\0")
    return (start + _STANDARDS).ljust(_STANDARD_DATA_SIZE, b"\0")


@COMMANDS.add(Opcode.INQUIRY, "01 ff ffff", Access.ANY)
async def inquiry(request: Request) -> bytes:
    _, vital, page, allocation_length = wire.INQUIRY.parse(request.cdb)
    if page not in _PAGES or (page and not vital):
        raise invalid_field(2)
    if not vital:
        return _standard_data(0, wire.DIRECT_ACCESS)[:allocation_length]
    body = _PAGES[page](request)
    header = wire.VPD_HEADER.build(wire.VpdHeader(0, wire.DIRECT_ACCESS, page, len(body)))
    return (header + body)[:allocation_length]


def inquiry_without_unit(cdb: bytes) -> bytes:
    """SAM-5, section 5.11."""
    fields = wire.INQUIRY.parse(cdb)
    if fields.vital:
        raise illegal(Reason.LOGICAL_UNIT_NOT_SUPPORTED)
    return _standard_data(*_NO_UNIT)[: fields.allocation_length]


def list_luns(cdb: bytes, links: Mapping[int, Link]) -> bytes:
    _, select, allocation_length = wire.REPORT_LUNS.parse(cdb)
    if select not in (_ORDINARY_UNITS, _WELL_KNOWN_UNITS, _ALL_UNITS):
        raise invalid_field(2)
    chosen = [] if select == _WELL_KNOWN_UNITS else sorted(links)
    for link in links.values():
        if Reason.REPORTED_LUNS_CHANGED in link.attentions:
            link.attentions.remove(Reason.REPORTED_LUNS_CHANGED)
    entries = b"".join(wire.LUN_ENTRY.build(wire.LunEntry(encode_lun(lun))) for lun in chosen)
    header = wire.LUN_LIST_HEADER.build(wire.LunListHeader(len(entries)))
    return (header + entries)[:allocation_length]


@COMMANDS.add(Opcode.REPORT_LUNS, "00 ff 000000 ffffffff 00", Access.ANY)
async def report_luns(request: Request) -> bytes:
    return list_luns(request.cdb, request.links)


@COMMANDS.add(Opcode.READ_CAPACITY_10, "00 ffffffff 0000 01", Access.UNRESERVED)
async def read_capacity_10(request: Request) -> bytes:
    last = min(request.unit.blocks - 1, 0xFFFFFFFF)
    return wire.CAPACITY_10.build(wire.Capacity10(last, request.unit.block_size))


@COMMANDS.add(
    Opcode.SERVICE_ACTION_IN_16,
    "00 ffffffffffffffff ffffffff 01",
    Access.UNRESERVED,
    action=wire.READ_CAPACITY_16_ACTION,
)
async def read_capacity_16(request: Request) -> bytes:
    unit = request.unit
    capacity = wire.Capacity16(
        unit.blocks - 1, unit.block_size, 0, unit.thin, unit.thin and _PROMISES_ZEROS
    )
    allocation_length = wire.READ_CAPACITY_16.parse(request.cdb).allocation_length
    return wire.CAPACITY_16.build(capacity)[:allocation_length]

"""The commands that both ends know, and their data (SPC-4 and SBC-3).

A CDB's layout includes its operation code, and its control byte as padding.
"""

import enum
from typing import Annotated, NamedTuple

from construct import BitsInteger, Bytes, Flag, Int8ub, Int16ub, Int32ub, Int64ub, Padding

from rdma.layout import Layout


class Opcode(enum.IntEnum):
    TEST_UNIT_READY = 0x00
    REQUEST_SENSE = 0x03
    READ_6 = 0x08
    WRITE_6 = 0x0A
    INQUIRY = 0x12
    MODE_SELECT_6 = 0x15
    RESERVE_6 = 0x16
    RELEASE_6 = 0x17
    MODE_SENSE_6 = 0x1A
    START_STOP_UNIT = 0x1B
    READ_CAPACITY_10 = 0x25
    READ_10 = 0x28
    WRITE_10 = 0x2A
    WRITE_AND_VERIFY_10 = 0x2E
    VERIFY_10 = 0x2F
    PRE_FETCH_10 = 0x34
    SYNCHRONIZE_CACHE_10 = 0x35
    READ_DEFECT_DATA_10 = 0x37
    WRITE_SAME_10 = 0x41
    UNMAP = 0x42
    MODE_SELECT_10 = 0x55
    RESERVE_10 = 0x56
    RELEASE_10 = 0x57
    MODE_SENSE_10 = 0x5A
    PERSISTENT_RESERVE_IN = 0x5E
    PERSISTENT_RESERVE_OUT = 0x5F
    EXTENDED_COPY = 0x83
    RECEIVE_COPY_RESULTS = 0x84
    READ_16 = 0x88
    COMPARE_AND_WRITE = 0x89
    WRITE_16 = 0x8A
    ORWRITE_16 = 0x8B
    WRITE_AND_VERIFY_16 = 0x8E
    VERIFY_16 = 0x8F
    PRE_FETCH_16 = 0x90
    SYNCHRONIZE_CACHE_16 = 0x91
    WRITE_SAME_16 = 0x93
    SERVICE_ACTION_IN_16 = 0x9E
    REPORT_LUNS = 0xA0
    MAINTENANCE_IN = 0xA3
    READ_12 = 0xA8
    WRITE_12 = 0xAA
    WRITE_AND_VERIFY_12 = 0xAE
    VERIFY_12 = 0xAF
    READ_DEFECT_DATA_12 = 0xB7


READ_CAPACITY_16_ACTION = 0x10
"""Of SERVICE ACTION IN (16)."""
FUA = 0x08
"""In the `flags` of a read or write."""
DIRECT_ACCESS = 0x00
"""The device type of a disk."""
ALL_MODE_PAGES = 0x3F


class VpdPage(enum.IntEnum):
    SUPPORTED_PAGES = 0x00
    SERIAL_NUMBER = 0x80
    DEVICE_IDENTIFICATION = 0x83
    BLOCK_LIMITS = 0xB0
    BLOCK_CHARACTERISTICS = 0xB1
    PROVISIONING = 0xB2
    CACHE_EPOCH = 0xD5
    """Ours: bytes that change whenever acknowledged writes may have been lost."""


OUR_VENDOR = b"ULPS".ljust(8)


class Blocks16(NamedTuple):
    """READ, WRITE, SYNCHRONIZE CACHE and every other 16-byte command that names a range."""

    opcode: Annotated[int, Int8ub]
    flags: Annotated[int, Int8ub]
    address: Annotated[int, Int64ub]
    blocks: Annotated[int, Int32ub, Padding(16)]


class ReadCapacity10(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(72)] = Opcode.READ_CAPACITY_10


class Capacity10(NamedTuple):
    last_address: Annotated[int, Int32ub]
    """All ones if it does not fit."""
    block_size: Annotated[int, Int32ub]


class ReadCapacity16(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(3)] = Opcode.SERVICE_ACTION_IN_16
    action: Annotated[int, BitsInteger(5), Padding(64)] = READ_CAPACITY_16_ACTION
    allocation_length: Annotated[int, Int32ub, Padding(16)] = 32


class Capacity16(NamedTuple):
    last_address: Annotated[int, Int64ub]
    block_size: Annotated[int, Int32ub, Padding(12)]
    physical_exponent: Annotated[int, BitsInteger(4)]
    thin: Annotated[bool, Flag]
    unmapped_reads_zeros: Annotated[bool, Flag, Padding(14 + 128)]


class Inquiry(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(7)] = Opcode.INQUIRY
    vital: Annotated[bool, Flag] = False
    page: Annotated[int, Int8ub] = 0
    allocation_length: Annotated[int, Int16ub, Padding(8)] = 255


class InquiryData(NamedTuple):
    """The 36 bytes that every device has (SPC-4, section 6.6.2)."""

    qualifier: Annotated[int, BitsInteger(3)]
    """Not 0 when there is no unit at this LUN."""
    device_type: Annotated[int, BitsInteger(5), Padding(8)]
    version: Annotated[int, Int8ub, Padding(3)]
    hierarchical_luns: Annotated[bool, Flag]
    response_format: Annotated[int, BitsInteger(4)]
    additional_length: Annotated[int, Int8ub, Padding(4)]
    third_party_copy: Annotated[bool, Flag, Padding(17)]
    queues_commands: Annotated[bool, Flag, Padding(1)]
    vendor: Annotated[bytes, Bytes(8)]
    product: Annotated[bytes, Bytes(16)]
    revision: Annotated[bytes, Bytes(4)]


class VpdHeader(NamedTuple):
    """Starts every page. The serial number's page has only its text after this."""

    qualifier: Annotated[int, BitsInteger(3)]
    device_type: Annotated[int, BitsInteger(5)]
    page: Annotated[int, Int8ub]
    length: Annotated[int, Int16ub]


class BlockLimits(NamedTuple):
    """After the `VpdHeader`; older devices send less. Lengths are in blocks (SBC-3, 6.6.3)."""

    write_same_needs_length: Annotated[bool, Padding(7), Flag]
    max_compare_and_write: Annotated[int, Int8ub]
    optimal_granularity: Annotated[int, Int16ub]
    max_transfer: Annotated[int, Int32ub]
    optimal_transfer: Annotated[int, Int32ub, Padding(32)]
    max_unmap: Annotated[int, Int32ub]
    max_unmap_ranges: Annotated[int, Int32ub]
    unmap_granularity: Annotated[int, Int32ub]
    has_unmap_alignment: Annotated[bool, Flag]
    unmap_alignment: Annotated[int, BitsInteger(31)]
    max_write_same: Annotated[int, Int64ub, Padding(160)]


class Provisioning(NamedTuple):
    """After the `VpdHeader` (SBC-3, section 6.6.4)."""

    unmap: Annotated[bool, Padding(8), Flag]
    write_same_16: Annotated[bool, Flag]
    write_same_10: Annotated[bool, Flag, Padding(2)]
    unmapped_reads_zeros: Annotated[bool, Flag, Padding(7)]
    kind: Annotated[int, BitsInteger(3), Padding(8)]


class Unmap(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(7)] = Opcode.UNMAP
    anchor: Annotated[bool, Flag, Padding(40)] = False
    parameter_length: Annotated[int, Int16ub, Padding(8)] = 0


class UnmapHeader(NamedTuple):
    data_length: Annotated[int, Int16ub]
    """Of all that follows this field."""
    ranges_length: Annotated[int, Int16ub, Padding(32)]


class UnmapRange(NamedTuple):
    address: Annotated[int, Int64ub]
    blocks: Annotated[int, Int32ub, Padding(32)]


class ReportLuns(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(8)] = Opcode.REPORT_LUNS
    select: Annotated[int, Int8ub, Padding(24)] = 0
    allocation_length: Annotated[int, Int32ub, Padding(16)] = 0


class LunListHeader(NamedTuple):
    length: Annotated[int, Int32ub, Padding(32)]
    """In bytes, of the `LunEntry`s that follow."""


class LunEntry(NamedTuple):
    field: Annotated[int, Int64ub]
    """See `decode_lun`."""


class ModeSense6(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(4)] = Opcode.MODE_SENSE_6
    no_block_descriptor: Annotated[bool, Flag, Padding(3)] = True
    control: Annotated[int, BitsInteger(2)] = 0
    page: Annotated[int, BitsInteger(6)] = ALL_MODE_PAGES
    subpage: Annotated[int, Int8ub] = 0
    allocation_length: Annotated[int, Int8ub, Padding(8)] = 4


class ModeHeader6(NamedTuple):
    data_length: Annotated[int, Int8ub, Padding(8)]
    write_protected: Annotated[bool, Flag, Padding(2)]
    has_fua: Annotated[bool, Flag, Padding(4)]
    descriptors_length: Annotated[int, Int8ub]


BLOCKS_16 = Layout(Blocks16)
READ_CAPACITY_10 = Layout(ReadCapacity10)
CAPACITY_10 = Layout(Capacity10)
READ_CAPACITY_16 = Layout(ReadCapacity16)
CAPACITY_16 = Layout(Capacity16)
INQUIRY = Layout(Inquiry)
INQUIRY_DATA = Layout(InquiryData)
VPD_HEADER = Layout(VpdHeader)
BLOCK_LIMITS = Layout(BlockLimits)
PROVISIONING = Layout(Provisioning)
UNMAP = Layout(Unmap)
UNMAP_HEADER = Layout(UnmapHeader)
UNMAP_RANGE = Layout(UnmapRange)
REPORT_LUNS = Layout(ReportLuns)
LUN_LIST_HEADER = Layout(LunListHeader)
LUN_ENTRY = Layout(LunEntry)
MODE_SENSE_6 = Layout(ModeSense6)
MODE_HEADER_6 = Layout(ModeHeader6)

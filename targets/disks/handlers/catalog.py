"""Every command in one table, and the command that reports it (SPC-4, section 6.35)."""

from typing import Annotated, NamedTuple

from construct import BitsInteger, Flag, Int8ub, Int16ub, Int32ub, Padding

from rdma.layout import Layout
from ulps.scsi.commands import Opcode
from ulps.scsi.status import Reason

from ..refusals import illegal, invalid_field
from ..table import MAX_CDB, SERVICE_ACTION, Command, Group, Request
from ..unit import Access, LogicalUnit
from . import blocks, condition, copying, identity, modes, provisioning, reserving

COMMANDS = Group()

_REPORT_SUPPORTED_OPERATION_CODES = 0x0C
_ALL, _BY_OPCODE, _BY_ACTION, _BY_EITHER = range(4)
_UNSUPPORTED, _SUPPORTED = 1, 3
_NO_TIMEOUTS = (10).to_bytes(2) + bytes(10)  # A descriptor that states none.


class _Cdb(NamedTuple):
    with_timeouts: Annotated[bool, Padding(16), Flag, Padding(4)]
    options: Annotated[int, BitsInteger(3)]
    opcode: Annotated[int, Int8ub]
    action: Annotated[int, Int16ub]
    allocation_length: Annotated[int, Int32ub]


class _Summary(NamedTuple):
    opcode: Annotated[int, Int8ub, Padding(8)]
    action: Annotated[int, Int16ub, Padding(14)]
    with_timeouts: Annotated[bool, Flag]
    has_action: Annotated[bool, Flag]
    cdb_length: Annotated[int, Int16ub]


class _Detail(NamedTuple):
    with_timeouts: Annotated[bool, Padding(8), Flag, Padding(4)]
    support: Annotated[int, BitsInteger(3)]
    cdb_length: Annotated[int, Int16ub]


_CDB = Layout(_Cdb)
_SUMMARY = Layout(_Summary)
_DETAIL = Layout(_Detail)


@COMMANDS.add(
    Opcode.MAINTENANCE_IN,
    "00 87 ff ffff ffffffff 00",
    Access.STATUS,
    action=_REPORT_SUPPORTED_OPERATION_CODES,
)
async def report_supported_operation_codes(request: Request) -> bytes:
    cdb = _CDB.parse(request.cdb)
    offered = [command for command in _EVERY if request.unit.thin or not command.needs_thin]
    report = _summarize(offered, cdb) if cdb.options == _ALL else _detail(offered, cdb)
    return report[: cdb.allocation_length]


def _summarize(offered: list[Command], cdb: _Cdb) -> bytes:
    body = b""
    for command in offered:
        action, size = command.action, len(command.usage)
        summary = _Summary(command.opcode, action or 0, cdb.with_timeouts, action is not None, size)
        body += _SUMMARY.build(summary) + _NO_TIMEOUTS * cdb.with_timeouts
    return len(body).to_bytes(4) + body


def _detail(offered: list[Command], cdb: _Cdb) -> bytes:
    fitting = _BY_ACTION if cdb.opcode in _WITH_ACTIONS else _BY_OPCODE
    candidates = [command for command in offered if command.opcode == cdb.opcode]
    if cdb.options > _BY_EITHER or (candidates and cdb.options not in (fitting, _BY_EITHER)):
        raise invalid_field(2)
    for command in candidates:
        if cdb.options == _BY_OPCODE or cdb.action == (command.action or 0):
            header = _DETAIL.build(_Detail(cdb.with_timeouts, _SUPPORTED, len(command.usage)))
            return header + command.usage + _NO_TIMEOUTS * cdb.with_timeouts
    return _DETAIL.build(_Detail(False, _UNSUPPORTED, 0))


_SUBJECTS = (blocks, condition, copying, identity, modes, provisioning, reserving)
_EVERY: list[Command] = sorted(
    COMMANDS + [command for subject in _SUBJECTS for command in subject.COMMANDS],
    key=lambda command: (command.opcode, command.action or 0),
)
_PLAIN = {command.opcode: command for command in _EVERY if command.action is None}
_BY_CODES = {(command.opcode, command.action): command for command in _EVERY}
_WITH_ACTIONS = {command.opcode for command in _EVERY if command.action is not None}


def find(cdb: bytes, unit: LogicalUnit) -> Command:
    """The command for a CDB of `MAX_CDB` bytes, which may set no bit that it does not use."""
    command = _PLAIN.get(cdb[0]) or _BY_CODES.get((cdb[0], cdb[1] & SERVICE_ACTION))
    if command is None and cdb[0] in _WITH_ACTIONS:
        raise invalid_field(1)
    if command is None or (command.needs_thin and not unit.thin):
        raise illegal(Reason.INVALID_OPERATION_CODE)
    if unused := int.from_bytes(cdb) & command.unused_bits:
        raise invalid_field(MAX_CDB - (unused.bit_length() + 7) // 8)
    return command

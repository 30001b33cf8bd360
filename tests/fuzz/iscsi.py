"""iSCSI and iSER at both ends: PDUs, login text, CHAP, CDBs, parameter lists and sense data."""

import random
import struct
from contextlib import asynccontextmanager, contextmanager
from functools import cache, partial

import ulps
from tests.disks.driving import Host
from tests.fuzz.conversing import Protocol, play_to_client, play_to_server, record
from tests.fuzz.inputs import RAW, Message, Scenario, bits, messages_of
from tests.fuzz.sandbox import HOST, replaced
from ulps.iscsi import discovery, pdus, tcp
from ulps.iscsi.chap import Account, Challenge
from ulps.iscsi.portal import Authentication, Offering, Target
from ulps.iscsi.target import IscsiServer
from ulps.iscsi.text import encode_text
from ulps.iser import wire as iser
from ulps.scsi.status import Sense
from ulps.targets import MemoryStore
from ulps.targets.disks.device import DiskDevice
from ulps.targets.disks.handlers import catalog, identity
from ulps.targets.disks.unit import LogicalUnit

IQN = "iqn.2026-12.test:disk"
SIZE = 1 << 18
CHAP, DIGESTS = 2, 4
"""Options. The next two bits choose what the initiator does."""
DISK, DISCOVERY, LUNS, LARGE = (tour << 3 for tour in range(4))
OURS, THEIRS = Account("initiator", b"twelve bytes"), Account("target", b"another secret")
MAX_PADDED = 100_000


def _unit(lun, **options):
    return LogicalUnit(MemoryStore(SIZE), identity=bytes([lun]) * 16, **options)


def _device():
    return DiskDevice(IQN, {0: _unit(0), 1: _unit(1, block_size=4096), 2: _unit(2, read_only=True)})


@contextmanager
def _constant_digests():
    """No mutation would get past a real one."""
    with replaced(tcp, _digest=lambda *pieces: b"CRC!"):
        yield


@asynccontextmanager
async def _open_target(options):
    authentication = Authentication((OURS,), THEIRS) if options & CHAP else Authentication()
    target = Target(_device(), lambda address, name: None, authentication)
    with _constant_digests():
        yield IscsiServer(Offering({IQN: target}, authentication, ping_interval=5))


async def _use_initiator(options, steps):
    over_rdma, chap, digests = bits(options, 3)
    keys = {"timeout": 10, "initiator_name": "iqn.2026-12.test:i"}
    keys |= {"device": "puppet"} if over_rdma else dict.fromkeys(_DIGEST_KEYS, digests)
    if chap:
        keys |= {"user": OURS.user, "secret": OURS.secret}
        keys |= {"target_user": THEIRS.user, "target_secret": THEIRS.secret}
    url, tour = f"{'iser' if over_rdma else 'iscsi'}://{HOST}/{IQN}/0", options & LARGE
    with _constant_digests():
        if tour == DISCOVERY:
            await discovery.discover(url, **keys)
        elif tour == LUNS:
            await discovery.list_luns(url, **keys)
        else:
            async with ulps.open_disk(url, **keys) as disk:
                with steps:
                    await disk.pwrite(bytes(90_112 if tour == LARGE else 100), 0)
                with steps:
                    await disk.pread(20_480 if tour == LARGE else 600, 0)
                with steps:
                    await disk.discard(0, 512)


_DIGEST_KEYS = ("header_digest", "data_digest")


def _cut(stream):
    if b"Digest=CRC32C" in stream:
        yield from messages_of(*(Message(piece, RAW) for piece in _cut_with_digests(stream)))
        return
    while stream:
        length = pdus.PREFIX.parse(stream).data_length
        size = pdus.HEADER_SIZE + length + -length % 4
        yield Message(stream[: pdus.HEADER_SIZE] + stream[pdus.HEADER_SIZE : size].rstrip(b"\0"))
        stream = stream[size:]


def _cut_with_digests(stream):
    while stream:
        opcode, _, length = pdus.PREFIX.parse(stream)
        is_login = opcode in (pdus.Opcode.LOGIN_REQUEST, pdus.Opcode.LOGIN_RESPONSE)
        size = pdus.HEADER_SIZE + length + -length % 4 + (not is_login) * (8 if length else 4)
        yield stream[:size]
        stream = stream[size:]


def _mend(pdu):
    """Data that is shorter than its header says is filled with zeros."""
    pdu = pdu.ljust(pdus.HEADER_SIZE, b"\0")
    _, words, declared = pdus.PREFIX.parse(pdu)
    start = pdus.HEADER_SIZE + 4 * words
    length = max(len(pdu) - start, declared if declared < MAX_PADDED else 0)
    return (pdu[:5] + length.to_bytes(3) + pdu[8:]).ljust(start + length + -length % 4, b"\0")


ISCSI = Protocol(_open_target, _use_initiator, _cut, _mend)


@cache
def recordings():
    choices = (DISK, DISK | 1, DISK | DIGESTS, DISCOVERY | CHAP, DISCOVERY | 1, LUNS | CHAP | 1)
    return {options: record(ISCSI, options) for options in (*choices, LUNS, LARGE)}


def _encoded(over_rdma, *pairs):
    if over_rdma:
        buffers = iser.Control(iser.Kind.ISCSI, True, True, 1, 0, 2, 0)
        return [Message(iser.encode_message(header, data, buffers)) for header, data in pairs]
    return [Message(pdus.encode_header(header, len(data)) + data) for header, data in pairs]


def _requests(over_rdma, immediate):
    """Those that our initiator never sends."""
    keys = {"InitiatorName": "iqn.2026-12.test:i", "TargetName": IQN, "MaxBurstLength": "512"}
    keys |= {"FirstBurstLength": "512", "InitialR2T": "No", "ImmediateData": immediate}
    text = encode_text((keys | {"RDMAExtensions": "Yes" if over_rdma else "No"}).items())
    write = pdus.ScsiCommand(writes=True, expected_length=1024, cdb=_cdb("2a000000000000000200"))
    return _encoded(
        over_rdma,
        (pdus.LoginRequest(stage=1, continues=True), text[:20]),
        (pdus.LoginRequest(stage=1, transit=True, next_stage=3), text[20:]),
        (pdus.ScsiCommand(task_tag=1), b""),
        (write._replace(task_tag=2, cmd_sn=1, final=False), b""),
        (pdus.DataOut(task_tag=2), bytes(512)),
        (pdus.DataOut(task_tag=2, transfer_tag=1, offset=512), bytes(512)),
        (write._replace(task_tag=3, cmd_sn=2), b""),
        (pdus.NopOut(task_tag=4, cmd_sn=3), b"ping"),
        (pdus.TaskRequest(function=1, task_tag=5, referenced_tag=3, cmd_sn=3), b""),
        (pdus.TextRequest(task_tag=6, cmd_sn=3), b"SendTargets=\0MaxRecvDataSegmentLength=512\0"),
        (pdus.TaskRequest(function=5, task_tag=7, cmd_sn=4), b""),
        (pdus.LogoutRequest(task_tag=8, cmd_sn=4), b""),
    )


def _target_seeds():
    for options, recording in recordings().items():
        yield options, recording.to_server
    yield 0, _requests(False, "No")
    yield 1, messages_of(b"\x80\0\0\0", *_requests(True, "Yes"))
    hello = iser.HELLO.build(iser.Hello(read_depth=4))
    yield 1, messages_of(b"", *_requests(True, "No")[:2], hello, *_requests(True, "No")[2:])


async def play_to_initiator(options, messages):
    Challenge.new("5")  # the target drew this one while it was recorded
    await play_to_client(ISCSI, options, messages)


def _initiator_seeds():
    """Recordings, and the same with PDUs that our target never sends."""
    for options, recording in recordings().items():
        yield options, recording.to_client
    sense = b"\0\x12" + Sense(6, 0x2A09).encode()
    moved = pdus.LoginResponse(status=pdus.LoginStatus.MOVED_TEMPORARILY)
    for options in (DISK, DISK | 1):
        messages = recordings()[options].to_client
        unasked = _encoded(
            options & 1,
            (pdus.NopIn(transfer_tag=1), b""),
            (pdus.AsyncMessage(), sense),
            (pdus.Reject(reason=4), bytes(48)),
            (pdus.AsyncMessage(event=1, parameter_3=1), b""),
        )
        yield options, messages[:-4] + unasked + messages[-4:]
        redirect = _encoded(options & 1, (moved, b"TargetAddress=[::1]:3261,1\0"))
        yield options, messages[:options] + redirect + messages


async def execute(options, messages):
    """A message is a byte for the initiator and the LUN, a CDB of 16 bytes, and data."""
    device = _device()
    hosts = [Host(device, name) for name in "ab"]
    if not options & 1:
        for host in hosts:
            for link in host.nexus.links.values():
                link.attentions.clear()
    for body, _ in messages:
        selector = body[0] if body else 0
        await hosts[selector >> 2 & 1].outcome(body[1:17], body[17:], selector & 3)


def _cdb(text):
    return bytes.fromhex(text).ljust(16, b"\0")


def _command(text, data=b"", *, host=0):
    return Message(bytes([host << 2]) + _cdb(text) + data)


def _reserve(action, kind=0, key=0, action_key=0, *, host=0):
    data = struct.pack(">QQ8x", key, action_key)
    return _command(f"5f{action:02x}{kind:02x}000000000018", data, host=host)


def _command_seeds():
    generator = random.Random(0)
    for command in catalog._EVERY:
        usage, variants = command.usage, []
        for _ in range(3):
            chosen = [mask & generator.choice([0, 0, 1, 24]) for mask in usage[2:]]
            variants.append(bytes([usage[0], command.action or 0, *chosen]).hex())
        yield 0, [_command(variant, bytes(24)) for variant in variants]
    pages = (0x00, 0x80, 0x83, 0xB0, 0xB1, 0xB2)
    yield 1, [_command(f"1201{page:02x}00ff") for page in pages] + [_command("1a003f00ff")]
    control, caching = "0a0a" + "04" + "00" * 9, "0812" + "04" + "00" * 17
    select_6 = _command("1510000010", bytes.fromhex("00000000" + control))
    yield 0, [select_6, _command("55100000000000001c", bytes.fromhex("00" * 8 + caching))]
    unmap = _command("420000000000000018", struct.pack(">HH4xQI4x", 22, 16, 1, 8))
    compare = _command("8900000000000000000000000001")._replace(flags=0xA0)
    yield 0, [unmap, compare, _command("41000000000000000800")._replace(flags=0x90)]
    reports = [_command(f"5e{action:02x}0000000000ffff") for action in range(4)]
    registering = [_reserve(0, 0, 0, 1), _reserve(6, 0, 0, 2, host=1), _reserve(1, 5, 1)]
    yield 0, [*registering, *reports, _reserve(4, 1, 2, 1, host=1), _reserve(3, 0, 2, host=1)]
    target = struct.pack(">B3x24s4s", 0xE4, identity.wwn_designator(_unit(0)), (512).to_bytes(4))
    segment = struct.pack(">BxHHHxxHQQ", 2, 24, 0, 0, 2, 0, 4)
    copy = struct.pack(">BxH4xII", 1, len(target), len(segment), 0) + target + segment
    status = _command("840001" + "00" * 10 + "ff")
    yield 0, [_command(f"83{len(copy):026x}", copy), status]


SCENARIOS = [
    Scenario(partial(play_to_server, ISCSI), _target_seeds),
    Scenario(play_to_initiator, _initiator_seeds),
    Scenario(execute, _command_seeds),
]

"""Over the wire: leaving an export, passing its rules, and reaching what is another client's."""

import errno
import os
import stat
import struct
from contextlib import asynccontextmanager
from functools import partial

import pytest

import rdma
import ulps
from tests.iscsi.scripted import READ, WRITE, on_tcp
from tests.nfs.test_v3_server import Raw
from tests.nfs.v4.asking import listing, packed, reading, setting, writing
from tests.nfs.v4.speaking import NO_ATTRIBUTES, connect, opening, walk
from tests.support.requirements import require_root
from tests.support.transports import TRANSPORTS, address_of, disk_url, nfs_url
from tests.targets.helpers import put
from ulps.iscsi import pdus
from ulps.nfs.errors import Status
from ulps.nfs.model import CreateMode, FileType, NewAttributes, XattrMode
from ulps.nfs.v3 import mount_wire, wire
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire import state
from ulps.nfs.v4.wire.basics import ANONYMOUS
from ulps.rpc.credentials import Credentials
from ulps.scsi.status import ScsiError
from ulps.targets import serve_directory, serve_disks

ROOT, FILE = walk(), walk(b"file")
IQN = "iqn.2026-12.test:disk"


def fingerprint(top):
    """Any change to a file moves its ctime."""
    return {path: path.lstat().st_ctime_ns for path in [top, *top.rglob("*")]}


@pytest.fixture
def unchanged(export, tmp_path):
    """Root's own files, in the export and outside it, which the test must leave as they are."""
    secret = put(tmp_path / "outside/secret", b"secret", mode=0o666)
    for name in ("file", "other"):
        os.setxattr(put(export / name, b"kept", mode=0o644), "user.kept", b"kept")
    os.setxattr(secret, "user.kept", b"secret")
    put(export / "private", b"private", mode=0o660)
    (export / "directory").mkdir()
    (export / "link").symlink_to(secret)
    (export / "way").symlink_to(secret.parent)
    export.chmod(0o755)
    before = fingerprint(export), fingerprint(secret.parent)
    yield secret
    assert (fingerprint(export), fingerprint(secret.parent)) == before


@pytest.fixture
def serve(nursery, export, tmp_path):
    async def start(directory=export, **options):
        options = {"listen": "127.0.0.1:0", "state_dir": tmp_path / "state", **options}
        server = await nursery.start(partial(serve_directory, directory, **options))
        return address_of(server.urls[0])

    return start


@asynccontextmanager
async def speaking(address):
    async with connect(address) as speaker:
        yield await speaker.begin()


def copying(source, destination):
    arguments = ANONYMOUS, ANONYMOUS, 0, 0, 1, True, True, []
    return [*source, ops.SAVEFH, *destination, (ops.COPY, arguments)]


def changes_to(file):
    return [
        [*file, step]
        for step in (
            writing(b"x"),
            setting(size=0),
            (ops.ALLOCATE, (ANONYMOUS, 0, 1 << 20)),
            (ops.DEALLOCATE, (ANONYMOUS, 0, 1)),
            (ops.SETXATTR, (XattrMode(0), b"new", b"x")),
            (ops.REMOVEXATTR, b"kept"),
            opening((state.Claim.HANDLE, None), state.WRITING),
        )
    ] + [copying(walk(b"other"), file)]


def changes_by_name(name):
    return [
        [*ROOT, (ops.CREATE, ((FileType.DIRECTORY, None), name, NO_ATTRIBUTES))],
        [*ROOT, (ops.CREATE, ((FileType.SYMLINK, b"target"), name, NO_ATTRIBUTES))],
        [*ROOT, (ops.CREATE, ((FileType.FIFO, None), name, NO_ATTRIBUTES))],
        [*ROOT, opening(name, state.READING, create=(state.CreateHow.GUARDED, NO_ATTRIBUTES))],
        [*ROOT, ops.SAVEFH, (ops.RENAME, (b"file", name))],
        [*FILE, ops.SAVEFH, *ROOT, (ops.LINK, name)],
    ]


def removals(name):
    return [
        [*ROOT, (ops.REMOVE, name)],
        [*ROOT, ops.SAVEFH, (ops.RENAME, (name, b"new"))],
        [*ROOT, opening(name, create=(state.CreateHow.UNCHECKED, packed(size=0)))],
    ]


EVERY_CHANGE = [
    *changes_to(FILE),
    *changes_by_name(b"new"),
    *removals(b"file"),
    [*ROOT, (ops.REMOVE, b"directory")],
    [*FILE, setting(mode=0o4777)],
    [*FILE, setting(owner=b"65534")],
    [*FILE, setting(time_modify_set=(0, None))],
]


async def statuses(speaker, compounds, **options):
    return {await speaker.status(*steps, **options) for steps in compounds}


def changes_of_version_3(root, file):
    new, place = NewAttributes(mode=0o777), (root, b"new")
    return [
        (wire.SETATTR, (file, NewAttributes(size=0), None)),
        (wire.SETATTR, (file, new, None)),
        (wire.WRITE, (file, 0, 1, 2, b"x")),
        (wire.CREATE, (place, (CreateMode.GUARDED, new))),
        (wire.CREATE, ((root, b"file"), (CreateMode.UNCHECKED, NewAttributes(size=0)))),
        (wire.MKDIR, (place, new)),
        (wire.SYMLINK, (place, new, b"target")),
        (wire.MKNOD, (place, (FileType.FIFO, new))),
        (wire.REMOVE, (root, b"file")),
        (wire.RMDIR, (root, b"directory")),
        (wire.RENAME, ((root, b"file"), place)),
        (wire.LINK, (file, place)),
    ]


async def statuses_of_version_3(speaker, root, file, **options):
    raw, calls = Raw(speaker.rpc), changes_of_version_3(root, file)
    return {(await raw(*call, **options))[0] for call in calls}


async def test_no_name_leads_out(unchanged, serve):
    async with speaking(await serve(no_root_squash=True)) as speaker:
        for name in (b"..", b"../outside/secret", b"way/secret", bytes(unchanged), b"file\0"):
            attempts = [walk(name), [*ROOT, (ops.SECINFO, name)], [*ROOT, opening(name)]]
            attempts += changes_by_name(name) + removals(name)
            assert await statuses(speaker, attempts) == {Status.BADNAME}, name
        climbs = [
            [*ROOT, ops.LOOKUPP],
            [*walk(b"directory"), ops.LOOKUPP, ops.LOOKUPP],
            [*ROOT, (ops.SECINFO_NO_NAME, 1)],
        ]
        assert await statuses(speaker, climbs) == {Status.NOENT}
        raw = Raw(speaker.rpc)
        for path in (b"/../outside", b"/way", b"/directory/../../outside"):
            assert (await raw(mount_wire.MNT, path))[0] != Status.OK


async def test_no_operation_follows_a_symlink(unchanged, serve):
    link, way = walk(b"link"), walk(b"way")
    attempts = [
        *changes_to(link),
        copying(link, FILE),
        [*link, reading(0, 10)],
        [*link, (ops.SEEK, (ANONYMOUS, 0, 0))],
        [*link, (ops.GETXATTR, b"kept")],
        [*ROOT, opening(b"link")],
        [*ROOT, opening(b"link", create=(state.CreateHow.UNCHECKED, packed(size=0)))],
        [*way, (ops.LOOKUP, b"secret")],
        [*way, ops.LOOKUPP],
        [*way, listing("size")],
        [*way, (ops.REMOVE, b"secret")],
    ]
    async with speaking(await serve(no_root_squash=True)) as speaker:
        assert not await statuses(speaker, attempts) & {Status.OK, Status.SERVERFAULT}


async def test_a_directory_that_is_moved_out_has_no_parent(export, serve, tmp_path):
    put(export / "directory/file")
    async with speaking(await serve(no_root_squash=True)) as speaker:
        there = ops.PUTFH, await speaker.handle(b"directory")
        (export / "directory").rename(tmp_path / "moved")
        (export / "directory").symlink_to(tmp_path / "moved")
        attempts = [[there, ops.LOOKUPP], [there, (ops.LOOKUP, b"file")], [there, listing("size")]]
        assert await statuses(speaker, attempts) == {Status.STALE}


async def test_forged_and_foreign_handles_reach_nothing(unchanged, serve):
    async with speaking(await serve(unchanged.parent, no_root_squash=True)) as neighbour:
        foreign = await neighbour.handle(b"secret")
    async with speaking(await serve(no_root_squash=True)) as speaker:
        own = await speaker.handle(b"file")
        splices = {own[:at] + foreign[at:] for at in range(len(own))} - {own}
        for handle in splices:
            there = [(ops.PUTFH, handle)]
            attempts = [[*there, reading(0, 10)], [*there, (ops.GETXATTR, b"kept")]]
            attempts += [copying(there, FILE), copying(FILE, there)]
            assert await statuses(speaker, attempts) <= {Status.STALE, Status.BADHANDLE}


async def test_read_only_holds_for_every_change(unchanged, serve):
    async with speaking(await serve(read_only=True, no_root_squash=True)) as speaker:
        assert await statuses(speaker, EVERY_CHANGE) == {Status.ROFS}
        handles = await speaker.handle(), await speaker.handle(b"file")
        assert await statuses_of_version_3(speaker, *handles) == {Status.ROFS}


@pytest.mark.parametrize(
    "who",
    [Credentials(0, 0, (0,)), Credentials(5, 5, (0,)), Credentials(2**32 - 1, 2**32 - 1, ())],
    ids=["root", "root's group", "no id"],
)
async def test_squashing_holds_for_every_change(unchanged, serve, who):
    require_root()
    private = walk(b"private")
    attempts = [*EVERY_CHANGE, [*private, reading(0, 9)], [*private, writing(b"x")]]
    refusals = {Status.ACCES, Status.PERM}
    async with speaking(await serve()) as speaker:
        assert await statuses(speaker, attempts, who=who) == refusals
        handles = await speaker.handle(), await speaker.handle(b"file")
        assert await statuses_of_version_3(speaker, *handles, who=who) == refusals


async def test_squashed_root_copies_no_secret_and_makes_nothing_of_roots(export, serve):
    require_root()
    export.chmod(0o777)
    put(export / "private", b"private", mode=0o600)
    mine = put(export / "mine", mode=0o666)
    roots = packed(mode=0o6755, owner=b"0", owner_group=b"0")
    attempts = [
        copying(walk(b"private"), walk(b"mine")),
        [*ROOT, opening(b"shell", create=(state.CreateHow.GUARDED, roots))],
        [*ROOT, (ops.CREATE, ((FileType.BLOCK_DEVICE, (0, 0)), b"device", NO_ATTRIBUTES))],
    ]
    async with speaking(await serve()) as speaker:
        assert await statuses(speaker, attempts) <= {Status.ACCES, Status.PERM}
    assert mine.read_bytes() == b""
    assert not (export / "device").exists()
    for path in export.iterdir():
        assert path.stat().st_uid or not path.stat().st_mode & stat.S_ISUID


async def test_a_denied_host_gets_nowhere_with_real_handles(unchanged, serve):
    async with speaking(await serve(no_root_squash=True)) as admitted:
        root, file = await admitted.handle(), await admitted.handle(b"file")
    address = await serve(no_root_squash=True, allow="127.0.0.2", device=TRANSPORTS)
    async with connect(address) as denied:
        assert await statuses_of_version_3(denied, root, file) == {Status.ACCES}
        for call in ((wire.READ, (file, 0, 9)), (wire.GETATTR, file), (mount_wire.MNT, b"/")):
            assert (await Raw(denied.rpc)(*call))[0] == Status.ACCES
    for transport in TRANSPORTS:
        for version in ("3", "4.2"):
            with pytest.raises(PermissionError):
                async with ulps.open_filesystem(nfs_url(f"{transport}+{version}", address)):
                    pass


async def test_another_clients_state_is_out_of_reach(unchanged, serve):
    address = await serve(no_root_squash=True)
    async with speaking(address) as owner, speaking(address) as other:
        there, opened = await owner.open(b"file", state.BOTH, state.WRITING)
        attempts = [
            [there, writing(b"x", state=opened)],
            [there, (ops.CLOSE, (0, opened))],
            [(ops.FREE_STATEID, opened)],
        ]
        assert await statuses(other, attempts) == {Status.BAD_STATEID}
        destroyed = await other.send((ops.DESTROY_SESSION, owner.session))
        assert destroyed.status == Status.CONN_NOT_BOUND_TO_SESSION
        await owner.ok(there, reading(0, 1, opened))


async def test_a_recycled_buffer_shows_nothing_of_its_last_user(served):
    put(served.path / "short", b"abc")
    with (served.path / "sparse").open("wb") as file:
        file.truncate(1 << 20)
    async with ulps.open_filesystem(served.url) as first, ulps.open_filesystem(served.url) as last:
        await first.write_bytes("secret", b"S" * (2 << 20))
        await first.read_bytes("secret")
        assert await last.read_bytes("sparse") == bytes(1 << 20)
        async with await last.open("short", "rb") as file:
            assert await file.pread(1 << 20, 0) == b"abc"


@pytest.mark.parametrize("transport", ["iwarp", "roce"])
async def test_the_target_cannot_be_aimed_at_another_connections_memory(bench):
    victim, other = await bench.session(), await bench.session(isid=b"ISID-2")
    buffer = bytearray(4096)
    theirs = victim.wire.domain.register(buffer, rdma.Access.REMOTE_WRITE)
    other.wire.domain.register = lambda *_: theirs
    await other.start(READ, len(buffer))
    await other.expect_end()
    assert buffer == bytes(4096)
    await victim.ping()


@on_tcp
async def test_another_sessions_tasks_are_out_of_reach(bench):
    victim, other = await bench.session(), await bench.session(name="iqn.2026-12.test:other")
    tag = await victim.start(WRITE, 512, out=b"v" * 512)
    asked, _ = await victim.receive()
    await other.send_data(tag, b"o" * 512, 0, 512, asked.transfer_tag)
    await other.ask(pdus.TaskFunction.ABORT_TASK, referenced_tag=tag, referenced_cmd_sn=1)
    assert await other.outcome() == pdus.TaskOutcome.NO_SUCH_TASK
    joiner = await bench.connect(name="iqn.2026-12.test:joiner")
    refusal, _ = await joiner.step({}, 1, 3, tsih=victim.accepted.tsih)
    assert refusal.status == pdus.LoginStatus.NO_SUCH_SESSION
    await victim.send_data(tag, b"v" * 512, 0, 512, asked.transfer_tag)
    assert (await victim.status())[0].status == 0
    assert bench.device.written == [b"v" * 512]


BLOCK = b"x" * 512
CHANGING_COMMANDS = [
    (struct.pack(">BxxxBx", 0x0A, 1), BLOCK),
    *((struct.pack(">B6xHx", opcode, 1), BLOCK) for opcode in (0x2A, 0x2E, 0x41)),
    *((struct.pack(">B5xIxx", opcode, 1), BLOCK) for opcode in (0xAA, 0xAE)),
    *((struct.pack(">B9xIxx", opcode, 1), BLOCK) for opcode in (0x8A, 0x8B, 0x8E, 0x93)),
    (struct.pack(">B9xIxx", 0x89, 1), b"k" * 512 + BLOCK),
    (struct.pack(">B6xHx", 0x42, 24), struct.pack(">HH4xQI4x", 22, 16, 0, 8)),
]


async def test_a_disk_obeys_read_only_and_access_rules(nursery, tmp_path, transport):
    image = put(tmp_path / "image", b"k" * (1 << 20))

    async def start(**options):
        options = {"listen": "127.0.0.1:0", "device": transport, "read_only": True, **options}
        server = await nursery.start(partial(serve_disks, image, iqn=IQN, **options))
        return disk_url(transport, address_of(server.urls[0]), IQN)

    async with ulps.open_disk(await start()) as disk:
        for cdb, data in CHANGING_COMMANDS:
            with pytest.raises(ScsiError) as caught:
                await disk.command(cdb, data)
            # A read-only disk is not thin, so it has no UNMAP.
            expected = errno.EOPNOTSUPP if cdb[0] == 0x42 else errno.EROFS
            assert caught.value.errno == expected, cdb.hex()
    with pytest.raises(PermissionError):
        async with ulps.open_disk(await start(allow="127.0.0.2")):
            pass
    assert image.read_bytes() == b"k" * (1 << 20)

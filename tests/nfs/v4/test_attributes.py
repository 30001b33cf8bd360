"""GETATTR, SETATTR, VERIFY and ACCESS."""

import grp
import os
import pwd
import threading

import pytest

from tests.support.requirements import require_root
from tests.targets.helpers import mode_of, put
from ulps.nfs.errors import Status
from ulps.nfs.model import FileType, Permission
from ulps.nfs.v4.wire import files
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.attributes import CLIENT_TIME, SERVER_TIME
from ulps.nfs.v4.wire.basics import ANONYMOUS, Packed, StateId
from ulps.nfs.v4.wire.state import CreateHow

from .asking import ask, mask, packed, setting, unpacked, writing
from .speaking import opening, walk

FILE = walk(b"file")
WRITE_ONLY = mask("time_access_set", "time_modify_set")
ACL = 1 << 12


@pytest.fixture(autouse=True)
def path(export):
    return put(export / "file", b"12345", 0o640)


async def test_every_supported_attribute_is_answered(speaker, path):
    os.utime(path, ns=(-1_500_000_000, 5 * 10**18))
    readable = await ask(speaker, FILE, "supported_attrs") & ~WRITE_ONLY
    answer = await speaker.ok(*FILE, (ops.GETATTR, readable | ACL | 1 << 200))
    assert answer.mask == readable
    status, usage = path.stat(), os.statvfs(path)
    expected = {
        "type": FileType.REGULAR,
        "size": 5,
        "mode": 0o640,
        "numlinks": 1,
        "owner": str(status.st_uid).encode(),
        "owner_group": str(status.st_gid).encode(),
        "fileid": status.st_ino,
        "mounted_on_fileid": status.st_ino,
        "filehandle": await speaker.handle(b"file"),
        "time_access": -1_500_000_000,
        "time_modify": 5 * 10**18,
        "time_metadata": status.st_ctime_ns,
        "space_total": usage.f_blocks * usage.f_frsize,
    }
    assert {name: unpacked(answer)[name] for name in expected} == expected


async def test_attributes_of_4_2_are_unknown_to_4_1(speaker):
    step = ops.GETATTR, mask("size", "xattr_support")
    assert unpacked(await speaker.ok(*FILE, step, minor=1)) == {"size": 5}


async def test_write_only_attributes_cannot_be_read(speaker):
    assert await speaker.status(*FILE, (ops.GETATTR, mask("time_modify_set"))) == Status.INVAL


async def test_setattr_reports_what_it_set(speaker, path):
    times = {"time_access_set": (SERVER_TIME, None), "time_modify_set": (CLIENT_TIME, (7, 8))}
    os.utime(path, (1, 1))
    done = await speaker.ok(*FILE, setting(size=2, mode=0o604, **times))
    assert done == mask("size", "mode", *times)
    status = path.stat()
    assert (status.st_size, mode_of(path), status.st_mtime_ns) == (2, 0o604, 7_000_000_008)
    assert status.st_atime > 1


@pytest.mark.parametrize(
    ("attributes", "status"),
    [
        (Packed(ACL, bytes(4)), Status.ATTRNOTSUPP),
        (packed(fileid=1), Status.INVAL),
        (packed(mode=0o10000), Status.INVAL),
        (packed(time_modify_set=(CLIENT_TIME, (0, 10**9))), Status.INVAL),
        (Packed(mask("size"), bytes(4)), Status.BADXDR),
        (Packed(mask("mode"), bytes(8)), Status.BADXDR),
        (packed(size=1 << 63), Status.FBIG),
        (packed(owner=b""), Status.INVAL),
        *(
            (packed(size=0, owner=owner), Status.BADOWNER)
            for owner in (b"root", b"-1", b"4294967295", b"9" * 4000, b"no one@x", b"a\0@x")
        ),
    ],
)
async def test_bad_attributes_change_nothing(speaker, path, attributes, status):
    before = path.stat()
    reply = await speaker.reply(*FILE, (ops.SETATTR, (ANONYMOUS, attributes)))
    assert reply.results[-1] == (ops.SETATTR.number, (status, 0))
    assert path.stat() == before


async def test_truncating_takes_a_valid_state(speaker, path):
    step = ops.SETATTR, (StateId(1, b"x" * 12), packed(size=0))
    assert await speaker.status(*FILE, step) == Status.BAD_STATEID
    assert path.stat().st_size == 5


async def test_owners_are_numbers_or_names_looked_up_off_the_loop(speaker, path, monkeypatch):
    require_root()
    await speaker.ok(*FILE, setting(owner=b"12", owner_group=b"34"))
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)

    def look_up(name):
        assert threading.current_thread() is not threading.main_thread()
        return name, "x", {"alice": 56, "staff": 78}[name]

    monkeypatch.setattr(pwd, "getpwnam", look_up)
    monkeypatch.setattr(grp, "getgrnam", look_up)
    await speaker.ok(*FILE, setting(owner=b"alice@example.org", owner_group=b"staff@example.org"))
    assert (path.stat().st_uid, path.stat().st_gid) == (56, 78)


@pytest.mark.parametrize(
    ("claimed", "verify", "nverify"),
    [
        (packed(size=5, mode=0o640), Status.OK, Status.SAME),
        (packed(size=5, mode=0o600), Status.NOT_SAME, Status.OK),
        (packed(rdattr_error=0), Status.INVAL, Status.INVAL),
        (Packed(ACL, bytes(4)), Status.ATTRNOTSUPP, Status.ATTRNOTSUPP),
    ],
)
async def test_verify(speaker, claimed, verify, nverify):
    assert await speaker.status(*FILE, (ops.VERIFY, claimed)) == verify
    assert await speaker.status(*FILE, (ops.NVERIFY, claimed)) == nverify


async def test_change_follows_writes_and_local_changes_but_not_commits(speaker, path):
    step = ops.GETATTR, mask("change")
    *_, first, _, second, _, third = await speaker.each(
        *FILE, step, writing(b"a"), step, (ops.COMMIT, (0, 0)), step
    )
    assert first != second == third
    ctime = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == ctime:
        path.write_bytes(b"local")
    assert await speaker.ok(*FILE, step) != third


async def test_access_follows_the_type_and_the_export(bench):
    everything = ops.ACCESS, 0xFFFFFFFF
    read, modify = Permission.READ, Permission.MODIFY | Permission.EXTEND
    speaker = await bench.client()
    on_file = await speaker.ok(*FILE, everything, minor=1)
    assert on_file == (read | modify | Permission.EXECUTE, read | modify)
    on_root = await speaker.ok(ops.PUTROOTFH, everything, minor=1)
    assert on_root.allowed == read | modify | Permission.LOOKUP | Permission.DELETE
    assert (await speaker.ok(*FILE, everything)).allowed & files.XATTR_WRITE
    await bench.serve(read_only=True)
    allowed = (await (await bench.client()).ok(*FILE, everything)).allowed
    assert allowed == read | files.XATTR_READ | files.XATTR_LIST


async def test_each_getattr_of_a_compound_shows_the_changes_before_it(speaker):
    size = ops.GETATTR, mask("size")
    emptying = opening(b"file", create=(CreateHow.UNCHECKED, packed(size=0)))
    steps = [
        *(*FILE, size),
        *(setting(size=7), size),
        *((ops.ALLOCATE, files.Extent(ANONYMOUS, 0, 9)), size),
        *(*FILE, *walk(), emptying, size),
    ]
    answers = [each for each in await speaker.each(*steps) if isinstance(each, Packed)]
    assert [unpacked(each)["size"] for each in answers] == [5, 7, 9, 0]

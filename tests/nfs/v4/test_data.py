"""The operations on a file's data and extended attributes."""

import os
import random

import pytest

from tests.support.trees import MIB
from tests.targets.helpers import put
from ulps.nfs.errors import Status
from ulps.nfs.model import MAX_XATTR, FileType, Stability, XattrMode
from ulps.nfs.v4.wire import files
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import ANONYMOUS, StateId

from .asking import reading, setting, writing
from .speaking import NO_ATTRIBUTES, TERMS, walk

DATA = random.Random(1).randbytes(5001)
FILE, OTHER = walk(b"file"), walk(b"other")
FORGED = StateId(1, b"x" * 12)


@pytest.fixture(autouse=True)
def path(export):
    put(export / "other")
    return put(export / "file", DATA)


def copying(offset=0, to_offset=0, length=0, *, source=ANONYMOUS, to=ANONYMOUS, servers=()):
    return ops.COPY, (source, to, offset, to_offset, length, True, False, list(servers))


def on_data(state):
    return [
        reading(0, 1, state),
        (ops.SEEK, (state, 0, files.DATA)),
        writing(b"x", state=state),
        (ops.ALLOCATE, (state, 0, 1)),
        (ops.DEALLOCATE, (state, 0, 1)),
    ]


async def test_reads_tell_the_end(speaker):
    reads = reading(0, 3), reading(4998, 10), reading(1 << 63, 1), reading(0, 0)
    results = (await speaker.each(*FILE, *reads))[2:]
    assert results == [(False, DATA[:3]), (True, DATA[4998:]), (True, b""), (False, b"")]


async def test_a_read_is_cut_to_fit_the_session(bench):
    speaker = await bench.client(terms=TERMS._replace(max_response=1001))
    at_end, data = await speaker.ok(*FILE, reading(0, 0xFFFFFFFF))
    assert (at_end, data) == (False, DATA[: len(data)])
    assert 850 < len(data) < 1000
    assert await speaker.status(*FILE, reading(0, 5000), reading(0, 1)) == Status.REP_TOO_BIG


async def test_write_and_commit(speaker, path):
    *_, written, verifier = await speaker.each(*FILE, writing(b"abc", 5001), (ops.COMMIT, (0, 0)))
    assert (written.length, written.verifier) == (3, verifier)
    stable = await speaker.ok(*FILE, writing(b"d", 5004, Stability.FILE_SYNC))
    assert (stable.stability, path.read_bytes()) == (Stability.FILE_SYNC, DATA + b"abcd")


async def test_only_regular_files_have_data(speaker, export):
    os.mkfifo(export / "fifo")
    (export / "link").symlink_to("file")
    (export / "sub").mkdir()
    statuses = {b"fifo": Status.WRONG_TYPE, b"link": Status.SYMLINK, b"sub": Status.ISDIR}
    for name, status in statuses.items():
        for step in (*on_data(ANONYMOUS), (ops.COMMIT, (0, 0)), copying()):
            assert await speaker.status(*FILE, ops.SAVEFH, *walk(name), step) == status, step


async def test_a_forged_state_reaches_no_data(speaker, path):
    for step in (*on_data(FORGED), copying(source=FORGED), copying(to=FORGED)):
        assert await speaker.status(*OTHER, ops.SAVEFH, *FILE, step) == Status.BAD_STATEID, step
    assert path.read_bytes() == DATA


async def test_a_read_only_export_refuses_every_change(bench):
    await bench.serve(read_only=True)
    speaker = await bench.client()
    for step in (
        *on_data(ANONYMOUS)[2:],
        copying(),
        setting(mode=0),
        (ops.SETXATTR, (XattrMode.EITHER, b"name", b"")),
        (ops.REMOVEXATTR, b"name"),
    ):
        assert await speaker.status(*OTHER, ops.SAVEFH, *FILE, step) == Status.ROFS, step
    for step in (
        (ops.CREATE, ((FileType.DIRECTORY, None), b"new", NO_ATTRIBUTES)),
        (ops.REMOVE, b"file"),
        (ops.RENAME, (b"file", b"new")),
        (ops.LINK, b"new"),
    ):
        assert await speaker.status(*walk(), ops.SAVEFH, step) == Status.ROFS, step


async def test_holes_are_made_and_found(speaker, export):
    await speaker.ok(*OTHER, (ops.ALLOCATE, (ANONYMOUS, 0, MIB)))
    status = (export / "other").stat()
    assert status.st_blocks * 512 >= status.st_size == MIB
    await speaker.ok(*OTHER, writing(b"x", MIB), (ops.DEALLOCATE, (ANONYMOUS, 0, MIB)))
    for offset, what, found in [
        (0, files.HOLE, (False, 0)),
        (0, files.DATA, (False, MIB)),
        (MIB, files.HOLE, (True, MIB + 1)),
    ]:
        assert await speaker.ok(*OTHER, (ops.SEEK, (ANONYMOUS, offset, what))) == found
    assert await speaker.status(*OTHER, (ops.SEEK, (ANONYMOUS, 1 << 63, 0))) == Status.NXIO
    assert await speaker.status(*OTHER, (ops.SEEK, (ANONYMOUS, 0, 2))) == Status.UNION_NOTSUPP
    assert await speaker.status(*OTHER, (ops.ALLOCATE, (ANONYMOUS, 1 << 63, 1))) == Status.FBIG


async def test_copy(speaker, export):
    steps = *FILE, ops.SAVEFH, *OTHER
    copied = await speaker.ok(*steps, copying(1, 2))
    assert (copied.callback, copied.length, copied.terms.synchronous) == ([], 5000, True)
    assert (export / "other").read_bytes() == bytes(2) + DATA[1:]
    assert await speaker.status(*steps, copying(5002)) == Status.INVAL
    assert await speaker.status(*steps, copying(1, length=5001)) == Status.INVAL
    assert await speaker.status(*steps, copying(servers=[(1, b"far")])) == Status.NOTSUPP
    assert await speaker.status(*FILE, ops.SAVEFH, copying(0, 9000)) == Status.INVAL


async def test_extended_attributes(speaker, path):
    names = [b"name %d" % number for number in range(9)]
    for name in names:
        change = await speaker.ok(*FILE, (ops.SETXATTR, (XattrMode.CREATE, name, name * 2)))
        assert change.before != change.after
    assert os.getxattr(path, "user.name 3") == await speaker.ok(*FILE, (ops.GETXATTR, b"name 3"))
    await speaker.ok(*FILE, (ops.REMOVEXATTR, names.pop()))
    first = await speaker.ok(*FILE, (ops.LISTXATTRS, (0, 16 + 5 * 12)))
    second = await speaker.ok(*FILE, (ops.LISTXATTRS, (first.cookie, 999)))
    assert (first[1:], second[1:]) == ((names[:5], False), (names[5:], True))
    for status, step in [
        (Status.TOOSMALL, (ops.LISTXATTRS, (0, 20))),
        (Status.NOXATTR, (ops.GETXATTR, b"missing")),
        (Status.NOXATTR, (ops.SETXATTR, (XattrMode.REPLACE, b"missing", b""))),
        (Status.EXIST, (ops.SETXATTR, (XattrMode.CREATE, names[0], b""))),
        (Status.XATTR2BIG, (ops.SETXATTR, (XattrMode.EITHER, b"big", bytes(MAX_XATTR + 1)))),
    ]:
        assert await speaker.status(*FILE, step) == status, step

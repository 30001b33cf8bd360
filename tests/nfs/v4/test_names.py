"""Finding, making, moving and listing names."""

import os

import pytest

from tests.support.requirements import require_root
from tests.targets.helpers import mode_of, put
from ulps.nfs.errors import Status
from ulps.nfs.model import FileType
from ulps.nfs.v4.wire import files
from ulps.nfs.v4.wire import operations as ops
from ulps.rpc.credentials import Credentials
from ulps.rpc.messages import AUTH_SYS

from .asking import ask, entries, listing, mask, packed
from .speaking import NO_ATTRIBUTES, TERMS, walk

ROOT = ops.PUTROOTFH


@pytest.fixture(autouse=True)
def contents(export):
    put(export / "directory/file", b"data")
    (export / "link").symlink_to("directory")


def creating(kind, name, detail=None, attributes=NO_ATTRIBUTES):
    return ops.CREATE, ((kind, detail), name, attributes)


async def test_moving_about(speaker):
    root, directory = await speaker.handle(), await speaker.handle(b"directory")
    assert await speaker.ok(ops.PUTPUBFH, ops.GETFH) == root
    assert await speaker.ok((ops.PUTFH, directory), ops.LOOKUPP, ops.GETFH) == root
    steps = *walk(b"directory"), ops.SAVEFH, ROOT, ops.RESTOREFH, ops.GETFH
    assert await speaker.ok(*steps) == directory


async def test_refusals(speaker, export):
    handle = await speaker.handle(b"directory")
    forged = handle[:-1] + bytes([handle[-1] ^ 1])
    for status, *steps in [
        (Status.NOFILEHANDLE, ops.GETFH),
        (Status.NOFILEHANDLE, ROOT, ops.RESTOREFH),
        (Status.NOFILEHANDLE, ROOT, (ops.LINK, b"new")),
        (Status.BADHANDLE, (ops.PUTFH, b"abc")),
        (Status.STALE, (ops.PUTFH, bytes(44))),
        (Status.STALE, (ops.PUTFH, forged), listing()),
        (Status.NOENT, ROOT, ops.LOOKUPP),
        (Status.NOENT, *walk(b"missing")),
        (Status.INVAL, *walk(b"")),
        (Status.BADNAME, *walk(b"..")),
        (Status.BADNAME, *walk(b"directory/file")),
        (Status.NAMETOOLONG, *walk(b"n" * 256)),
        (Status.SYMLINK, *walk(b"link", b"file")),
        (Status.SYMLINK, *walk(b"link"), ops.LOOKUPP),
        (Status.NOTDIR, *walk(b"directory", b"file", b"below")),
        (Status.NOTDIR, *walk(b"directory", b"file"), listing()),
        (Status.WRONG_TYPE, ROOT, ops.READLINK),
        (Status.BADTYPE, ROOT, creating(FileType.REGULAR, b"new")),
        (Status.BADTYPE, ROOT, creating(8, b"new")),
        (Status.INVAL, ROOT, creating(FileType.SYMLINK, b"new", b"")),
        (Status.EXIST, ROOT, creating(FileType.DIRECTORY, b"link")),
        (Status.NOTEMPTY, ROOT, (ops.REMOVE, b"directory")),
        (Status.BADNAME, ROOT, ops.SAVEFH, (ops.RENAME, (b"link", b".."))),
        (Status.ISDIR, *walk(b"directory"), ops.SAVEFH, ROOT, (ops.LINK, b"new")),
        (Status.BAD_COOKIE, ROOT, listing(cookie=1)),
        (Status.BAD_COOKIE, ROOT, listing(cookie=2)),
        (Status.TOOSMALL, ROOT, listing(size=20)),
        (Status.NOENT, ROOT, (ops.SECINFO, b"missing")),
        (Status.NOENT, ROOT, (ops.SECINFO_NO_NAME, files.ITS_PARENT)),
    ]:
        reply = await speaker.reply(*steps)
        assert (reply.status, len(reply.results)) == (status, 1 + len(steps)), steps
    assert sorted(os.listdir(export)) == ["directory", "link"]


@pytest.mark.parametrize("step", [(ops.SECINFO, b"link"), (ops.SECINFO_NO_NAME, 0)])
async def test_secinfo_consumes_the_handle(speaker, step):
    assert await speaker.ok(ROOT, step) == [(AUTH_SYS, None)]
    assert await speaker.status(ROOT, step, ops.GETFH) == Status.NOFILEHANDLE


@pytest.mark.parametrize("kind", [FileType.DIRECTORY, FileType.FIFO, FileType.SOCKET])
async def test_create_and_remove(speaker, export, kind):
    before = await ask(speaker, [ROOT], "change")
    step = creating(kind, b"new", attributes=packed(mode=0o751))
    _, made, handle = await speaker.each(ROOT, step, ops.GETFH)
    assert (made.attributes_set, mode_of(export / "new")) == (mask("mode"), 0o751)
    assert made.directory.before == before != made.directory.after
    assert made.directory.after == await ask(speaker, [ROOT], "change")
    assert await ask(speaker, [(ops.PUTFH, handle)], "type") == kind
    await speaker.ok(ROOT, (ops.REMOVE, b"new"))
    assert not (export / "new").exists()


async def test_symlink_link_and_rename(speaker, export):
    step = creating(FileType.SYMLINK, b"new", b"../\xff")
    assert await speaker.ok(ROOT, step, ops.READLINK) == b"../\xff"
    await speaker.ok(*walk(b"directory", b"file"), ops.SAVEFH, ROOT, (ops.LINK, b"second"))
    steps = ROOT, ops.SAVEFH, (ops.LOOKUP, b"directory"), (ops.RENAME, (b"second", b"third"))
    moved = await speaker.ok(*steps)
    assert (export / "directory/third").samefile(export / "directory/file")
    assert moved.source.after == await ask(speaker, [ROOT], "change")
    steps = *walk(b"directory"), ops.SAVEFH, (ops.RENAME, (b"third", b"file"))
    assert all(each.before == each.after for each in await speaker.ok(*steps))


@pytest.mark.parametrize("wanted", [(), ("fileid",), ("fileid", "size", "filehandle")])
async def test_listing_in_pages_that_fit_the_session(bench, export, wanted):
    paths = [put(export / "many" / f"{n}{'x' * n}", bytes(n)) for n in range(100)]
    speaker = await bench.client(terms=TERMS._replace(max_response=700))
    found = await entries(speaker, walk(b"many"), *wanted)
    assert found.keys() == {path.name.encode() for path in paths}
    for path in paths if wanted else ():
        assert found[path.name.encode()]["fileid"] == path.stat().st_ino


async def test_listing_without_the_right_to_search(speaker, export):
    require_root()
    export.chmod(0o755)
    (export / "directory").chmod(0o744)
    steps, who = walk(b"directory"), Credentials(1001, 1001)
    found = await entries(speaker, steps, "rdattr_error", "filehandle", who=who)
    assert found == {b"file": {"rdattr_error": Status.ACCES}}
    assert await speaker.status(*steps, listing("filehandle"), who=who) == Status.ACCES

"""Nothing that a client sends leads outside the export."""

import os
import threading
from contextlib import suppress

import pytest
import trio

from ulps.nfs.errors import Status
from ulps.nfs.model import CreateMode, FileType, NewAttributes

from .helpers import ME, create, mode_of, put, read, refused, walk, write


@pytest.fixture
def secret(tmp_path):
    path = put(tmp_path / "outside/secret", b"secret", mode=0o640)
    before = path.stat()
    yield path
    assert path.stat().st_ctime_ns == before.st_ctime_ns
    assert os.listdir(path.parent) == ["secret"]


async def test_root_is_its_own_parent(tree):
    assert await walk(tree, "../..") == tree.root
    root = await tree.getattr(tree.root)
    entries, _ = await tree.readdir(ME, tree.root, 0, 10, with_nodes=True)
    assert {(each.name, each.handle, each.fileid) for each in entries} == {
        (b".", tree.root, root.fileid),
        (b"..", tree.root, root.fileid),
    }


@pytest.mark.parametrize("name", ["../outside/secret", "../outside/new", "{secret}", "", "a\0b"])
async def test_a_name_is_one_component(tree, secret, name):
    name, root, new = name.format(secret=secret).encode(), tree.root, NewAttributes()
    file = (await create(tree, b"file")).handle
    for call in (
        lambda: tree.lookup(ME, root, name),
        lambda: tree.create(ME, root, name, CreateMode.UNCHECKED, NewAttributes(size=0)),
        lambda: tree.mkdir(ME, root, name, new),
        lambda: tree.symlink(ME, root, name, b"target", new),
        lambda: tree.mknod(ME, root, name, FileType.FIFO, new),
        lambda: tree.link(ME, file, root, name),
        lambda: tree.remove(ME, root, name),
        lambda: tree.rmdir(ME, root, name),
        lambda: tree.rename(ME, root, name, root, b"stolen"),
        lambda: tree.rename(ME, root, b"file", root, name),
    ):
        with refused(Status.ACCES):
            await call()


@pytest.mark.parametrize("name", [b".", b".."])
async def test_dots_cannot_be_changed(tree, name):
    with refused(Status.EXIST):
        await tree.create(ME, tree.root, name, CreateMode.UNCHECKED, NewAttributes())
    with refused(Status.INVAL):
        await tree.rename(ME, tree.root, name, tree.root, b"stolen")
    with refused(Status.ISDIR):
        await tree.remove(ME, tree.root, name)


async def test_symlinks_are_never_followed(tree, export, secret):
    (export / "file").symlink_to(secret)
    (export / "directory").symlink_to(secret.parent)
    (export / "dangling").symlink_to(secret.parent / "new")
    link = await walk(tree, "file")
    assert await tree.readlink(link) == bytes(secret)
    for call in (
        lambda: read(tree, link),
        lambda: write(tree, link, b"bad"),
        lambda: tree.setattr(ME, link, NewAttributes(size=0)),
    ):
        with refused(Status.INVAL):
            await call()
    with refused(Status.NOTDIR):
        await walk(tree, "directory/secret")
    for name in (b"file", b"dangling"):
        with refused(Status.EXIST):
            await tree.create(ME, tree.root, name, CreateMode.UNCHECKED, NewAttributes(size=0))
    await tree.setattr(ME, link, NewAttributes(mode=0o777, uid=ME.uid, mtime_ns=5))
    await tree.link(ME, link, tree.root, b"second")
    assert (export / "second").lstat().st_mtime_ns == 5
    assert mode_of(secret) == 0o640


async def test_symlink_swapped_in_during_operations_leads_nowhere(tree, export, secret):
    put(export / "directory/secret", b"public")
    (export / "link").symlink_to(secret.parent)
    directory = await walk(tree, "directory")
    done = threading.Event()

    def swap():
        while not done.is_set():
            for old, new in (("directory", "aside"), ("link", "directory")):
                (export / old).rename(export / new)
            for old, new in (("directory", "link"), ("aside", "directory")):
                (export / old).rename(export / new)
            done.wait(0.0005)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, swap)
        try:
            seen = []
            while len(seen) < 200:
                await trio.lowlevel.checkpoint()
                with suppress(OSError):
                    file = (await tree.lookup(ME, directory, b"secret")).handle
                    await tree.setattr(ME, file, NewAttributes(mode=0o600))
                    seen.append(await read(tree, file))
        finally:
            done.set()
    assert set(seen) == {b"public"}


@pytest.mark.parametrize("moved", ["directory", "directory/file"])
async def test_open_file_that_is_moved_out_is_stale_at_once(tree, export, tmp_path, moved):
    put(export / "directory/file", b"data")
    file = await walk(tree, "directory/file")
    assert await read(tree, file) == b"data"
    (export / moved).rename(tmp_path / "out")
    with refused(Status.STALE):
        await read(tree, file)


async def test_forged_handles_are_refused(tree, export, secret, open_tree):
    handle = (await create(tree, b"file")).handle
    for position in range(1, len(handle)):
        forged = bytearray(handle)
        forged[position] ^= 1
        with refused(Status.STALE):
            await tree.getattr(bytes(forged))
    for malformed in (b"", handle[:-1], handle + b"\0", b"\x02" + handle[1:]):
        with refused(Status.BADHANDLE):
            await tree.getattr(malformed)
    async with open_tree(secret.parent) as other:
        foreign = await walk(other, "secret")
    with refused(Status.STALE):
        await read(tree, foreign)


async def test_a_fifo_is_never_opened(tree, export):
    fifo = (await tree.mknod(ME, tree.root, b"fifo", FileType.FIFO, NewAttributes()))[0].handle
    for call in (
        lambda: read(tree, fifo),
        lambda: write(tree, fifo, b"data"),
        lambda: tree.commit(ME, fifo),
        lambda: tree.setattr(ME, fifo, NewAttributes(size=0)),
    ):
        with refused(Status.INVAL):
            await call()
    with refused(Status.NOTDIR):
        await tree.readdir(ME, fifo, 0, 1, with_nodes=False)
    await tree.setattr(ME, fifo, NewAttributes(mode=0o644))
    with pytest.raises(OSError, match="No such device"):  # It has no reader.
        os.open(export / "fifo", os.O_WRONLY | os.O_NONBLOCK)

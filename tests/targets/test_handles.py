"""A handle names one file for as long as that file is in the export, and nothing afterwards."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from ulps.nfs.errors import Status
from ulps.nfs.model import MAX_HANDLE, NewAttributes
from ulps.targets import linux
from ulps.targets.files import index

from .helpers import ME, create, put, read, refused, walk, write


@pytest.fixture
def searches(caplog):
    caplog.set_level(logging.INFO)
    return lambda: caplog.text.count("searched the export")


async def test_handles_survive_renames_made_while_the_server_is_down(anywhere, open_tree):
    put(anywhere / "a/b/file", b"kept")
    async with open_tree(anywhere) as tree:
        directory, file = await walk(tree, "a/b"), await walk(tree, "a/b/file")
    assert len(file) <= MAX_HANDLE
    (anywhere / "a/b/file").rename(anywhere / "a/b/renamed")
    (anywhere / "x").mkdir()
    (anywhere / "a").rename(anywhere / "x/y")
    async with open_tree(anywhere) as tree:
        assert await read(tree, file) == b"kept"
        assert (await tree.lookup(ME, directory, b"renamed")).handle == file
        assert (await tree.lookup(ME, directory, b"..")).handle == await walk(tree, "x/y")


async def test_handle_follows_local_renames_while_the_server_runs(anywhere, open_tree):
    put(anywhere / "0/file", b"kept")
    async with open_tree(anywhere) as tree:
        file = await walk(tree, "0/file")
        for step in range(4):
            assert await read(tree, file) == b"kept"
            (anywhere / str(step)).rename(anywhere / str(step + 1))


async def test_clients_renames_and_removals_need_no_search(anywhere, open_tree, searches):
    put(anywhere / "a/file", b"kept")
    async with open_tree(anywhere) as tree:
        directory, file = await walk(tree, "a"), await walk(tree, "a/file")
        await tree.rename(ME, tree.root, b"a", tree.root, b"b")
        await tree.link(ME, file, tree.root, b"link")
        await tree.remove(ME, tree.root, b"link")
        assert await read(tree, file) == b"kept"
        await tree.remove(ME, directory, b"file")
        await tree.rmdir(ME, tree.root, b"b")
        for handle in (file, directory):
            with refused(Status.STALE):
                await tree.getattr(handle)
    assert searches() == 0


async def test_handle_outlives_the_hard_link_that_it_was_found_by(anywhere, open_tree):
    (anywhere / "far").mkdir()
    (anywhere / "far/other").hardlink_to(put(anywhere / "known", b"kept"))
    async with open_tree(anywhere) as tree:
        file = await walk(tree, "known")
        await tree.remove(ME, tree.root, b"known")
        assert await read(tree, file) == b"kept"
        assert await walk(tree, "far/other") == file


@pytest.mark.parametrize("generation", ["kernel handle", "birth time"])
async def test_handle_never_reaches_a_file_that_reuses_the_inode(
    anywhere, open_tree, generation, monkeypatch
):
    if generation == "birth time":
        monkeypatch.setattr(linux, "kernel_handle", lambda _: None)
    born = put(anywhere / "file", b"old").stat().st_ctime_ns
    async with open_tree(anywhere) as tree:
        old = await walk(tree, "file")
    while (anywhere / "file").stat().st_ctime_ns == born:
        (anywhere / "file").unlink()
        put(anywhere / "file", b"new")
    async with open_tree(anywhere) as tree:
        with refused(Status.STALE):
            await read(tree, old)
        assert await read(tree, await walk(tree, "file")) == b"new"


async def test_open_file_is_stale_as_soon_as_it_is_replaced(anywhere, open_tree):
    put(anywhere / "file", b"old")
    async with open_tree(anywhere) as tree:
        old = await walk(tree, "file")
        assert await read(tree, old) == b"old"
        put(anywhere / "draft", b"new").rename(anywhere / "file")
        with refused(Status.STALE):
            await write(tree, old, b"bad")
    assert (anywhere / "file").read_bytes() == b"new"


async def test_one_search_answers_every_miss_and_every_stale_handle(export, open_tree, searches):
    paths = [put(export / f"{n % 7}/{n}", b"%d" % n) for n in range(60)]
    async with open_tree(export) as tree:
        handles = [await walk(tree, path.relative_to(export)) for path in paths]
    for path in paths[::2]:
        path.unlink()

    async def check(n):
        if n % 2:
            assert await read(tree, handles[n]) == b"%d" % n
        else:
            with refused(Status.STALE):
                await read(tree, handles[n])

    async with open_tree(export) as tree:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for n in range(len(paths)):
                    nursery.start_soon(check, n)
    assert searches() == 1


async def test_files_that_overflow_the_index_are_found_again(export, open_tree, monkeypatch):
    monkeypatch.setattr(index, "MAX_FILES", 8)
    async with open_tree(export) as tree:
        handles = []
        for n in range(40):
            put(export / f"{n % 3}/{n}", b"%d" % n)
            handles.append(await walk(tree, f"{n % 3}/{n}"))
            assert await read(tree, handles[n // 2]) == b"%d" % (n // 2)


async def test_handle_and_contents_survive_a_copy_up(export, overlay, open_tree):
    put(export / "directory/file", b"lower")
    merged = overlay()
    async with open_tree(merged) as tree:
        file = await walk(tree, "directory/file")
        assert await read(tree, file) == b"lower"
        await write(tree, file, b"upper")
        assert await read(tree, file) == b"upper"
        assert await walk(tree, "directory/file") == file
    async with open_tree(merged) as tree:
        assert await read(tree, file) == b"upper"


async def test_filesystems_mounted_below_the_export_are_served(export, mounted, open_tree):
    for name in "ab":
        (export / name).mkdir()
    root = mounted((export / "a", "tmpfs", ""), (export / "b", "tmpfs", ""), at=export)
    for name in "ab":
        put(root / name / "file", name.encode())
    async with open_tree(root) as tree:
        handles = [await walk(tree, path) for path in ("a", "b", "a/file", "b/file")]
    async with open_tree(root) as tree:
        assert len({(await tree.getattr(handle)).fileid for handle in handles}) == len(handles)
        assert [await read(tree, handle) for handle in handles[2:]] == [b"a", b"b"]
        assert (await tree.lookup(ME, handles[0], b"..")).handle == tree.root
        with refused(Status.XDEV):
            await tree.rename(ME, handles[0], b"file", handles[1], b"moved")


async def test_paths_may_be_longer_than_the_kernel_takes(export, open_tree):
    async with open_tree(export) as tree:
        directory = tree.root
        for _ in range(20):
            directory = (await tree.mkdir(ME, directory, b"d" * 250, NewAttributes()))[0].handle
        file = (await create(tree, b"file", directory=directory)).handle
        await write(tree, file, b"deep")
    async with open_tree(export) as tree:
        assert await read(tree, file) == b"deep"


def open_under(directory):
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith(str(directory))]


async def test_deleted_file_is_let_go_without_further_calls(tree, export):
    await write(tree, (await create(tree, b"file")).handle, b"uncommitted")
    assert open_under(export / "file")
    (export / "file").unlink()
    with trio.fail_after(60):
        while open_under(export / "file"):  # noqa: ASYNC110
            await trio.sleep(0.05)


async def test_closing_leaves_nothing_open(export, open_tree):
    async with open_tree(export) as tree:
        await write(tree, (await create(tree, b"file")).handle, b"data")
    assert open_under(export) == []

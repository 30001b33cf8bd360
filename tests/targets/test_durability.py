"""Stable means that a sync has succeeded."""

import pytest

from ulps.nfs.errors import Status
from ulps.nfs.model import NewAttributes, Stability

from .helpers import ME, create, refused, write


async def test_stable_writes_and_commits_sync(tree, syncs):
    file = (await create(tree, b"file")).handle
    syncs.take()
    unstable = await write(tree, file, b"data")
    assert (unstable.stability, syncs.take()) == (Stability.UNSTABLE, [])
    assert (await tree.commit(ME, file))[1] == unstable.verifier
    assert syncs.take() == ["file"]
    for stability in (Stability.DATA_SYNC, Stability.FILE_SYNC):
        assert (await write(tree, file, b"data", stability=stability)).stability >= stability
        assert syncs.take() == ["file"]


async def test_changes_to_names_and_attributes_are_synced(tree, syncs):
    syncs.take()
    directory = (await tree.mkdir(ME, tree.root, b"sub", NewAttributes()))[0].handle
    assert syncs.take() == ["sub", "export"]
    file = (await create(tree, b"file")).handle
    assert syncs.take() == ["file", "export"]
    await tree.setattr(ME, file, NewAttributes(mode=0o644))
    assert syncs.take() == ["file"]
    await tree.rename(ME, tree.root, b"file", directory, b"file")
    assert syncs.take() == ["sub", "export"]
    await tree.remove(ME, directory, b"file")
    assert syncs.take() == ["sub"]


@pytest.mark.parametrize("call", ["commit", "write", "setattr"])
async def test_failed_sync_is_never_later_taken_for_success(tree, syncs, call):
    file = (await create(tree, b"file")).handle
    written = await write(tree, file, b"data")
    syncs.failures = 1
    with refused(Status.IO):
        await {
            "commit": lambda: tree.commit(ME, file),
            "write": lambda: write(tree, file, b"more", stability=Stability.FILE_SYNC),
            "setattr": lambda: tree.setattr(ME, file, NewAttributes(mode=0o644)),
        }[call]()
    assert (await tree.commit(ME, file))[1] != written.verifier


async def test_closing_flushes_and_a_restart_changes_the_verifier(export, open_tree, syncs):
    async with open_tree(export) as tree:
        file = (await create(tree, b"file")).handle
        written = await write(tree, file, b"data")
        syncs.take()
    assert syncs.take() == ["file"]
    async with open_tree(export) as tree:
        assert (await tree.commit(ME, file))[1] != written.verifier


async def test_failed_flush_is_reported(export, open_tree, syncs):
    async def write_and_close():
        async with open_tree(export) as tree:
            await write(tree, (await create(tree, b"file")).handle, b"data")
            syncs.failures = 1

    with pytest.raises(OSError, match="cannot flush written data"):
        await write_and_close()


async def test_tmpfs_pays_for_no_sync(export, mounted, open_tree, syncs):
    async with open_tree(mounted((export, "tmpfs", ""))) as tree:
        syncs.take()
        file = (await create(tree, b"file")).handle
        assert (await write(tree, file, b"data")).stability == Stability.FILE_SYNC
        await tree.commit(ME, file)
    assert syncs.take() == []

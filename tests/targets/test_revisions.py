"""Every change shows, even where the ctime stands still."""

from ulps.nfs.model import CreateMode, NewAttributes, XattrMode
from ulps.targets.files.revisions import GENERATION_SIZE, Revisions

from .helpers import ME, create, write


async def test_each_change_gives_a_new_revision(tree):
    root, source = tree.root, (await create(tree, b"source", size=1)).handle
    file = (await create(tree, b"file")).handle
    of_the_file = [
        lambda: write(tree, file, b"data"),
        lambda: tree.setattr(ME, file, NewAttributes(mode=0o640)),
        lambda: tree.create(ME, root, b"file", CreateMode.UNCHECKED, NewAttributes(size=1)),
        lambda: tree.allocate(ME, file, 0, 9),
        lambda: tree.deallocate(ME, file, 0, 9),
        lambda: tree.copy(ME, source, 0, file, 0, 1),
        lambda: tree.setxattr(ME, file, b"name", b"", XattrMode.EITHER),
        lambda: tree.removexattr(ME, file, b"name"),
    ]
    of_both = [
        lambda: tree.link(ME, file, root, b"second"),
        lambda: tree.rename(ME, root, b"second", root, b"third"),
        lambda: tree.remove(ME, root, b"third"),
    ]
    for change in of_the_file + of_both:
        handles = [file, root] if change in of_both else [file]
        before = [(await tree.getattr(handle)).revision for handle in handles]
        await change()
        for handle, revision in zip(handles, before, strict=True):
            assert (await tree.getattr(handle)).revision > revision > 0


async def test_opening_an_existing_file_changes_nothing(tree):
    file = await create(tree, b"file")
    root = await tree.getattr(tree.root)
    again, change = await tree.create(ME, tree.root, b"file", CreateMode.UNCHECKED, NewAttributes())
    assert (again, change.after) == (file, root)


def test_only_recent_revisions_are_kept():
    revisions = Revisions()
    for fileid in range(2 * GENERATION_SIZE + 1):
        revisions.advance(fileid)
    assert revisions.of(0) == 0
    assert revisions.of(GENERATION_SIZE) > 0

"""Extended attributes."""

import os

from tests.support.requirements import require_root
from ulps.nfs.errors import Status
from ulps.nfs.model import XattrMode
from ulps.rpc.credentials import Credentials

from .helpers import ME, put, refused, walk

BOB = Credentials(1002, 2002)
EITHER = XattrMode.EITHER


async def test_only_the_user_namespace_is_reached(tree, export):
    require_root()
    path = put(export / "file")
    os.setxattr(path, "trusted.secret", b"1")
    file = await walk(tree, "file")
    with refused(Status.NOXATTR):
        await tree.getxattr(ME, file, b"trusted.secret")
    await tree.setxattr(ME, file, b"trusted.\xff", b"2", EITHER)
    assert await tree.listxattr(ME, file) == [b"trusted.\xff"]
    assert os.getxattr(path, b"user.trusted.\xff") == b"2"
    for name, status in (
        (b"", Status.INVAL),
        (b"\0", Status.INVAL),
        (b"n" * 251, Status.NAMETOOLONG),
    ):
        with refused(status):
            await tree.setxattr(ME, file, name, b"", EITHER)


async def test_a_symlink_is_not_followed(tree, export, tmp_path):
    outside = put(tmp_path / "outside")
    os.setxattr(outside, "user.name", b"value")
    (export / "link").symlink_to(outside)
    link = await walk(tree, "link")
    assert await tree.listxattr(ME, link) == []
    with refused(Status.NOXATTR):
        await tree.getxattr(ME, link, b"name")
    with refused(Status.PERM):
        await tree.removexattr(ME, link, b"name")
    assert os.getxattr(outside, "user.name") == b"value"


async def test_rights_follow_the_mode(tree, export):
    require_root()
    path = put(export / "file", mode=0o644)
    os.setxattr(path, "user.name", b"value")
    file = await walk(tree, "file")
    with refused(Status.ACCES):
        await tree.setxattr(BOB, file, b"name", b"", EITHER)
    with refused(Status.ACCES):
        await tree.removexattr(BOB, file, b"name")
    assert await tree.getxattr(BOB, file, b"name") == b"value"
    path.chmod(0o600)
    with refused(Status.ACCES):
        await tree.getxattr(BOB, file, b"name")
    with refused(Status.ACCES):
        await tree.listxattr(BOB, file)


async def test_changes_are_synced(tree, export, syncs):
    syncs.take()
    put(export / "file")
    file = await walk(tree, "file")
    await tree.setxattr(ME, file, b"name", b"", EITHER)
    await tree.removexattr(ME, file, b"name")
    assert syncs.take() == ["file", "file"]


async def test_a_filesystem_without_them_says_so(tree, export, mounted, open_tree):
    assert tree.has_xattrs
    async with open_tree(mounted((export, "ramfs", ""))) as plain:
        assert not plain.has_xattrs

"""A server that is root gives each caller exactly the rights that POSIX does."""

import os
import struct

import pytest

from tests.support.requirements import require_root
from ulps.nfs.errors import Status
from ulps.nfs.model import NOW, FileType, NewAttributes, Permission
from ulps.rpc.credentials import Credentials

from .helpers import ME, create, mode_of, put, read, refused, walk, write

ALICE = Credentials(1001, 2001, (3000,))
BOB = Credentials(1002, 2002)
BOB_IN_ALICES_GROUP = BOB._replace(groups=(7, ALICE.gid))


@pytest.fixture(autouse=True)
def open_export(export):
    require_root()
    export.chmod(0o777)


def acl(*entries):
    """Linux's attribute format, from (tag, permissions, id) triples."""
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


async def test_reading_and_writing_follow_the_mode(tree, export):
    path = put(export / "file", b"data", 0o640, ALICE)
    file = await walk(tree, "file")
    assert await read(tree, file, BOB_IN_ALICES_GROUP) == b"data"
    await write(tree, file, b"data", ALICE)
    with refused(Status.ACCES):
        await read(tree, file, BOB)
    with refused(Status.ACCES):
        await write(tree, file, b"x", BOB_IN_ALICES_GROUP)
    with refused(Status.ACCES):
        await tree.setattr(BOB, file, NewAttributes(size=0))
    assert (await tree.access(BOB_IN_ALICES_GROUP, file))[0] == Permission.READ
    path.chmod(0o601)
    with refused(Status.ACCES):
        await read(tree, file, BOB_IN_ALICES_GROUP)
    assert await read(tree, file, BOB) == b"data"  # To run it.


async def test_owner_reads_and_writes_whatever_the_mode(tree, export):
    file = (await create(tree, b"file", ALICE, mode=0)).handle
    await write(tree, file, b"data", ALICE)
    await tree.setattr(ALICE, file, NewAttributes(size=3))
    assert await read(tree, file, ALICE) == b"dat"
    assert (await tree.access(ALICE, file))[0] == Permission(0)
    assert mode_of(export / "file") == 0


async def test_acls_hold(tree, export):
    path = put(export / "file", b"data", 0o644)
    denies_bob = acl((1, 6, -1), (2, 0, BOB.uid), (4, 4, -1), (0x10, 4, -1), (0x20, 4, -1))
    os.setxattr(path, "system.posix_acl_access", denies_bob)
    file = await walk(tree, "file")
    assert await read(tree, file, ALICE) == b"data"
    with refused(Status.ACCES):
        await read(tree, file, BOB)
    os.setxattr(export, "system.posix_acl_default", acl((1, 7, -1), (4, 5, -1), (0x20, 0, -1)))
    assert (await create(tree, b"new", ALICE, mode=0o666)).attributes.mode == 0o640


async def test_directories_guard_their_names(tree, export):
    put(export / "directory/file")
    directory = await walk(tree, "directory")
    (export / "directory").chmod(0o744)
    entries, _ = await tree.readdir(BOB, directory, 0, 10, with_nodes=True)
    assert [entry.handle for entry in entries] == [None] * 3
    for name in (b"file", b".."):
        with refused(Status.ACCES):
            await tree.lookup(BOB, directory, name)
    (export / "directory").chmod(0o711)
    assert (await tree.access(BOB, directory))[0] == Permission.LOOKUP
    for call in (
        lambda: tree.readdir(BOB, directory, 0, 10, with_nodes=False),
        lambda: create(tree, b"new", BOB, directory),
        lambda: tree.remove(BOB, directory, b"file"),
    ):
        with refused(Status.ACCES):
            await call()


async def test_sticky_directory_protects_others_files(tree, export):
    export.chmod(0o1777)
    await create(tree, b"file", ALICE, mode=0o666)
    with refused(Status.PERM):
        await tree.remove(BOB, tree.root, b"file")
    with refused(Status.PERM):
        await tree.rename(BOB, tree.root, b"file", tree.root, b"other")
    await tree.remove(ALICE, tree.root, b"file")


async def test_new_files_belong_to_the_caller_or_the_setgid_directory(tree, export):
    made = (await create(tree, b"plain", ALICE)).attributes
    assert (made.uid, made.gid) == (ALICE.uid, ALICE.gid)
    assert (await create(tree, b"roots", Credentials(0, 5))).attributes.gid == 5
    os.chown(export, 0, 4000)
    export.chmod(0o2777)
    made = (await tree.mkdir(ALICE, tree.root, b"sub", NewAttributes(mode=0o777)))[0].attributes
    assert (made.uid, made.gid, made.mode) == (ALICE.uid, 4000, 0o2777)


async def test_only_root_gives_files_away_or_makes_devices(tree, export):
    file = (await create(tree, b"file", ALICE, mode=0o666)).handle
    for who, new in (
        (ALICE, NewAttributes(uid=BOB.uid)),
        (ALICE, NewAttributes(gid=BOB.gid)),
        (BOB, NewAttributes(mode=0o777)),
        (BOB, NewAttributes(mtime_ns=1)),
    ):
        with refused(Status.PERM):
            await tree.setattr(who, file, new)
    await tree.setattr(BOB, file, NewAttributes(atime_ns=NOW, mtime_ns=NOW))
    await tree.setattr(BOB, file, NewAttributes(size=0, mtime_ns=NOW))
    assert (await tree.setattr(ALICE, file, NewAttributes(gid=3000))).after.gid == 3000
    assert (await tree.setattr(ME, file, NewAttributes(uid=BOB.uid))).after.uid == BOB.uid
    with refused(Status.PERM):
        await create(tree, b"gift", ALICE, uid=0, mode=0o4755)
    with refused(Status.PERM):
        await tree.mknod(
            ALICE, tree.root, b"null", FileType.CHARACTER_DEVICE, NewAttributes(), 1, 3
        )
    assert os.listdir(export) == ["file"]


async def test_refused_setattr_truncates_nothing(tree, export):
    path = put(export / "file", b"data", 0o666, ALICE)
    for new in (NewAttributes(size=0, mode=0o600), NewAttributes(size=0, mtime_ns=1)):
        with refused(Status.PERM):
            await tree.setattr(BOB, await walk(tree, "file"), new)
    assert path.read_bytes() == b"data"


async def test_writing_and_truncating_clear_set_id_bits(tree, export):
    path = put(export / "file", b"data", 0o6777, ALICE)
    file = await walk(tree, "file")
    assert (await write(tree, file, b"x")).change.after.mode == 0o6777
    assert (await write(tree, file, b"x", BOB)).change.after.mode == 0o777
    path.chmod(0o6777)
    assert (await tree.setattr(BOB, file, NewAttributes(size=1))).after.mode == 0o777


@pytest.mark.parametrize("who", [Credentials(0xFFFFFFFF, 1), Credentials(1, 0xFFFFFFFF)])
async def test_id_that_the_kernel_ignores_does_not_leave_the_caller_root(tree, export, who):
    with refused(Status.ACCES):
        await create(tree, b"file", who)
    assert os.listdir(export) == []


async def test_server_is_itself_again_after_each_call(tree, export):
    def identity():
        with open("/proc/thread-self/status") as status:
            return [line for line in status if line.startswith(("Uid", "Gid", "Groups", "Cap"))]

    before = identity()
    with refused(Status.NOENT):
        await tree.lookup(ALICE, tree.root, b"missing")
    assert identity() == before

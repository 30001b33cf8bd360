"""What the NFSv3 and MOUNT programs add to a tree: sizes of listings, terms of use, statuses."""

import errno
import os
from functools import partial

import pytest

from tests.support.commands import Server
from ulps.nfs.errors import Status, error_for, status_of
from ulps.nfs.model import CreateMode, FileType, NewAttributes, Permission, Stability
from ulps.nfs.v3 import mount_wire, wire
from ulps.rpc.client import open_rpc_client
from ulps.rpc.credentials import Credentials
from ulps.rpc.tcp import connect_over_tcp

ME = Credentials.of_this_process()


class Raw:
    def __init__(self, rpc):
        self.rpc = rpc

    async def __call__(self, procedure, arguments, who=ME):
        return await self.rpc.call(procedure, who, arguments)

    async def ok(self, procedure, arguments, who=ME):
        status, results = await self(procedure, arguments, who)
        assert status == Status.OK
        return results

    async def root(self):
        return (await self.ok(mount_wire.MNT, b"/")).root


def connect(server):
    host, _, port = server.address.rpartition(":")
    return open_rpc_client(partial(connect_over_tcp, host, int(port)), server.address, 30)


@pytest.fixture
async def raw(server):
    async with connect(server) as rpc:
        yield Raw(rpc)


@pytest.mark.parametrize("size", [600, 1024, 4096, 1 << 20])
@pytest.mark.parametrize("procedure", [wire.READDIR, wire.READDIRPLUS], ids=["plain", "plus"])
async def test_listings_fit_the_size_asked_for(raw, export, procedure, size):
    names = {b"%d" % number + b"n" * (number % 250) for number in range(400)}
    for name in names:
        (export / os.fsdecode(name)).touch()
    root, listed, cookie, at_end = await raw.root(), [], 0, False
    sizes = (size,) if procedure is wire.READDIR else (size, size)
    while not at_end:
        listing = await raw.ok(procedure, (root, cookie, bytes(8), *sizes))
        assert len(procedure.results.to_bytes((Status.OK, listing))) <= size
        listed += [entry.name for entry in listing.entries]
        cookie, at_end = listing.entries[-1].cookie if listing.entries else 0, listing.at_end
    assert sorted(name for name in listed if name not in (b".", b"..")) == sorted(names)


async def test_a_listing_with_no_room_is_too_small(raw, export):
    (export / "name").touch()
    status, _ = await raw(wire.READDIR, (await raw.root(), 0, bytes(8), 100))
    assert status == Status.TOOSMALL


async def test_mount_goes_below_the_export_but_only_to_directories(raw, export):
    (export / "a/b").mkdir(parents=True)
    (export / "file").touch()
    (export / "link").symlink_to("/")
    below = await raw.ok(mount_wire.MNT, b"//a/./b/")
    assert (await raw.ok(wire.GETATTR, below.root)).fileid == (export / "a/b").stat().st_ino
    assert (await raw.ok(mount_wire.MNT, b"/../..")).root == await raw.root()
    for path, status in [
        (b"/file", Status.NOTDIR),
        (b"/link", Status.NOTDIR),
        (b"/c", Status.NOENT),
    ]:
        assert await raw(mount_wire.MNT, path) == (status, None)
    assert await raw(mount_wire.EXPORT, None) == [(b"/", [])]
    assert await raw(mount_wire.DUMP, None) == []
    assert await raw(mount_wire.UMNTALL, None) is None


async def test_bad_arguments_draw_their_statuses(raw, export):
    (export / "file").write_bytes(b"kept")
    root = await raw.root()
    file = (await raw.ok(wire.LOOKUP, (root, b"file"))).handle
    for procedure, arguments, status in [
        (wire.GETATTR, b"", Status.STALE),
        (wire.GETATTR, bytes(64), Status.STALE),
        (wire.LOOKUP, (root, b"n" * 256), Status.NAMETOOLONG),
        (wire.MKNOD, ((root, b"new"), (FileType.REGULAR, None)), Status.BADTYPE),
        (wire.WRITE, (file, 0, 9, Stability.UNSTABLE, b"lost"), Status.INVAL),
        (wire.SETATTR, (file, NewAttributes(size=0), 1), Status.NOT_SYNC),
        (wire.LINK, (file, (bytes(32), b"new")), Status.STALE),
    ]:
        assert (await raw(procedure, arguments))[0] == status
    assert (export / "file").read_bytes() == b"kept"
    assert os.listdir(export) == ["file"]


async def test_the_filesystem_describes_itself(raw, export):
    root, local = await raw.root(), os.statvfs(export)
    assert (await raw.ok(wire.FSSTAT, root)).usage.total_bytes == local.f_blocks * local.f_frsize
    assert (await raw.ok(wire.PATHCONF, root)).max_name == local.f_namemax
    assert (await raw.ok(wire.FSINFO, root)).max_write == 1 << 20


async def test_a_read_only_export_refuses_every_change(export):
    (export / "file").write_bytes(b"kept")
    (export / "directory").mkdir()
    new = NewAttributes(mode=0o700)
    with Server(export, "--read-only", "--no-root-squash") as server:
        async with connect(server) as rpc:
            raw = Raw(rpc)
            root = await raw.root()
            file = (await raw.ok(wire.LOOKUP, (root, b"file"))).handle
            place = (root, b"new")
            for procedure, arguments in [
                (wire.SETATTR, (file, NewAttributes(size=0), None)),
                (wire.WRITE, (file, 0, 1, Stability.FILE_SYNC, b"x")),
                (wire.CREATE, (place, (CreateMode.GUARDED, new))),
                (wire.MKDIR, (place, new)),
                (wire.SYMLINK, (place, new, b"target")),
                (wire.MKNOD, (place, (FileType.FIFO, new))),
                (wire.REMOVE, (root, b"file")),
                (wire.RMDIR, (root, b"directory")),
                (wire.RENAME, ((root, b"file"), place)),
                (wire.LINK, (file, place)),
            ]:
                assert (await raw(procedure, arguments))[0] == Status.ROFS
            assert (await raw.ok(wire.ACCESS, (file, 0x3F))).allowed == Permission.READ
            assert (await raw.ok(wire.READ, (file, 0, 9))).data == b"kept"


@pytest.mark.parametrize(
    ("status", "kind", "code"),
    [
        (Status.NOENT, FileNotFoundError, errno.ENOENT),
        (Status.ACCES, PermissionError, errno.EACCES),
        (Status.NOTEMPTY, OSError, errno.ENOTEMPTY),
        (Status.BADHANDLE, OSError, errno.ESTALE),
        (4242, OSError, errno.EIO),
    ],
)
def test_a_status_becomes_the_usual_error_and_is_kept(status, kind, code):
    error = error_for(status)
    assert isinstance(error, kind)
    assert (error.errno, error.status, status_of(error)) == (code, status, status)

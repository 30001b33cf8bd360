"""What is stable stays, what is not is sent again, and a full disk is reported."""

import errno
import os
import random

import pytest

import ulps
from tests.api.servers import Forgetful, raises_errno, serving
from tests.api.test_writeback import overwrite
from tests.mount.mounts import mounted, opened
from tests.support.commands import ULPS, Server, wait_until
from tests.support.requirements import require_fuse
from tests.support.routes import every_route
from tests.support.trees import MIB
from tests.targets.conftest import private_mounts


class Unreliable(Forgetful):
    """Restarts before any write or commit, by chance."""

    def __init__(self, tree):
        super().__init__(tree)
        self.chance = random.Random(1813)
        self.forgotten = 0

    def restart_by_chance(self):
        if self.chance.random() < 0.15:
            self.forgotten += len(self.unstable)
            self.restart()

    async def write(self, *arguments):
        self.restart_by_chance()
        return await super().write(*arguments)


@every_route
async def test_client_resends_what_the_server_forgets(export, route):
    chance, expected = random.Random(route), bytearray()
    async with (
        serving(Unreliable, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
        await fs.open("f", "w+b") as file,
    ):
        for _ in range(12):
            for _ in range(chance.randint(1, 6)):
                offset, data = chance.randrange(30_000), chance.randbytes(chance.randint(1, 20_000))
                await file.pwrite(data, offset)
                overwrite(expected, offset, data)
            server.restart_by_chance()
            await file.fsync()
            server.restart()
            assert (export / "f").read_bytes() == expected
    assert server.forgotten


@pytest.mark.parametrize("route", ["iwarp+3", "tcp+4.2"])
async def test_failed_fdatasync_is_not_success_then_or_later(served, monkeypatch):
    def fail_once(descriptor):
        monkeypatch.undo()
        raise OSError(errno.EIO, "the disk failed")

    async with ulps.open_filesystem(served.url) as fs:
        file = await fs.open("f", "wb")
        await file.write(b"doomed")
        monkeypatch.setattr(os, "fdatasync", fail_once)
        for call in (file.fsync, file.fsync, file.aclose):
            with raises_errno(errno.EIO):
                await call()


@pytest.mark.parametrize("route", ["roce+3", "iwarp+4.2"])
async def test_full_disk_is_reported_and_room_can_be_made(export, tmp_path, route):
    require_fuse()
    too_much = b"x" * (2 * MIB)

    def write_through(path, finish):
        with opened(path, os.O_WRONLY | os.O_CREAT) as file:
            os.write(file, too_much)
            finish(file)

    with private_mounts([(export, "tmpfs", "size=1m")]) as root:
        enter = "nsenter", f"--mount={root.parent}/ns/mnt"
        with (
            Server(export, "--no-root-squash", ulps=(*enter, ULPS)) as server,
            mounted(server.url(route), tmp_path / "mnt") as mount,
        ):
            async with ulps.open_filesystem(server.url(route)) as fs:
                with raises_errno(errno.ENOSPC):
                    await fs.write_bytes("f", too_much)
                file = await fs.open("f", "wb")
                with raises_errno(errno.ENOSPC):
                    await file.write(too_much)
                with raises_errno(errno.ENOSPC):
                    await file.aclose()
                await fs.unlink("f")
            for finish in (os.fsync, lambda file: None):
                with raises_errno(errno.ENOSPC):
                    write_through(mount.path / "f", finish)
                (mount.path / "f").unlink()
                # The kernel may tell us of the close later, and until then the file is kept.
                wait_until(lambda: os.statvfs(mount.path).f_bavail, "room")
            (mount.path / "f").write_bytes(b"fits")
            assert (mount.path / "f").read_bytes() == b"fits"

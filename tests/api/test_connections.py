"""Versions, small inline limits and connections that break."""

import os
from functools import partial

import pytest

import ulps
from tests.api.servers import Wrapper, serving
from tests.support.routes import EVERY_ROUTE, every_route
from ulps.nfs import connect


@pytest.mark.parametrize(
    ("asked", "used"), [(None, "4.2"), (4, "4.2"), ("4.2", "4.2"), ("4.1", "4.1"), (3, "3")]
)
@pytest.mark.parametrize("route", ["iwarp"])
async def test_version_in_use(served, asked, used):
    async with ulps.open_filesystem(served.url, version=asked) as fs:
        assert fs.version == used


@pytest.mark.parametrize("route", [r for r in EVERY_ROUTE if not r.startswith("tcp")])
async def test_large_replies_pass_the_smallest_inline_limit(served, monkeypatch):
    smallest = partial(connect.connect_over_rdma, inline_size=1024)
    monkeypatch.setattr(connect, "connect_over_rdma", smallest)
    names = [f"{number:03}".ljust(250, "n") for number in range(500)]
    for name in names:
        (served.path / name).touch()
    async with ulps.open_filesystem(served.url) as fs:
        assert sorted(await fs.listdir()) == names
        await fs.symlink("t" * 3000, "link")
        assert await fs.readlink("link") == os.readlink(served.path / "link") == "t" * 3000
        async with await fs.open("f", "w+b") as file:
            for size in range(700, 1100, 3):
                data = bytes([size % 251]) * size
                await file.pwrite(data, 0)
                assert await file.pread(size, 0) == (served.path / "f").read_bytes() == data
        if fs.version == "4.2":
            await fs.setxattr("f", "user.long", b"v" * 3000)
            assert await fs.getxattr("f", "user.long") == b"v" * 3000


class Interrupted(Wrapper):
    """Does the work, and holds the answer back until the client has lost its connection."""

    performed = 0

    async def rename(self, *arguments):
        return await self._interrupt(self.tree.rename(*arguments))

    async def remove(self, *arguments):
        return await self._interrupt(self.tree.remove(*arguments))

    async def _interrupt(self, work):
        self.performed += 1
        result = await work
        await self.connections.cut_and_await_another()
        return result


@every_route
async def test_call_whose_reply_is_lost_happens_once(export, route):
    (export / "old").touch()
    async with (
        serving(Interrupted, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
    ):
        await fs.rename("old", "new")
        assert (os.listdir(export), server.performed) == (["new"], 1)
        await fs.unlink("new")
        assert (os.listdir(export), server.performed) == ([], 2)
    assert len(server.connections.cutters) == 3

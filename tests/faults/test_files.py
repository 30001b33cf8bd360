"""Our NFS client against a server with faults."""

import errno
import random

import pytest
import trio

import ulps
from tests.support.routes import every_route
from ulps.rpc.service import MAX_CALLS


async def strike(server, times=1):
    while server.faults_injected < times:  # noqa: ASYNC110 (there is no event)
        await trio.sleep(0.005)


@every_route
async def test_storage_errors_change_nothing_and_end_when_lifted(start_files, export, route):
    (export / "file").write_bytes(b"old")
    server, url = await start_files(route, fault="medium-error:on=read")

    async def overwrite(data):
        async with await fs.open("file", "r+b") as file:
            await file.pwrite(data, 0)
            await file.fsync()

    async with ulps.open_filesystem(url) as fs:
        with pytest.raises(OSError, match="Input/output error"):
            await fs.read_bytes("file")
        for fault, code in (("no-space", errno.ENOSPC), ("medium-error", errno.EIO)):
            server.set_faults(fault)
            with pytest.raises(OSError, match="file") as caught:
                await overwrite(b"bad")
            assert caught.value.errno == code
            assert (export / "file").read_bytes() == b"old"
        server.set_faults("medium-error:on=flush")
        with pytest.raises(OSError, match="Input/output error"):
            await overwrite(bytes(3 << 20))
        server.set_faults()
        await overwrite(b"new")
        assert (await fs.read_bytes("file"))[:3] == b"new"


@every_route
async def test_disconnects_repeat_no_change_and_lose_no_data(start_files, export, route):
    data = random.Random(1).randbytes(300_000)
    server, url = await start_files(route)
    async with ulps.open_filesystem(url) as fs:
        server.set_faults("disconnect:on=read+write+flush+other,rate=0.3,seed=1")
        for name in "abc":
            await fs.mkdir(name)
            await fs.write_bytes("file", data)
            await fs.rename("file", f"{name}/file")
            assert await fs.read_bytes(f"{name}/file") == data
        assert server.faults_injected >= 3
        server.set_faults()
    assert [path.read_bytes() for path in export.glob("*/file")] == [data] * 3


@every_route
async def test_a_lost_reply_never_comes_but_the_connection_goes_on(start_files, export, route):
    (export / "file").write_bytes(b"data")
    server, url = await start_files(route, fault="loss:on=read,count=1")
    async with ulps.open_filesystem(url) as fs, await fs.open("file") as file:

        async def read_in_vain():
            await file.pread(4, 0)
            pytest.fail("the reply came")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_in_vain)
            await strike(server)
            assert await file.pread(4, 0) == b"data"
            nursery.cancel_scope.cancel()


async def test_lost_replies_do_not_use_up_a_connection(start_files):
    server, url = await start_files("tcp+3")
    async with ulps.open_filesystem(url) as fs, trio.open_nursery() as nursery:
        server.set_faults(f"loss:on=other,count={MAX_CALLS + 1}")
        for number in range(MAX_CALLS + 1):
            nursery.start_soon(fs.stat, f"missing-{number}")
        await strike(server, MAX_CALLS + 1)
        assert await fs.listdir() == []
        nursery.cancel_scope.cancel()


async def test_a_delayed_reply_holds_up_no_other_and_leaves_when_lifted(start_files, export, route):
    (export / "file").write_bytes(b"data")
    server, url = await start_files(route, fault="delay:on=read,time=3600s")
    found = []
    async with ulps.open_filesystem(url) as fs, trio.open_nursery() as nursery:

        async def read():
            found.append(await fs.read_bytes("file"))

        nursery.start_soon(read)
        await strike(server)
        assert await fs.listdir() == ["file"]
        assert not found
        server.set_faults()
    assert found == [b"data"]

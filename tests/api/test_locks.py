"""Byte-range locks belong to an open file, and guard its writes."""

import errno
from contextlib import asynccontextmanager

import pytest
import trio

import ulps
from tests.api.servers import Forgetful, Full, Gated, raises_errno, serving
from tests.support.routes import only_version

on_v4 = only_version("4.2")


@asynccontextmanager
async def rivals(url):
    """One file, open through two clients."""
    async with (
        ulps.open_filesystem(url) as one,
        ulps.open_filesystem(url) as other,
        await one.open("f", "a+b") as first,
        await other.open("f", "r+b") as second,
    ):
        yield first, second


async def is_free(file, length=0, offset=0, *, exclusive=True):
    try:
        await file.lock(length, offset, exclusive=exclusive, wait=False)
    except BlockingIOError:
        return False
    await file.unlock(length, offset)
    return True


@on_v4
async def test_ranges_exclude_split_and_downgrade(served):
    async with rivals(served.url) as (first, second):
        await first.lock(10, 5)
        await first.unlock(2, 8)
        await first.lock(1, 14, exclusive=False)
        await first.lock(0, 17)
        free = [offset for offset in range(19) if await is_free(second, 1, offset)]
        assert free == [0, 1, 2, 3, 4, 8, 9, 15, 16]
        assert await is_free(second, 1, 14, exclusive=False)
        assert not await is_free(second, 1, 13, exclusive=False)
        assert not await is_free(second, 1, (1 << 63) - 1)
        await first.unlock()
        assert await is_free(second)


@pytest.mark.parametrize("route", ["iwarp+4.1", "tcp+4.2"])
async def test_each_open_file_is_an_owner(served):
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f", "wb") as holder:
        await holder.lock()
        for _ in range(2):  # closing another descriptor would end a POSIX lock
            async with await fs.open("f") as rival:
                with pytest.raises(BlockingIOError) as caught:
                    await rival.lock(exclusive=False, wait=False)
    assert caught.value.filename == "f"


@on_v4
async def test_waiters_take_turns(served):
    async def count(file):
        for _ in range(10):
            await file.lock()
            await file.pwrite(b"%2d" % (int(await file.pread(2, 0) or 0) + 1), 0)
            await file.unlock()

    async with rivals(served.url) as files, trio.open_nursery() as nursery:
        for file in files:
            nursery.start_soon(count, file)
    assert (served.path / "f").read_bytes() == b"20"


@on_v4
async def test_waiting_can_be_cancelled(served):
    async with rivals(served.url) as (first, second):
        await first.lock()
        with trio.move_on_after(0.1) as waiting:
            await second.lock()
        assert waiting.cancelled_caught
        await first.unlock()
        await second.lock(1, wait=False)  # which follows the cancelled call
        assert await is_free(first, 0, 1)


@on_v4
@pytest.mark.parametrize("ending", ["unlock", "downgrade", "aclose", "left open"])
async def test_next_holder_finds_the_writes_stable(export, route, ending):
    async with (
        serving(Forgetful, export, route) as server,
        ulps.open_filesystem(server.url) as other,
        await other.open("f", "w+b") as rival,
    ):
        async with ulps.open_filesystem(server.url) as fs:
            file = await fs.open("f", "r+b")
            await file.lock()
            await file.pwrite(b"guarded", 0)
            server.restart()
            if ending == "downgrade":
                await file.lock(exclusive=False)
            elif ending != "left open":
                await getattr(file, ending)()
            if ending != "left open":
                assert await is_free(rival, exclusive=False)
                assert (export / "f").read_bytes() == b"guarded"
        assert await is_free(rival)
    assert (export / "f").read_bytes() == b"guarded"


@on_v4
async def test_cancelled_holder_keeps_its_lock_until_its_write_lands(export, route):
    async def hold(file):
        async with file:
            await file.lock()
            await file.pwrite(b"late", 0)

    async with serving(Gated, export, route) as server, rivals(server.url) as (first, second):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold, first)
            await server.arrived.wait()
            nursery.cancel_scope.cancel()
        try:
            assert [await is_free(second) for _ in range(3)] == [False] * 3
        finally:
            server.released.set()
        await second.lock()
        assert await second.pread(4, 0) == b"late"


@on_v4
async def test_failed_commit_keeps_the_lock_until_close(export, route):
    async with serving(Full, export, route) as server, rivals(server.url) as (first, second):
        await first.lock()
        await first.pwrite(b"x", 0)
        with raises_errno(errno.ENOSPC):
            await first.unlock()
        assert not await is_free(second)
        with raises_errno(errno.ENOSPC):
            await first.aclose()
        assert await is_free(second)


@on_v4
async def test_lock_outlives_a_restart(server, route):
    async with rivals(server.url(route)) as (first, second):
        await first.lock()
        server.kill()
        server.start()
        await first.pwrite(b"still mine", 0)
        assert not await is_free(second)


@on_v4
async def test_lost_lock_is_reported_and_stops_writes(server, route):
    (server.directory / "f").write_bytes(b"kept")
    async with ulps.open_filesystem(server.url(route)) as fs:
        file = await fs.open("f", "r+b")
        await file.lock()
        server.kill()
        [record] = server.state_dir.rglob("clients")
        record.unlink()  # so that nothing can be reclaimed
        server.start()
        for call in (file.pwrite(b"lost", 0), file.pread(1, 0), file.truncate(0), file.unlock()):
            with raises_errno(errno.ENOLCK):
                await call
        with raises_errno(errno.ENOLCK):
            await file.aclose()
        assert (server.directory / "f").read_bytes() == b"kept"
        async with await fs.open("f", "r+b") as file:
            await file.lock(wait=False)
            await file.pwrite(b"anew", 0)


@on_v4
async def test_misuse(served):
    async with ulps.open_filesystem(served.url) as fs:
        async with await fs.open("f", "wb") as writer, await fs.open("f") as reader:
            for call in (reader.lock(), writer.lock(exclusive=False)):
                with raises_errno(errno.EBADF):
                    await call
            for call in (writer.lock(-1), writer.lock(2, (1 << 63) - 1), writer.unlock(0, -1)):
                with raises_errno(errno.EINVAL):
                    await call
            await reader.unlock()
        with pytest.raises(ValueError, match="closed"):
            await writer.lock()


@only_version("3")
async def test_version_3_says_that_it_has_no_locks(served):
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f", "wb") as file:
        with raises_errno(errno.EOPNOTSUPP) as caught:
            await file.lock()
    assert "need NFS version 4.1" in caught.value.strerror

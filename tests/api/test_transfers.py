"""Bytes arrive intact, whatever their number and whatever the server does meanwhile."""

import array
import errno
import os
import random
from dataclasses import replace

import pytest
import trio

import ulps
from tests.api.servers import Forgetful, Gated, Wrapper, raises_errno, serving
from tests.support.routes import every_route
from ulps.nfs.errors import Status, error_for
from ulps.nfs.model import Change, Written
from ulps.rpc.rdma_wire import INLINE_SIZE

MIB = 1 << 20
DATA = random.Random(0).randbytes(11 * MIB + 3)


@every_route
async def test_sizes_around_the_inline_limit(served):
    sizes = [*range(1, 10), *range(INLINE_SIZE - 300, INLINE_SIZE + 301), MIB + 1]
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f", "w+b") as file:
        for size in sizes:
            data = DATA[size : 2 * size]
            assert await file.pwrite(data, 0) == size
            assert (served.path / "f").read_bytes() == data
            assert await file.pread(size, 0) == data


@pytest.mark.parametrize("size", [0, MIB - 1, MIB, 2 * MIB, len(DATA)])
@every_route
async def test_whole_files(served, size):
    async with ulps.open_filesystem(served.url) as fs:
        assert await fs.write_bytes("f", DATA[:size]) == size
        assert (served.path / "f").read_bytes() == DATA[:size]
        assert await fs.read_bytes("f") == DATA[:size]
        async with await fs.open("f") as file:
            assert await file.pread(1 << 70, 1) == DATA[1:size]
            assert await file.pread(5, (1 << 63) - 1) == b""


async def test_read_finds_what_was_added_after_open(served):
    (served.path / "f").write_bytes(b"a")
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f") as file:
        (served.path / "f").write_bytes(DATA)
        assert await file.read() == DATA


async def test_any_buffer_is_written_and_text_harms_nothing(served):
    numbers = array.array("I", range(100))
    async with ulps.open_filesystem(served.url) as fs:
        assert await fs.write_bytes("f", numbers) == 400
        with pytest.raises(TypeError):
            await fs.write_bytes("f", "text")
    assert (served.path / "f").read_bytes() == numbers.tobytes()


async def test_tasks_append_without_overwriting_each_other(served):
    async def append(fs, letter):
        async with await fs.open("log", "ab") as file:
            for _ in range(10):
                await file.write(letter * 3)

    async with ulps.open_filesystem(served.url) as fs, trio.open_nursery() as nursery:
        for letter in (b"a", b"b", b"c"):
            nursery.start_soon(append, fs, letter)
    assert bytes(sorted((served.path / "log").read_bytes())) == b"a" * 30 + b"b" * 30 + b"c" * 30


class Stingy(Wrapper):
    @property
    def limits(self):
        return replace(self.tree.limits, max_read=4096, max_write=4096)

    async def read(self, who, handle, offset, buffer):
        return await self.tree.read(who, handle, offset, buffer[:1001])

    async def write(self, who, handle, offset, data, stability):
        return await self.tree.write(who, handle, offset, data[:999], stability)


async def test_short_reads_and_writes_are_continued(export, route):
    async with serving(Stingy, export, route) as server, ulps.open_filesystem(server.url) as fs:
        await fs.write_bytes("f", DATA[:50_000])
        assert (export / "f").read_bytes() == DATA[:50_000]
        assert await fs.read_bytes("f") == DATA[:50_000]


class Stuck(Wrapper):
    async def read(self, who, handle, offset, buffer):
        return 0, False

    async def write(self, who, handle, offset, data, stability):
        return Written(Change(), 0, stability, bytes(8))


async def test_server_that_makes_no_progress_is_an_error(export, route):
    async with serving(Stuck, export, route) as server, ulps.open_filesystem(server.url) as fs:
        with raises_errno(errno.EIO):
            await fs.write_bytes("f", b"x")
        with raises_errno(errno.EIO):
            await fs.read_bytes("f")


@pytest.mark.parametrize("ending", ["fsync", "aclose", "left open", "exception"])
async def test_forgotten_writes_are_sent_again(export, route, ending):
    async def write_across_restarts(server):
        async with ulps.open_filesystem(server.url) as fs:
            file = await fs.open("f", "wb")
            buffer = bytearray(DATA[: 2 * MIB])
            await file.pwrite(buffer, 0)
            buffer[:] = bytes(len(buffer))
            server.restart()
            await file.pwrite(b"newer", 5)
            server.restart()
            assert (export / "f").read_bytes() == b""
            if ending == "exception":
                raise KeyError
            if ending != "left open":
                await getattr(file, ending)()
                assert (export / "f").stat().st_size == 2 * MIB

    async with serving(Forgetful, export, route) as server:
        if ending == "exception":
            with pytest.raises(KeyError):
                await write_across_restarts(server)
        else:
            await write_across_restarts(server)
    assert (export / "f").read_bytes() == DATA[:5] + b"newer" + DATA[10 : 2 * MIB]


async def test_reads_and_appends_see_forgotten_writes(export, route):
    async with (
        serving(Forgetful, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
        await fs.open("f", "a+b") as file,
    ):
        await file.pwrite(b"first", 2)
        await file.pwrite(b"F", 2)
        server.restart()
        assert (await fs.stat("f")).st_size == 7
        assert await file.pread(2, 0) == b"\0\0"
        assert await file.pread(2, 3) == b"ir"
        assert await fs.read_bytes("f") == b"\0\0First"
        await file.write(b" second")
    assert (export / "f").read_bytes() == b"\0\0First second"


@pytest.mark.parametrize("how", ["file", "path", "open"])
async def test_resend_does_not_undo_a_truncation(export, route, how):
    async with (
        serving(Forgetful, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
        await fs.open("f", "wb") as file,
    ):
        await file.pwrite(b"doomed", 0)
        cut = {
            "file": (file.truncate, 0),
            "path": (fs.truncate, "f", 0),
            "open": (fs.open, "f", "wb"),
        }
        await cut[how][0](*cut[how][1:])
        server.restart()
    assert (export / "f").read_bytes() == b""


@every_route
async def test_open_file_outlives_a_killed_server(server, route):
    async with ulps.open_filesystem(server.url(route)) as fs, await fs.open("f", "w+b") as file:
        await file.write(DATA[:MIB])
        server.kill()
        os.truncate(server.directory / "f", 0)  # as a power cut might
        server.start()
        await file.write(b"more")
    assert (server.directory / "f").read_bytes() == DATA[:MIB] + b"more"


async def test_closing_works_after_unlink(served):
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f", "wb") as file:
        await file.write(b"scratch")
        await fs.unlink("f")
    assert os.listdir(served.path) == []


async def test_cancelled_write_does_not_land_on_a_later_one(export, route):
    async with serving(Gated, export, route) as server, ulps.open_filesystem(server.url) as fs:
        file = await fs.open("f", "wb")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(file.pwrite, b"old old", 0)
            await server.arrived.wait()
            nursery.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(file.pwrite, b"new", 0)
            for _ in range(5):
                await fs.stat("f")
            server.released.set()
    assert (export / "f").read_bytes() == b"new old"


@every_route
async def test_cancelling_at_any_step_leaves_the_connection_usable(served):
    data = DATA[: 2 * MIB + 1]

    async def work(fs, finished):
        await fs.write_bytes("scratch", data)
        async with await fs.open("scratch", "r+b") as file:
            await file.pwrite(b"x", 1)
            await file.read()
        finished.set()

    (served.path / "kept").write_bytes(DATA[:70_000])
    async with ulps.open_filesystem(served.url) as fs:
        finished, steps = trio.Event(), 0
        while not finished.is_set():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work, fs, finished)
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            assert await fs.read_bytes("kept") == DATA[:70_000]
            steps += 1 + steps // 6
    assert (served.path / "scratch").read_bytes() == data[:1] + b"x" + data[2:]


async def test_large_directory_lists_each_name_once(served):
    names = [f"file-{number:05}" for number in range(20_000)]
    (served.path / names[0]).touch()
    for name in names[1:]:
        os.link(served.path / names[0], served.path / name)
    async with ulps.open_filesystem(served.url) as fs:
        assert sorted(entry.name for entry in await fs.scandir()) == names


class Awkward(Wrapper):
    """Lists two names at a time with no attributes, and refuses the first cookie that it gets."""

    refused = False

    async def readdir(self, who, directory, cookie, count, *, with_nodes):
        if cookie and not self.refused:
            self.refused = True
            raise error_for(Status.BAD_COOKIE)
        return await self.tree.readdir(who, directory, cookie, 2, with_nodes=False)


async def test_listing_copes_with_an_awkward_server(export, route):
    for size, name in enumerate("abcde"):
        (export / name).write_bytes(bytes(size))
    async with (
        serving(Awkward, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
    ):
        sizes = [(entry.name, entry.stat().st_size) for entry in await fs.scandir()]
    assert sorted(sizes) == list(zip("abcde", range(5), strict=True))
    assert server.refused


class Circular(Wrapper):
    async def readdir(self, who, directory, cookie, count, *, with_nodes):
        entries, _ = await self.tree.readdir(who, directory, 0, count, with_nodes=with_nodes)
        [entry] = [each for each in entries if each.name == b"f"]
        return [entry._replace(cookie=cookie % 2 + 3)], False  # NFSv4 reserves 1 and 2


async def test_endless_listing_is_an_error(export, route):
    (export / "f").touch()
    async with (
        serving(Circular, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
    ):
        with raises_errno(errno.ELOOP):
            await fs.listdir()

import errno
import os
import pty
import random
import signal
import stat
import subprocess
from contextlib import suppress

import pytest
import trio

from tests.api.servers import Wrapper, serving
from tests.commands.running import complaint, output, run_beside
from tests.support.commands import ULPS, background, run_ulps
from tests.support.transports import version_of
from tests.support.trees import MIB, describe, make_tree
from ulps.nfs.model import Entry


@pytest.fixture
def local(tmp_path):
    (tmp_path / "local").mkdir()
    return tmp_path / "local"


async def cp(*arguments, **options):
    return output(await run_beside("cp", *arguments, **options))


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_tree_goes_up_across_and_down(served, local):
    tree = make_tree(local / "tree", sizes=[0, 1, MIB, 10 * MIB + 1], long_names=3)
    (tree / "sizes/1").chmod(0o4500)
    (tree / "a/b").chmod(0o500)
    await cp("-r", tree, served.url)
    await cp("-r", served.url_of("tree"), served.url_of("second"))
    await cp("-r", served.url_of("second/"), local)
    for copy in (served.path / "tree", served.path / "second", local / "second"):
        assert describe(copy) == describe(tree)
        assert mode_of(copy / "sizes/1") == mode_of(copy / "a/b") == 0o500


async def test_tree_merges_into_an_existing_one(served, local):
    for top, name in ((local, "new"), (served.path, "old")):
        (top / "d").mkdir()
        (top / "d" / name).touch()
        (top / "d/both").write_text(name)
        (top / "d/link").symlink_to(name)
    await cp("-r", f"{local}/.", served.url)
    assert sorted(os.listdir(served.path / "d")) == ["both", "link", "new", "old"]
    assert (served.path / "d/both").read_text() == os.readlink(served.path / "d/link") == "new"


async def test_existing_file_keeps_its_mode_and_the_link_to_it(served, local):
    for top in (served.path, local):
        (top / "old").write_text("old and longer")
        (top / "old").chmod(0o606)
        (top / "link").symlink_to("old")
    (local / "new").write_text("new")
    await cp(local / "new", served.url_of("link"))
    await cp(served.url_of("link"), local / "link")
    for top in (served.path, local):
        assert ((top / "old").read_text(), mode_of(top / "old")) == ("new", 0o606)
        assert (top / "link").is_symlink()


async def test_pipes_work_at_the_local_end(served):
    await cp("/dev/stdin", served.url_of("f"), input="piped")
    assert await cp(served.url_of("f"), "/dev/stdout") == "piped"


async def test_file_is_not_copied_onto_itself(served):
    (served.path / "f").write_text("kept")
    for target in (served.url, served.path / "f"):
        assert "same file" in complaint(await run_beside("cp", served.url_of("f"), target))
    assert (served.path / "f").read_text() == "kept"


async def test_directory_is_not_copied_into_itself(served):
    (served.path / "d/inner").mkdir(parents=True)
    done = await run_beside("cp", "-r", served.path / "d", served.url_of("d/inner"))
    assert "into itself" in complaint(done)


async def test_wrong_kind_of_file(served, local):
    (local / "f").touch()
    assert "add -r" in complaint(await run_beside("cp", served.url, local))
    assert "no such dir" in complaint(await run_beside("cp", local / "f", served.url_of("d/")))
    line = complaint(await run_beside("cp", local / "f", served.url_of("d/f")))
    assert line == "ulps: 127.0.0.1:/d/f: No such file or directory"
    os.mkfifo(local / "a-fifo")
    assert "a-fifo: not copied" in complaint(await run_beside("cp", "-r", local, served.url))
    assert os.listdir(served.path / "local") == ["f"]


class Failing(Wrapper):
    async def read(self, who, handle, offset, buffer):
        if offset >= 2 * MIB:
            raise OSError(errno.EIO, "bad sector")
        return await self.tree.read(who, handle, offset, buffer)

    async def write(self, who, handle, offset, data, stability):
        if offset >= 2 * MIB:
            raise OSError(errno.ENOSPC, "full")
        return await self.tree.write(who, handle, offset, data, stability)


async def test_failed_copy_changes_nothing(export, route, local):
    for top in (export, local):
        (top / "big").write_bytes(bytes(5 * MIB))
        (top / "old").write_text("old")
    before = describe(local)
    async with serving(Failing, export, route) as server:
        up = complaint(await run_beside("cp", local / "big", server.url_of("old")))
        down = complaint(await run_beside("cp", server.url_of("big"), local / "old"))
    assert up == "ulps: 127.0.0.1:/old: No space left on device"
    assert down == "ulps: 127.0.0.1:/big: Input/output error"
    assert describe(export) == describe(local) == before


async def test_stopped_copy_leaves_nothing(export, route, local):
    writing = trio.Event()

    class Watched(Wrapper):
        async def write(self, *arguments):
            writing.set()
            return await self.tree.write(*arguments)

    os.mkfifo(local / "fifo")
    async with serving(Watched, export, route) as server:
        command = (ULPS, "cp", local / "fifo", server.url)
        with (
            open(local / "fifo", "r+b", buffering=0) as fifo,
            background(*command, stderr=subprocess.PIPE) as process,
        ):
            fifo.write(b"the start")
            await writing.wait()
            process.terminate()
            _, errors = await trio.to_thread.run_sync(process.communicate)
    assert (process.returncode, errors) == (128 + signal.SIGTERM, b"")
    assert os.listdir(export) == []


async def test_server_cannot_name_a_file_outside_the_destination(export, route, local):
    class Climbing(Wrapper):
        async def readdir(self, who, directory, cookie, count, *, with_nodes):
            handle, attributes = await self.tree.lookup(who, directory, b"f")
            return [Entry(1, b"../escaped", 1, attributes, handle)], True

    (export / "f").touch()
    async with serving(Climbing, export, route) as server:
        line = complaint(await run_beside("cp", "-r", server.url, local / "copy"))
    assert "a name that no file can have" in line
    assert os.listdir(local) == []


async def test_link_from_an_earlier_copy_is_not_followed(served, local):
    (local / "precious").write_text("kept")
    (served.path / "a").symlink_to(local / "precious")
    (served.path / "b").symlink_to(local)
    await cp("-r", served.url, local / "copy")
    for name in "ab":
        (served.path / name).unlink()
    (served.path / "a").write_text("overwritten")
    (served.path / "b").mkdir()
    (served.path / "b/precious").write_text("overwritten")
    assert "in the way" in complaint(await run_beside("cp", "-r", served.url, local / "copy"))
    assert (local / "precious").read_text() == "kept"


def test_terminal_gets_a_progress_bar(server, local, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (local / "[red]\a").write_bytes(bytes(3 * MIB))
    screen, terminal = pty.openpty()
    shown = b""
    with background(ULPS, "cp", local / "[red]\a", server.url("tcp"), stderr=terminal) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # EIO marks the end
            while data := reader.read(4096):
                shown += data
        assert process.wait() == 0
    assert rb"[red]\x07" in shown
    assert b"3.0/3.0 MiB" in shown


def test_local_copy_needs_no_server(local):
    (local / "a:b").write_text("text")
    run_ulps("cp", "a:b", "c", cwd=local)
    assert (local / "c").read_text() == "text"


async def traffic_of_copy(url_of, export, local):
    """Copy a file from one URL to another, and return how many bytes crossed the wire."""
    data = random.Random(5).randbytes(3 * MIB + 1)
    (export / "original").write_bytes(data)
    (export / "original").chmod(0o440)
    await cp(url_of("original"), url_of("copy"), "--pcap", local / "traffic")
    assert ((export / "copy").read_bytes(), mode_of(export / "copy")) == (data, 0o440)
    assert sorted(os.listdir(export)) == ["copy", "original"]
    return (local / "traffic").stat().st_size


async def test_copy_within_a_server_stays_there_on_version_4_2(served, route, local):
    traffic = await traffic_of_copy(served.url_of, served.path, local)
    assert traffic < MIB / 10 if version_of(route) == "4.2" else traffic > 6 * MIB


@pytest.mark.parametrize("route", ["tcp+4.2"])
@pytest.mark.parametrize("refusal", [errno.EOPNOTSUPP, errno.EXDEV])
async def test_server_that_will_not_copy_is_read_and_written(export, route, local, refusal):
    class Unwilling(Wrapper):
        async def copy(self, *_):
            raise OSError(refusal, "no")

    async with serving(Unwilling, export, route) as server:
        assert await traffic_of_copy(server.url_of, export, local) > 6 * MIB


@pytest.mark.parametrize("route", ["tcp+4.2"])
async def test_short_copies_are_continued_and_a_failed_one_changes_nothing(export, route, local):
    class Piecemeal(Wrapper):
        room = 4 * MIB

        async def copy(self, who, source, offset, to, to_offset, length):
            if offset >= self.room:
                raise OSError(errno.ENOSPC, "full")
            return await self.tree.copy(who, source, offset, to, to_offset, min(length, MIB - 1))

    async with serving(Piecemeal, export, route) as server:
        assert await traffic_of_copy(server.url_of, export, local) < MIB / 10
        before, server.room = describe(export), MIB
        done = await run_beside("cp", server.url_of("original"), server.url_of("third"))
    assert complaint(done) == "ulps: 127.0.0.1:/third: No space left on device"
    assert describe(export) == before

"""Servers that restart or run out of room, and a mount's own limits."""

import errno
import os
import random
import resource
import subprocess
import sys

import pytest

from tests.mount.mounts import mounted, opened
from tests.support.commands import PATIENCE, Server
from tests.support.routes import every_route, rdma_routes
from tests.support.trees import MIB


def test_open_files_survive_a_rename_and_a_restart(export, mount_point, route):
    (export / "parent/inner").mkdir(parents=True)
    (export / "parent/inner/f").write_text("before")
    with (
        Server(export, ordinary_user=True) as server,
        mounted(server.url(route), mount_point),
        opened(mount_point / "parent/inner", os.O_RDONLY) as directory,
        opened(mount_point / "parent/inner/f", os.O_RDWR) as f,
    ):
        (mount_point / "parent").rename(mount_point / "moved")
        server.stop()
        (export / "moved").rename(export / "moved again")
        server.start()
        assert os.read(f, 100) == b"before"
        os.write(f, b" and after")
        os.fsync(f)
        assert os.listdir(directory) == ["f"]
        path = export / "moved again/inner/f"
        assert path.read_text() == "before and after"

        path.unlink()
        path.write_text("successor")
        os.pwrite(f, b"stray", 0)
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            os.fsync(f)
    assert path.read_text() == "successor"


# A process of its own: starting the server would close a copy of our descriptor, which waits.
WRITER = """
import os, sys
f = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT | os.O_APPEND)
data = bytes(range(251)) * 12_000
os.write(f, data)
print(os.fstat(f).st_size, flush=True)
sys.stdin.read()
os.close(os.open(sys.argv[1], os.O_RDONLY))
os.write(f, b"end")
assert os.pread(f, 1 << 22, 0) == data + b"end"
os.close(f)
"""


@every_route
def test_writes_that_a_crash_loses_are_never_missed(server, export, mount_point, route):
    data = bytes(range(251)) * 12_000
    with mounted(server.url(route), mount_point):
        command = [sys.executable, "-c", WRITER, mount_point / "f"]
        writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert int(writer.stdout.readline()) == len(data)
        server.kill()
        os.truncate(export / "f", 0)  # as if the machine had lost its page cache
        server.start()
        writer.communicate(timeout=PATIENCE)
        assert writer.returncode == 0
    assert (export / "f").read_bytes() == data + b"end"


@rdma_routes
@pytest.mark.parametrize(
    "report", [os.fsync, lambda f: os.close(os.dup(f))], ids=["fsync", "close"]
)
def test_failed_write_is_reported_to_the_writer(server, mount_point, report, route):
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
    with mounted(server.url(route), mount_point):
        with opened(mount_point / "f", os.O_WRONLY | os.O_CREAT) as f:
            os.pwrite(f, b"too far", 9 * MIB)
            assert (mount_point / "f").stat()  # neither this nor a reader takes the error away
            assert (mount_point / "f").read_bytes().strip(b"\0") == b""
            with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
                report(f)
        assert (mount_point / "f").read_bytes() == b""


@rdma_routes
def test_memory_stays_bounded_while_a_large_file_passes(server, mount_point, route):
    block = random.Random(4).randbytes(MIB)
    with mounted(server.url(route), mount_point) as mount:
        with open(mount_point / "f", "wb") as f:
            for _ in range(300):
                f.write(block)
        with open(mount_point / "f", "rb") as f:
            os.posix_fadvise(f.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert [part == block for part in iter(lambda: f.read(MIB), b"")] == [True] * 300
        assert mount.peak_memory() < 200 * MIB
        (mount_point / "f").unlink()

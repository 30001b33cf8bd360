"""Write-behind on a mounted LUN keeps order, loses no error and takes bounded memory."""

import errno
import os
import resource
import subprocess
import sys

import pytest
import trio

from tests.commands.volatile import VolatileStore
from tests.mount.mounts import mounted, opened, paused
from tests.support.commands import PATIENCE, background, end
from tests.support.targets import Target
from tests.support.trees import MIB

WRITE_AND_CLOSE = """
import sys
with open(sys.argv[1], "r+b", buffering=0) as disk:
    disk.write(b"patient")
    print("written", flush=True)
"""


@pytest.fixture
def target(tmp_path):
    with Target(tmp_path / "image", "--size", 256 * MIB) as running:
        yield running


@pytest.fixture
def with_store(nursery, transport, mount_point):
    """Runs a job on the store and a descriptor of its mount, which the job closes."""

    async def run(job):
        def use():
            with mounted(url, mount_point):
                job(store, os.open(mount_point / "disk", os.O_RDWR))

        store = VolatileStore(MIB)
        url = await store.serve(nursery, transport)
        await trio.to_thread.run_sync(use)

    return run


async def test_fsync_and_close_flush_the_lun_with_writes_in_order(with_store):
    def job(store, disk):
        os.pwrite(disk, b"slow" * 1024, 0)
        os.pwrite(disk, b"last" * 1024, 0)
        os.fsync(disk)
        assert store.stable[:4096] == b"last" * 1024
        os.pwrite(disk, b"slow" * 1024, 8192)
        os.close(disk)
        assert store.stable[8192:12288] == b"slow" * 1024

    await with_store(job)


async def test_failed_flush_fails_fsync_and_close(with_store):
    def job(store, disk):
        os.pwrite(disk, b"data", 0)
        store.flush_error = OSError(errno.EIO, "broken")
        for report in (os.fsync, os.close):
            with pytest.raises(OSError, match="Input/output"):
                report(disk)

    await with_store(job)


def fail_writes_beyond(target, size):
    resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_every_writer_hears_of_a_failed_write_once(target, transport, mount_point):
    fail_writes_beyond(target, MIB)
    path = mount_point / "disk"
    with mounted(target.url(transport), mount_point), opened(path, os.O_RDWR) as first:
        second = os.open(path, os.O_WRONLY)
        os.pwrite(first, b"lost", 2 * MIB)
        for report, descriptor in (os.fsync, first), (os.close, second):
            with pytest.raises(OSError, match=r"Input/output|No space"):
                report(descriptor)
        os.pwrite(first, b"kept", 0)
        os.fsync(first)


def test_stopping_reports_a_failure_that_nobody_heard_of(target, transport, mount_point):
    fail_writes_beyond(target, MIB)
    with mounted(target.url(transport), mount_point, stderr=subprocess.PIPE) as mount:
        disk = os.open(mount_point / "disk", os.O_WRONLY)
        os.pwrite(disk, b"lost", 2 * MIB)
        assert end(mount.process) == 1
        assert b"writes to the disk were lost" in mount.process.stderr.read()
        with pytest.raises(OSError, match="not connected"):
            os.close(disk)


def test_writes_wait_for_a_target_that_restarts(target, transport, mount_point, tmp_path):
    with mounted(target.url(transport), mount_point):
        target.kill()
        # Not this process: starting the target would close a copy of the descriptor, and wait.
        command = sys.executable, "-c", WRITE_AND_CLOSE, mount_point / "disk"
        with background(*command, stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline() == b"written\n"
            target.start()
            assert writer.wait(PATIENCE) == 0
        with (tmp_path / "image").open("rb") as image:
            assert image.read(7) == b"patient"


def test_timeout_option_bounds_the_wait(target, transport, mount_point):
    with mounted(target.url(transport), mount_point, "timeout=3"), paused(target):
        disk = os.open(mount_point / "disk", os.O_WRONLY)
        os.pwrite(disk, b"data", 0)
        with pytest.raises(TimeoutError):
            os.close(disk)


def test_memory_is_bounded(target, transport, mount_point):
    piece = b"\xa5" * MIB
    with mounted(target.url(transport), mount_point) as mount:
        with (mount_point / "disk").open("r+b") as disk:
            disk.writelines([piece] * 256)
        with (mount_point / "disk").open("rb") as disk:
            assert all(disk.read(MIB) == piece for _ in range(256))
        assert mount.peak_memory() < 200 * MIB

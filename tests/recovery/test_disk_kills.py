"""A target is killed under load: the application sees no error, and every byte is right."""

import subprocess
import sys
from pathlib import Path

import pytest
import trio

import ulps
from tests.mount.mounts import mounted
from tests.recovery import disk_load
from tests.recovery.crashes import crash_repeatedly, time_for_kills
from tests.recovery.disk_load import SIZE, WORKERS, steps
from tests.support.commands import PATIENCE, end
from tests.support.requirements import require_fuse
from tests.support.targets import Target

pytestmark = time_for_kills


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image"


@pytest.fixture
def target(image, transport):
    with Target(image, "--size", SIZE, devices=[transport]) as running:
        yield running


async def test_through_the_api(target, image, transport):
    model, done, crashing = bytearray(SIZE), [0] * WORKERS, True

    async def work(worker):
        for offset, old, data, flush in steps(worker, model):
            assert await disk.pread(len(old), offset) == old
            await disk.pwrite(data, offset)
            if flush:
                await disk.flush()
            done[worker] += 1
            if not crashing:
                break

    async with ulps.open_disk(target.url(transport)) as disk, trio.open_nursery() as nursery:
        for worker in range(WORKERS):
            nursery.start_soon(work, worker)
        await trio.to_thread.run_sync(crash_repeatedly, target, lambda: min(done))
        crashing = False
    assert image.read_bytes() == model


def test_through_the_mount(target, image, transport, tmp_path):
    require_fuse()
    progress = tmp_path / "progress"
    progress.touch()
    with mounted(target.url(transport), tmp_path / "mnt") as mount:
        # Not this process: starting the target would close a copy of a descriptor, and wait.
        command = sys.executable, Path(disk_load.__file__), mount.path / "disk", image, progress
        with subprocess.Popen(command, stdin=subprocess.PIPE) as load:
            try:
                crash_repeatedly(target, lambda: progress.stat().st_size)
                load.stdin.close()
                assert load.wait(PATIENCE) == 0
            finally:
                end(mount.process)  # Nothing else frees a load that waits for a dead target.
    assert mount.process.returncode == 0

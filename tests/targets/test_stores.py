"""The stores behind a disk, and how images are opened."""

import errno
import os
import random
import subprocess
import tempfile
import threading
import time
from contextlib import aclosing
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.support.commands import end, run
from tests.support.requirements import require, require_programs, require_root
from ulps.targets import MemoryStore
from ulps.targets.disks.image import open_image
from ulps.targets.sizes import parse_size

SIZE = 1 << 20


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "disk.img"
    path.touch()
    os.truncate(path, SIZE)
    return path


@pytest.fixture(params=["file", "memory"])
async def store(request, image):
    if request.param == "memory":
        yield MemoryStore(SIZE)
    else:
        async with aclosing(open_image(image)) as opened:
            yield opened


async def read(store, offset, length):
    buffer = bytearray(b"\xee" * length)
    await store.read(offset, memoryview(buffer))
    return buffer


async def test_a_store_behaves_as_an_array_of_bytes(store):
    chance, model = random.Random(1), bytearray(SIZE)
    for _ in range(200):
        offset = chance.randrange(SIZE)
        length = min(chance.choice([1, 512, 4096, 9000, 300_000]), SIZE - offset)
        assert await read(store, offset, length) == model[offset : offset + length]
        if chance.random() < 0.6:
            model[offset : offset + length] = data = chance.randbytes(length)
            await store.write(offset, memoryview(data))
        else:
            model[offset : offset + length] = bytes(length)
            await store.discard(offset, length)
    assert await read(store, 0, SIZE) == model


async def test_extents_follow_writes_and_discards(store):
    unit = store.allocation_unit
    await store.write(unit, memoryview(b"x" * 3 * unit))
    await store.discard(2 * unit, unit)
    assert [await store.extent(n * unit) for n in range(5)] == [
        *[(False, unit), (True, unit)] * 2,
        (False, SIZE - 4 * unit),
    ]


async def test_an_uncached_read_is_complete(image):
    data = random.Random(2).randbytes(SIZE)
    async with aclosing(open_image(image)) as store:
        await store.write(0, memoryview(data))
        await store.flush()
        with image.open("rb") as file:
            os.posix_fadvise(file.fileno(), SIZE // 2, 0, os.POSIX_FADV_DONTNEED)
        assert await read(store, 0, SIZE) == data


async def test_tmpfs_reads_stay_on_the_loop_when_the_process_is_descheduled(monkeypatch):
    threads, preadv = set(), os.preadv

    def descheduled(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.05)
        return preadv(*arguments)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        async with aclosing(open_image(Path(directory, "disk.img"), size=SIZE)) as store:
            monkeypatch.setattr(os, "preadv", descheduled)
            for _ in range(3):
                await read(store, 0, 512)
    assert threads == {threading.current_thread()}


async def test_a_shrunk_image_fails_and_stays_shrunk(image):
    async with aclosing(open_image(image)) as store:
        os.truncate(image, 4096)
        for call in (
            lambda: read(store, 2048, 4096),
            lambda: store.write(8192, memoryview(b"x")),
            lambda: store.discard(8192, 4096),
            lambda: store.extent(8192),
        ):
            with pytest.raises(OSError, match="shrunk") as caught:
                await call()
            assert caught.value.errno == errno.EIO
    assert image.stat().st_size == 4096


async def test_flushes_share_a_sync_but_never_one_that_began_before_them(image, monkeypatch):
    syncs, may_finish = [], threading.Event()
    async with aclosing(open_image(image)) as store:
        monkeypatch.setattr(os, "fdatasync", lambda _: syncs.append(may_finish.wait(60)))
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(store.flush)
                await trio.testing.wait_all_tasks_blocked()
            may_finish.set()
        assert syncs == [True, True]


async def test_no_flush_succeeds_after_one_has_failed(image, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    store = open_image(image)
    monkeypatch.setattr(os, "fdatasync", fail)
    for call in (store.flush, store.flush, store.aclose):
        with pytest.raises(OSError, match="may have been lost"):
            await call()
        monkeypatch.undo()


async def test_size_creates_a_sparse_image_and_changes_no_other(tmp_path, caplog):
    path = tmp_path / "new.img"
    async with aclosing(open_image(path, size=SIZE)) as store:
        assert (path.stat().st_size, path.stat().st_blocks) == (SIZE, 0)
        await store.write(SIZE - 4, memoryview(b"last"))
    for other in (512, 2 * SIZE):
        await open_image(path, size=other).aclose()
        assert path.read_bytes() == bytes(SIZE - 4) + b"last"
        assert f"instead of {other}" in caplog.text


async def test_qcow2_is_refused_unless_forced(tmp_path):
    require_programs("qemu-img")
    path = tmp_path / "disk.img"
    run("qemu-img", "create", "-f", "qcow2", path, "1M")
    with pytest.raises(OSError, match=r"qcow2.*--force-raw"):
        open_image(path)
    async with aclosing(open_image(path, force_raw=True)) as store:
        assert await read(store, 0, 3) == b"QFI"


def test_only_files_and_block_devices_are_images(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path, tmp_path / "fifo"):
        with pytest.raises(OSError, match="neither a file nor a block device"):
            open_image(path)


@pytest.mark.parametrize("we_write", [False, True])
@pytest.mark.parametrize("they_write", [False, True])
async def test_only_readers_share_an_image(image, we_write, they_write):
    async with aclosing(open_image(image, read_only=not we_write)):
        if we_write or they_write:
            with pytest.raises(OSError, match="in use"):
                open_image(image, read_only=not they_write)
        else:
            await open_image(image, read_only=True).aclose()
    await open_image(image).aclose()


@pytest.mark.parametrize("read_only", [False, True])
async def test_qemu_cannot_write_a_served_image(image, read_only):
    require_programs("qemu-io", "qemu-img")
    async with aclosing(open_image(image, read_only=read_only)):
        for command in (
            ["qemu-io", "-f", "raw", "-c", "write 0 512", image],
            ["qemu-img", "resize", "-f", "raw", image, "2M"],
            ["qemu-img", "create", "-f", "raw", image, "2M"],
        ):
            assert "lock" in run(*command, check=False).stderr
        run("qemu-img", "compare", image, image)
    assert image.read_bytes() == bytes(SIZE)


def test_an_image_that_qemu_writes_is_refused(image):
    require_programs("qemu-io")
    command = ["qemu-io", "-f", "raw", image]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        assert qemu.stdout.read(8) == b"qemu-io>"
        for read_only in (False, True):
            with pytest.raises(OSError, match="in use"):
                open_image(image, read_only=read_only)
        end(qemu)


async def test_a_block_device_is_held_exclusively(image):
    require_root()
    require_programs("losetup")
    attached = run("losetup", "--find", "--show", "--sector-size=4096", image, check=False)
    require(attached.returncode == 0, "needs a loop device")
    device = Path(attached.stdout.strip())
    try:
        async with aclosing(open_image(device)) as store:
            assert (store.size, store.sector_size, store.allocation_unit) == (SIZE, 4096, None)
            with pytest.raises(OSError, match="busy"):
                os.open(device, os.O_RDONLY | os.O_EXCL)
            await store.write(4096, memoryview(b"data"))
            await store.flush()
            assert image.read_bytes()[4096:4100] == b"data"
    finally:
        run("losetup", "--detach", device)


def test_sizes():
    texts = [512, "512", "4k", "1G", "1GiB", "1 GiB", "1.5M", "2T"]
    sizes = [512, 512, 4096, 1 << 30, 1 << 30, 1 << 30, 3 << 19, 2 << 40]
    assert list(map(parse_size, texts)) == sizes


@pytest.mark.parametrize("text", ["1GB", "", "0", -1, "1,5G", "0.3K", "9999999P", True])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(OSError, match="is not a size"):
        parse_size(text)

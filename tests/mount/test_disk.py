"""A LUN, mounted as DIR/disk."""

import errno
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.mount.mounts import mount_table_entry, mounted, opened
from tests.support.commands import ULPS, run
from tests.support.requirements import require, require_programs, require_root
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS
from tests.support.trees import MIB, describe, make_tree

SIZE = 24 * MIB
BLOCK = 4096
OLD = random.Random(0).randbytes(SIZE)


@dataclass
class Views:
    image: Path
    disk: Path


@pytest.fixture(scope="module", params=TRANSPORTS)
def shared(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("disk")
    with (
        Target(scratch / "image", "--size", SIZE, "--block-size", BLOCK) as target,
        mounted(target.url(request.param), scratch / "mnt"),
    ):
        yield Views(scratch / "image", scratch / "mnt/disk")


@pytest.fixture
def lun(shared):
    with shared.image.open("r+b") as image:
        image.write(OLD)
    return shared


def errno_of(call, *arguments):
    with pytest.raises(OSError, match="Errno") as raised:
        call(*arguments)
    return raised.value.errno


def test_directory_holds_just_the_disk(lun):
    directory, status = lun.disk.parent, lun.disk.stat()
    assert os.listdir(directory) == ["disk"]
    assert (status.st_mode, status.st_size) == (stat.S_IFREG | 0o600, SIZE)
    assert os.statvfs(directory).f_frsize == BLOCK
    assert errno_of((directory / "other").stat) == errno.ENOENT
    assert errno_of((directory / "other").touch) == errno.EPERM
    assert errno_of((directory / "other").mkdir) == errno.EPERM
    assert errno_of(lun.disk.rename, directory / "other") == errno.EPERM
    assert errno_of(lun.disk.unlink) == errno.EPERM


def test_truncation_is_refused(lun):
    assert errno_of(lun.disk.write_bytes, b"new") == errno.EPERM
    assert errno_of(os.truncate, lun.disk, 0) == errno.EPERM
    assert errno_of(os.truncate, lun.disk, SIZE + 1) == errno.EPERM
    os.truncate(lun.disk, SIZE)
    assert lun.disk.read_bytes() == OLD


def test_end_is_as_on_a_block_device(lun):
    with opened(lun.disk, os.O_RDWR) as disk:
        assert os.pwrite(disk, b"across", SIZE - 2) == 2
        assert errno_of(os.pwrite, disk, b"beyond", SIZE) == errno.ENOSPC
        assert os.pread(disk, 10, SIZE - 2) == b"ac"
        assert os.fstat(disk).st_size == SIZE
    assert lun.image.read_bytes() == OLD[:-2] + b"ac"


def test_small_writes_change_only_their_bytes(lun):
    expected = bytearray(OLD)
    writes = [(4090, b"x" * 100), *((3 * BLOCK + 7 * n, bytes([n]) * 7) for n in range(200))]
    with opened(lun.disk, os.O_WRONLY) as disk, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda write: os.pwrite(disk, write[1], write[0]), writes))
    for offset, data in writes:
        expected[offset : offset + len(data)] = data
    assert lun.image.read_bytes() == expected


def test_reader_sees_writes_to_what_was_read_ahead(lun):
    generator, expected = random.Random(1), bytearray(OLD)
    with opened(lun.disk, os.O_RDWR) as disk:
        for offset in range(0, SIZE - 6 * MIB, MIB // 2):
            assert os.pread(disk, MIB // 2, offset) == expected[offset : offset + MIB // 2]
            if offset % (3 * MIB) == 2 * MIB:
                ahead = offset + 3 * MIB + generator.randrange(MIB)
                expected[ahead : ahead + 999] = data = generator.randbytes(999)
                os.pwrite(disk, data, ahead)
    assert lun.image.read_bytes() == expected


def test_loop_device_carries_ext4(lun, tmp_path):
    require_root()
    require_programs("losetup", "mkfs.ext4", "e2fsck", "debugfs")
    require(os.access("/dev/loop-control", os.W_OK), "needs loop devices")
    tree = make_tree(tmp_path / "tree", sizes=[0, 4097, 5 * MIB + 1])
    for name in ("ext4", "copy"):
        (tmp_path / name).mkdir()
    device = run("losetup", "--find", "--show", lun.disk).stdout.strip()
    try:
        run("mkfs.ext4", "-q", "-b", BLOCK, device)
        script = 'mount "$0" ext4 && cp -r tree ext4 && umount ext4'
        run("unshare", "--mount", "sh", "-c", script, device, cwd=tmp_path)
    finally:
        run("losetup", "--detach", device)
    run("e2fsck", "-fn", lun.image)
    run("debugfs", "-R", f"rdump /tree {tmp_path}/copy", lun.image)
    assert describe(tmp_path / "copy/tree") == describe(tree)


def test_read_only_lun(tmp_path, transport, mount_point):
    (image := tmp_path / "image").write_bytes(OLD[:MIB])
    with Target(image, "--read-only") as target, mounted(target.url(transport), mount_point):
        disk = mount_point / "disk"
        assert stat.S_IMODE(disk.stat().st_mode) == 0o400
        assert errno_of(os.open, disk, os.O_WRONLY) == errno.EROFS
        assert disk.read_bytes() == OLD[:MIB]


def test_secret_is_in_neither_the_mount_table_nor_the_log(tmp_path, transport, mount_point):
    secret, log = "ab#c d&e%f@12345", tmp_path / "log"
    chap = {"ULPS_CHAP_SECRET": secret}
    with (
        Target(tmp_path / "image", "--size", MIB, "--chap-user", "alice", env=chap) as target,
        log.open("wb") as stderr,
    ):
        url = target.url(transport, account=f"alice%{secret}")
        with mounted(url, mount_point, ulps=(ULPS, "-vv"), stderr=stderr):
            source, _, options = mount_table_entry(mount_point)
            assert (mount_point / "disk").read_bytes() == bytes(MIB)
    assert target.iqn in source
    assert "@12345" not in f"{source} {options} {log.read_text()}"

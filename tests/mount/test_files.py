"""What POSIX promises of a file."""

import fcntl
import mmap
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mount.mounts import opened
from tests.support.commands import run
from tests.support.trees import BULK, MIB, describe, make_tree


def test_tree_arrives_identical_both_ways(views, tmp_path):
    tree = make_tree(tmp_path / "tree", sizes=[0, 1, 4095, *BULK], long_names=40)
    shutil.copytree(tree, views.first / "tree", symlinks=True)
    assert describe(views.local / "tree") == describe(tree)
    assert describe(views.second / "tree") == describe(tree)


@pytest.mark.parametrize("extra_flags", [0, os.O_DIRECT], ids=["cached", "direct"])
def test_random_operations_match_a_local_file(views, tmp_path, extra_flags):
    generator, flags = random.Random(7), os.O_RDWR | os.O_CREAT
    with (
        opened(tmp_path / "f", flags) as model,
        opened(views.first / "f", flags | extra_flags) as f,
    ):
        for _ in range(300):
            offset, count = generator.randrange(3 * MIB), generator.randrange(1, 200_000)
            match generator.choice(["write", "write", "read", "read", "truncate", "stat", "drop"]):
                case "write":
                    data = generator.randbytes(count)
                    assert os.pwrite(f, data, offset) == os.pwrite(model, data, offset)
                case "read":
                    assert os.pread(f, 4 * count, offset) == os.pread(model, 4 * count, offset)
                case "truncate":
                    os.ftruncate(f, offset)
                    os.ftruncate(model, offset)
                case "stat":
                    assert os.fstat(f).st_size == os.fstat(model).st_size
                case "drop":
                    os.posix_fadvise(f, 0, 0, os.POSIX_FADV_DONTNEED)
    assert (views.local / "f").read_bytes() == (tmp_path / "f").read_bytes()


def test_reader_sees_a_write_to_what_was_read_ahead(views):
    (views.local / "f").write_bytes(bytes(8 * MIB))
    with opened(views.first / "f", os.O_RDONLY) as reader:
        assert os.read(reader, 2 * MIB) == bytes(2 * MIB)
        with opened(views.first / "f", os.O_WRONLY) as writer:
            os.pwrite(writer, b"new", 3 * MIB)
        assert os.read(reader, 2 * MIB) == bytes(MIB) + b"new" + bytes(MIB - 3)


def test_more_readers_than_read_ahead_has_room_for(views):
    contents = [random.Random(number).randbytes(5 * MIB + number) for number in range(12)]
    for number, data in enumerate(contents):
        (views.local / str(number)).write_bytes(data)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda n: (views.first / str(n)).read_bytes(), range(12))) == contents


def test_offsets_beyond_four_gibibytes(views):
    with opened(views.first / "f", os.O_WRONLY | os.O_CREAT) as f:
        os.pwrite(f, b"far", 5 << 30)
    with opened(views.second / "f", os.O_RDONLY) as f:
        assert os.pread(f, 10, (5 << 30) - 2) == b"\0\0far"


def test_fsync_reaches_the_server(views):
    with opened(views.first / "f", os.O_WRONLY | os.O_CREAT) as f:
        os.write(f, b"saved")
        os.fsync(f)
        assert (views.local / "f").read_bytes() == b"saved"


def test_mapping_that_outlives_its_descriptor(views):
    (views.first / "f").write_bytes(bytes(8192))
    with opened(views.first / "f", os.O_RDWR) as f:
        mapping = mmap.mmap(f, 8192)
    with mapping:
        mapping[4094:4098] = b"edge"
        mapping.flush()
    assert (views.local / "f").read_bytes() == bytes(4094) + b"edge" + bytes(4094)


def test_time_set_after_a_write_is_kept(views):
    with opened(views.first / "f", os.O_WRONLY | os.O_CREAT) as f:
        os.write(f, bytes(3 * MIB))
        os.utime(f, ns=(1_000_000_001, 2_000_000_002))
    for view in (views.local, views.first):
        status = (view / "f").stat()
        assert (status.st_atime_ns, status.st_mtime_ns) == (1_000_000_001, 2_000_000_002)


def test_time_seen_after_a_write_is_final(views):
    with opened(views.first / "f", os.O_WRONLY | os.O_CREAT) as f:
        os.write(f, bytes(3 * MIB))
        seen = os.fstat(f).st_mtime_ns
    assert seen == (views.local / "f").stat().st_mtime_ns


def test_mode_and_execution(here):
    script = here / "script"
    script.write_text("#!/bin/sh\necho ran\n")
    assert not os.access(script, os.X_OK)
    script.chmod(0o750)
    assert os.access(script, os.X_OK)
    assert stat.filemode(script.stat().st_mode) == "-rwxr-x---"
    assert run(script).stdout == "ran\n"


def test_locks_hold_within_a_mount(here):
    (here / "f").touch()
    with open(here / "f") as holder, open(here / "f") as rival:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_statfs_is_the_servers(views):
    ours, theirs = os.statvfs(views.first), os.statvfs(views.local)
    assert ours.f_blocks == theirs.f_blocks * theirs.f_frsize // ours.f_frsize
    assert (ours.f_files, ours.f_namemax) == (theirs.f_files, 255)

"""What one client closes, the next one opens, however soon."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mount.mounts import opened
from tests.support.commands import wait_until


def test_mounts_take_turns_to_append_truncate_and_overwrite(views):
    generator, expected = random.Random(2), bytearray()
    paths = [views.first / "f", views.second / "f"]
    paths[0].touch()
    for _ in range(200):
        path, data = generator.choice(paths), generator.randbytes(generator.randrange(1, 6000))
        match generator.choice(["append", "append", "truncate", "overwrite", "rewrite"]):
            case "append":
                with opened(path, os.O_WRONLY | os.O_APPEND) as f:
                    os.write(f, data)
                expected += data
            case "truncate":
                del expected[generator.randrange(len(expected) + 1) :]
                os.truncate(path, len(expected))
            case "overwrite":
                with opened(path, os.O_WRONLY) as f:
                    os.write(f, data[: len(expected)])
                expected[: len(data)] = data[: len(expected)]
            case "rewrite":
                path.write_bytes(data)
                expected[:] = data
        if generator.random() < 0.5:
            assert generator.choice(paths).read_bytes() == expected
    assert (views.local / "f").read_bytes() == expected


def test_new_file_is_found_after_a_miss(views):
    assert not (views.first / "f").exists()
    assert os.listdir(views.first) == []
    (views.second / "f").write_text("here")
    assert (views.first / "f").read_text() == "here"
    assert os.listdir(views.first) == ["f"]


@pytest.mark.parametrize("get_rid_of", [os.unlink, lambda path: path.rename(f"{path}.old")])
def test_name_leads_to_the_new_file(views, get_rid_of):
    for number in range(10):
        (views.second / "f").write_text(f"edition {number}")
        assert (views.first / "f").read_text() == f"edition {number}"
        get_rid_of(views.second / "f")


def test_directory_that_was_made_again(views):
    for name in "abc":
        (views.second / "d").mkdir()
        (views.second / "d" / name).touch()
        assert os.listdir(views.first / "d") == [name]
        (views.second / "d" / name).unlink()
        (views.second / "d").rmdir()


def test_deleted_file_is_stale_and_never_reaches_its_successor(views):
    (views.local / "f").write_text("old")
    with opened(views.first / "f", os.O_RDONLY) as old:
        (views.second / "f").unlink()
        (views.second / "f").write_text("new")
        assert (views.first / "f").read_text() == "new"
        number = (views.first / "f").stat().st_ino
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            os.read(old, 3)
    assert [entry.inode() for entry in os.scandir(views.first)] == [number]


def test_open_file_catches_up_by_itself(views):
    (views.second / "log").write_text("one\n")
    with opened(views.first / "log", os.O_RDONLY) as f:
        assert os.pread(f, 100, 0) == b"one\n"
        (views.second / "log").write_text("ONE\ntwo\n")
        wait_until(lambda: os.pread(f, 100, 0) == b"ONE\ntwo\n", "the cache to expire")


def test_racing_creators_both_open_the_file(views):
    def mark(view, offset):
        for number in range(50):
            with opened(view / str(number), os.O_WRONLY | os.O_CREAT) as f:
                os.pwrite(f, b"x", offset)

    with ThreadPoolExecutor() as pool:
        list(pool.map(mark, [views.first, views.second], [0, 1]))
    assert [path.read_text() for path in views.local.iterdir()] == ["xx"] * 50

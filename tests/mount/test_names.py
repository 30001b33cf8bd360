"""Directories, links, and files that lose their name while open."""

import ctypes
import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mount.mounts import opened
from tests.support.commands import run, wait_until

libc = ctypes.CDLL(None)
libc.opendir.restype = libc.readdir64.restype = ctypes.c_void_p
libc.telldir.restype = ctypes.c_long
NAME_IN_DIRENT = 19


def test_inode_numbers_are_the_servers_and_shared_by_links(views):
    (views.first / "a").write_text("one")
    (views.first / "b").hardlink_to(views.first / "a")
    number = (views.local / "a").stat().st_ino
    for view in (views.first, views.second):
        assert {entry.inode() for entry in os.scandir(view)} == {number}
        assert [(view / name).stat()[1:4:2] for name in "ab"] == [(number, 2)] * 2
    (views.first / "a").unlink()
    assert (views.first / "b").stat().st_nlink == 1


def test_special_files(views):
    os.mkfifo(views.first / "fifo")
    os.mknod(views.first / "socket", stat.S_IFSOCK | 0o600)
    os.mknod(views.first / "plain", stat.S_IFREG | 0o600)
    for view in (views.local, views.second):
        kinds = {path.name: stat.filemode(path.stat().st_mode)[0] for path in view.iterdir()}
        assert kinds == {"fifo": "p", "socket": "s", "plain": "-"}


def test_name_that_is_not_text(views):
    name = os.fsdecode(b"\xff\n\x1b")
    (views.first / name).touch()
    assert os.listdir(views.local) == os.listdir(views.second) == [name]


@pytest.mark.parametrize(
    ("action", "code"),
    [
        (lambda here: (here / "missing").stat(), errno.ENOENT),
        (lambda here: (here / "full").rmdir(), errno.ENOTEMPTY),
        (lambda here: (here / "empty").rename(here / "full"), errno.ENOTEMPTY),
        (lambda here: (here / "full/file").touch(exist_ok=False), errno.EEXIST),
        (lambda here: (here / ("n" * 256)).touch(), errno.ENAMETOOLONG),
    ],
)
def test_refusals_keep_their_errno(views, action, code):
    (views.local / "empty").mkdir()
    (views.local / "full").mkdir()
    (views.local / "full/file").touch()
    with pytest.raises(OSError, match=os.strerror(code)):
        action(views.first)


def replace(path):
    path.with_name("new").write_text("new")
    path.with_name("new").rename(path)


@pytest.mark.parametrize(("lose_name", "left"), [(os.unlink, []), (replace, ["f"])])
def test_open_file_outlives_its_name(views, lose_name, left):
    path = views.first / "f"
    path.write_text("old")
    with opened(path, os.O_RDWR) as f:
        lose_name(path)
        assert os.listdir(views.first) == left
        os.pwrite(f, b"er contents", 3)
        os.ftruncate(f, 9)
        assert (os.fstat(f).st_size, os.fstat(f).st_nlink) == (9, 0)
        os.posix_fadvise(f, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(f, 100, 0) == b"older con"
    wait_until(lambda: os.listdir(views.local) == left, "the hidden name to go")
    assert [(views.first / name).read_text() for name in left] == ["new"] * len(left)


def test_directory_can_go_straight_after_the_last_close(views):
    for _ in range(20):
        (views.first / "d").mkdir()
        with opened(views.first / "d/f", os.O_RDWR | os.O_CREAT) as f:
            (views.first / "d/f").unlink()
            os.write(f, b"data")
        (views.first / "d").rmdir()
    wait_until(lambda: not os.listdir(views.local), "the hidden names to go")


def test_tree_can_go_while_a_file_in_it_is_open(views):
    (views.first / "a/b").mkdir(parents=True)
    (views.first / "a/b/log").write_text("kept")
    with open(views.first / "a/b/log") as log:
        run("rm", "-r", views.first / "a")
        assert log.read() == "kept"
    wait_until(lambda: not os.listdir(views.local), "the hidden name to go")


def test_failed_rename_over_an_open_file_changes_nothing(views):
    for name in ("source", "target"):
        (views.first / name).write_text(name)
    with open(views.first / "target"):
        (views.local / "source").unlink()
        with pytest.raises(FileNotFoundError):
            (views.first / "source").rename(views.first / "target")
        assert os.listdir(views.local) == ["target"]


def test_large_directory(views):
    names = {f"file-{number}" for number in range(20_000)}
    (views.local / "many").mkdir()
    for name in names:
        os.mknod(views.local / "many" / name)
    with ThreadPoolExecutor() as pool:
        listing = pool.submit(os.listdir, views.first / "many")
        assert (views.second / "many/file-7").stat().st_size == 0
        assert sorted(listing.result()) == sorted(names)


def test_one_pass_removes_a_directory_of_many_pages(views):
    for number in range(1200):
        os.mknod(views.local / f"{number}-".ljust(200, "n"))
    for entry in os.scandir(views.first):
        os.unlink(entry)
    assert os.listdir(views.local) == []


def read_names(stream, limit=None):
    names = []
    while len(names) != limit and (entry := libc.readdir64(stream)):
        names.append(ctypes.string_at(entry + NAME_IN_DIRENT))
    return names


def test_seekdir_and_rewinddir(views):
    for number in range(1000):
        os.mknod(views.local / f"{number}-".ljust(200, "n"))
    stream = ctypes.c_void_p(libc.opendir(bytes(views.first)))
    try:
        head = read_names(stream, 100)
        early = ctypes.c_long(libc.telldir(stream))
        middle = read_names(stream, 800)
        late = ctypes.c_long(libc.telldir(stream))
        tail = read_names(stream)
        assert head[:2] == [b".", b".."]
        assert len({*head, *middle, *tail}) == 1002
        os.unlink(views.first / os.fsdecode(head[50]))
        libc.seekdir(stream, early)
        assert read_names(stream, 10) == middle[:10]
        libc.seekdir(stream, late)
        assert read_names(stream) == tail
        (views.local / "added").touch()
        libc.rewinddir(stream)
        assert sorted(read_names(stream)) == sorted({*head, *middle, *tail, b"added"} - {head[50]})
    finally:
        libc.closedir(stream)

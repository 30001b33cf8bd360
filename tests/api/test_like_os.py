"""Every call does to an export what its namesake does to a local directory."""

import errno
import os
import random
import stat
from pathlib import Path

import pytest

import ulps
from tests.api.servers import Wrapper, raises_errno, serving

PATHS = [
    *("file", "empty", "dir", "dir/inner", "hollow", "new", "dir/new", "missing/new", "file/x"),
    *("to-file", "to-dir", "to-dir/inner", "to-dir/../file", "dangling", "loop", "loop/x"),
    *("dir/up", "dir/", "file/", "new/", "to-dir/", "dir/.", "dir//./inner", "", "n" * 256),
    os.fsdecode(b"\xff\n"),
]
PAIRED = ["file", "dir", "dir/inner", "hollow", "new", "new/", "to-file", "missing/new", "dir/new"]

LOCAL = {
    "read_bytes": lambda path: read_with_open(path),
    "write_bytes": lambda path, data: write_with_open(path, data),
    "exists": lambda path: os.path.exists(path) if len(path) < 256 else os.stat(path),
    "link": lambda old, new: os.link(old, new, follow_symlinks=False),
}
CALLS = [
    *("stat", "lstat", "exists", "listdir", "scandir", "readlink", "read_bytes"),
    *("mkdir", "makedirs", "rmdir", "unlink"),
    ("makedirs", 0o750, True),
    ("write_bytes", b"xy"),
    ("truncate", 3),
    ("truncate", -1),
    ("chmod", 0o751),
    ("chown", -1, os.getegid()),
]


def read_with_open(path):
    with open(path, "rb") as file:
        return file.read()


def write_with_open(path, data):
    with open(path, "wb") as file:
        return file.write(data)


def populate(top):
    (top / "dir").mkdir(parents=True)
    (top / "hollow").mkdir()
    (top / "file").write_bytes(b"contents")
    (top / "empty").touch()
    (top / "dir/inner").write_bytes(b"inner")
    links = {"to-file": "file", "to-dir": "dir", "dangling": "nowhere", "loop": "loop"}
    for name, target in {**links, "dir/up": "../to-file"}.items():
        (top / name).symlink_to(target)


def essence(value):
    if isinstance(value, os.stat_result):
        size = None if stat.S_ISDIR(value.st_mode) else value.st_size
        return value.st_mode, value.st_nlink, value.st_uid, value.st_gid, size
    if isinstance(value, os.DirEntry):
        return value.name, value.path, essence(value.stat(follow_symlinks=False))
    if isinstance(value, ulps.DirEntry):
        return value.name, value.path, essence(value.stat())
    if isinstance(value, list) or hasattr(value, "__next__"):
        return sorted(map(essence, value))
    return value


def picture(top):
    return {
        path.relative_to(top): (
            essence(path.lstat()),
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in top.rglob("*")
    }


@pytest.fixture
def compare(served, tmp_path, monkeypatch):
    """Runs each list of arguments on a fresh tree, here and there."""

    async def compare(name, argument_lists):
        for number, arguments in enumerate(argument_lists):
            here, there = tmp_path / "oracle" / str(number), served.path / str(number)
            populate(here)
            populate(there)
            monkeypatch.chdir(here)
            try:
                expected = essence((LOCAL.get(name) or getattr(os, name))(*arguments))
            except OSError as error:
                expected = error.errno, error.filename, error.filename2
            async with ulps.open_filesystem(served.url_of(str(number))) as fs:
                try:
                    actual = essence(await getattr(fs, name)(*arguments))
                except OSError as error:
                    actual = error.errno, error.filename, error.filename2
            assert actual == expected, arguments
            assert picture(there) == picture(here), arguments

    return compare


@pytest.mark.parametrize("call", CALLS, ids=str)
async def test_call_on_one_path(compare, call):
    name, *rest = (call,) if isinstance(call, str) else call
    await compare(name, [(path, *rest) for path in PATHS])


@pytest.mark.parametrize("name", ["rename", "link"])
async def test_call_on_two_paths(compare, name):
    await compare(name, [(old, new) for old in ("file", "dir", "to-file", "new") for new in PAIRED])


async def test_symlink(compare):
    targets = ["", "/far/away", "t" * 4095, "t" * 4096]
    await compare("symlink", [*(("t", path) for path in PATHS), *((t, "new") for t in targets)])


async def attempt(function, *arguments):
    try:
        result = function(*arguments)
        return await result if hasattr(result, "__await__") else result
    except OSError as error:
        return type(error).__name__


@pytest.mark.parametrize("mode", ["rb", "r+b", "wb", "w+b", "xb", "xb+", "ab", "a+b"])
async def test_open_file_follows_the_builtin(served, tmp_path, mode):
    rng = random.Random(mode)
    here = tmp_path / "oracle"
    if "x" not in mode:
        for path in (here, served.path / "f"):
            path.write_bytes(b"0123456789")
    async with ulps.open_filesystem(served.url) as fs, await fs.open("f", mode) as ours:
        with open(here, mode, buffering=0) as theirs:
            for _ in range(80):
                name, *arguments = rng.choice(
                    [
                        ("read",),
                        ("read", rng.randrange(20)),
                        ("write", rng.randbytes(rng.randrange(1, 20))),
                        ("seek", rng.randrange(-20, 40), rng.randrange(3)),
                        ("tell",),
                        ("truncate",),
                        ("truncate", rng.randrange(40)),
                    ]
                )
                expected = await attempt(getattr(theirs, name), *arguments)
                assert await attempt(getattr(ours, name), *arguments) == expected, name
    assert (served.path / "f").read_bytes() == here.read_bytes()


async def test_stat_has_every_field(served):
    (served.path / "f").write_bytes(bytes(5000))
    async with ulps.open_filesystem(served.url) as fs:
        await fs.utime("f", ns=(1_000_000_001, 1_700_000_000_123_456_789))
        ours, theirs = await fs.stat("f"), (served.path / "f").stat()
        space, local_space = await fs.statvfs(), os.statvfs(served.path)
    assert theirs.st_mtime_ns == 1_700_000_000_123_456_789
    assert ours[3:] == theirs[3:]
    for field in ("st_mtime", "st_atime_ns", "st_mtime_ns", "st_ctime_ns", "st_blocks", "st_rdev"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert space.f_blocks == local_space.f_blocks * local_space.f_frsize // space.f_frsize
    assert space.f_namemax == local_space.f_namemax


async def test_utime_takes_seconds_or_now(served):
    (served.path / "f").touch()
    async with ulps.open_filesystem(served.url) as fs:
        await fs.utime("f", (1.5, 2))
        status = (served.path / "f").stat()
        assert (status.st_atime, status.st_mtime) == (1.5, 2)
        await fs.utime("f")
    assert (served.path / "f").stat().st_mtime_ns >= status.st_ctime_ns


async def test_umask_applies(served):
    before = os.umask(0o027)
    try:
        async with ulps.open_filesystem(served.url) as fs:
            await fs.mkdir("d")
            await fs.write_bytes("f", b"")
            await (await fs.open("x", "xb", permissions=0o466)).aclose()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((served.path / name).stat().st_mode) for name in "dfx"]
    assert modes == [0o750, 0o640, 0o440]


async def test_names_come_back_in_the_type_given(served):
    async with ulps.open_filesystem(served.url) as fs:
        await fs.symlink(Path("target"), b"\xff")
        assert await fs.listdir(b"/") == [b"\xff"]
        assert await fs.listdir(Path(".")) == ["\udcff"]
        assert await fs.readlink(b"\xff") == b"target"
        [entry] = await fs.scandir(b".")
        assert (entry.is_symlink(), entry.is_dir(), entry.is_file()) == (True, False, False)
        assert (await fs.lstat(entry)).st_ino == entry.inode()
        with pytest.raises(ValueError, match="null byte"):
            await fs.stat("a\0b")


async def test_links_stay_inside_the_export(export, route):
    populate(export)
    (export / "inside").symlink_to("/srv/data/dir/inner")
    (export / "outside").symlink_to("/srv/database")
    (export / "climbing").symlink_to("../../file")
    async with (
        serving(Wrapper, export, route, path=b"/srv/data") as server,
        ulps.open_filesystem(server.url_of("srv/data/to-dir")) as fs,
    ):
        assert await fs.read_bytes("/inner") == b"inner"
        assert await fs.read_bytes("../inside") == b"inner"
        assert await fs.read_bytes("../climbing") == b"contents"
        with raises_errno(errno.ENOENT) as caught:
            await fs.read_bytes("../outside")
    assert "out of the export" in caught.value.strerror

"""Any sequence of calls does to an export what it does to a local directory."""

import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import ulps
from tests.api.test_like_os import essence, picture
from tests.recovery.nfs_load import Local
from tests.support.commands import Server

FILES = "a", "b", "d/a", "e/b"
DIRECTORIES = "d", "e", "d/e"

paths = st.sampled_from(FILES + DIRECTORIES)
sizes = st.sampled_from([0, 1, 4095, 8193, 70_000])
contents = st.builds(lambda seed, size: (seed * size)[:size], st.binary(min_size=1), sizes)
handles = st.integers(0, 2)


def call(name, *arguments):
    return st.tuples(st.just(name), *arguments)


steps = st.one_of(
    call("mkdir", st.sampled_from(DIRECTORIES)),
    *(call(name, paths) for name in ("rmdir", "unlink", "stat", "lstat", "listdir", "readlink")),
    call("rename", paths, paths),
    call("link", st.sampled_from(FILES), paths),
    call("symlink", st.sampled_from(["a", "b", "d"]), paths),
    call("truncate", paths, sizes),
    call("chmod", paths, st.sampled_from([0o700, 0o755])),
    call("open", paths, st.sampled_from(["r+b", "w+b", "x+b"])),
    call("file.pwrite", handles, contents, sizes),
    call("file.pread", handles, sizes, sizes),
    call("file.truncate", handles, sizes),
    call("file.fsync", handles),
)


class Side:
    """A filesystem, and its open files."""

    def __init__(self, fs, stack):
        self._fs, self._stack, self._files = fs, stack, []

    async def run(self, name, *arguments):
        try:
            if name.startswith("file."):
                file = self._files[-1 - arguments[0] % len(self._files)]
                return await getattr(file, name.removeprefix("file."))(*arguments[1:])
            result = await getattr(self._fs, name)(*arguments)
        except OSError as error:
            return os.strerror(error.errno)
        if name != "open":
            return essence(result)
        self._stack.push_async_callback(result.aclose)
        self._files.append(result)
        return None


def populate(top):
    (top / "d").mkdir()
    (top / "a").write_bytes(b"first")
    (top / "d/a").write_bytes(b"second")


async def compare(url, there, here, sequence):
    async with ulps.open_filesystem(url) as fs, AsyncExitStack() as stack:
        ours, model = Side(fs, stack), Side(Local(here), stack)
        for number, step in enumerate([("open", "a", "r+b"), *sequence]):
            expected = await model.run(*step)
            assert await ours.run(*step) == expected, step
            if step[0] == "open" and expected is None:
                # A file that loses its last name goes stale in NFS, so an open one gets a spare.
                for top in (here, there):
                    os.link(os.path.realpath(top / step[1]), top / f"kept{number}")
    assert picture(there) == picture(here)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("export"), "--no-root-squash") as running:
        yield running


@pytest.mark.parametrize("route", ["tcp+3", "iwarp+4.2"])
@settings(max_examples=int(os.environ.get("ULPS_TEST_EXAMPLES", "25")))
@given(st.lists(steps, min_size=15, max_size=40))
def test_filesystem_follows_a_local_directory(server, route, sequence):
    there = Path(tempfile.mkdtemp(dir=server.directory))
    with tempfile.TemporaryDirectory() as here:
        populate(there)
        populate(Path(here))
        trio.run(compare, server.url(route, there.name), there, Path(here), sequence)

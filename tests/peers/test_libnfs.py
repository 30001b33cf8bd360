"""libnfs's commands against our server, over TCP."""

import random

import pytest

from tests.support.commands import run
from tests.support.requirements import require_programs
from tests.support.trees import MIB, make_tree


@pytest.fixture
def url_of(server):
    require_programs("nfs-ls", "nfs-cp")
    # libnfs 4 takes no HOST:PORT. It mounts all but the last part of a file's path.
    return lambda path: f"nfs://127.0.0.1/{path}?nfsport={server.port}&mountport={server.port}"


def test_nfs_ls_shows_a_long_listing_once(url_of, export):
    make_tree(export, sizes=[], long_names=500)
    lines = run("nfs-ls", url_of("listing")).stdout.splitlines()
    assert sorted(line.split()[-1] for line in lines) == sorted(
        path.name for path in (export / "listing").iterdir()
    )


def test_nfs_ls_shows_mode_and_size(url_of, export):
    (export / "file").write_bytes(bytes(1234))
    (export / "file").chmod(0o640)
    mode, links, _, _, size, name = run("nfs-ls", url_of("")).stdout.split()
    assert (mode, links, size, name) == ("-rw-r-----", "1", "1234", "file")


@pytest.mark.parametrize("size", [0, 4097, 3 * MIB + 1])
def test_nfs_cp_copies_both_ways(url_of, export, tmp_path, size):
    data = random.Random(size).randbytes(size)
    (tmp_path / "original").write_bytes(data)
    run("nfs-cp", tmp_path / "original", url_of("/file"))
    assert (export / "file").read_bytes() == data
    run("nfs-cp", url_of("/file"), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == data

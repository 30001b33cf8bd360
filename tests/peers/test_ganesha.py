"""Our client against NFS-Ganesha, which it finds through rpcbind."""

import tempfile
from pathlib import Path

import pytest

from tests.support.commands import run_ulps
from tests.support.ganesha import PROGRAMS, ganesha
from tests.support.requirements import require_programs
from tests.support.trees import MIB, describe, make_tree


@pytest.fixture
def exported(network, tmp_path):
    require_programs(*PROGRAMS)
    # It needs file handles, which tmpfs has and overlayfs may lack.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory, ganesha(directory, tmp_path):
        yield Path(directory)


def test_tree_goes_there_and_back(exported, tmp_path):
    tree = make_tree(tmp_path / "tree", sizes=[0, 1, 4097, MIB + 1, 5 * MIB + 3])
    url = f"nfs://127.0.0.1{exported}/tree"
    run_ulps("cp", "-r", tree, url)
    assert describe(exported / "tree") == describe(tree)
    run_ulps("cp", "-r", url, tmp_path / "copy")
    assert describe(tmp_path / "copy") == describe(tree)


def test_missing_export_is_one_line(exported):
    done = run_ulps("ls", "nfs://127.0.0.1/not/exported", check=False)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    assert "/not/exported" in line

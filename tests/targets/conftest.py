import errno
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.commands import run
from tests.support.requirements import require, require_root
from ulps.targets.files.tree import open_directory

# The mounts live and die with this process. The tests reach them through its /proc/PID/root.
HOLDER = """
import ast, sys
from tests.support.namespaces import enter_private_mounts, mount
enter_private_mounts()
for target, kind, options in ast.literal_eval(sys.argv[1]):
    mount(kind, target, kind, options=options)
print("mounted", flush=True)
sys.stdin.read()
"""


@contextmanager
def private_mounts(mounts):
    require_root()
    command = [sys.executable, "-c", HOLDER, repr([tuple(map(str, each)) for each in mounts])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=CHECKOUT, **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root")


@pytest.fixture
def mounted():
    """Takes (target, kind, options) triples, and gives the first target as seen with them."""
    with ExitStack() as stack:

        def mount(*mounts, at=None):
            root = stack.enter_context(private_mounts(mounts))
            return root / (at or mounts[0][0]).relative_to("/")

        yield mount


@pytest.fixture
def overlay(export, tmp_path, mounted):
    """Mounts an overlay on whatever `export` holds by then, as its lower layer."""

    def mount():
        for name in ("upper", "work"):
            (tmp_path / name).mkdir(exist_ok=True)
        options = f"lowerdir={export},upperdir={tmp_path}/upper,workdir={tmp_path}/work"
        return mounted((export, "overlay", options))

    return mount


@pytest.fixture(params=["disk", "tmpfs", "overlayfs"])
def anywhere(request, export, mounted, overlay):
    """An empty directory on each kind of filesystem."""
    if request.param == "tmpfs":
        return mounted((export, "tmpfs", "mode=755"))
    return overlay() if request.param == "overlayfs" else export


@pytest.fixture
def open_tree(tmp_path):
    """Opening a directory again is a restart."""
    return lambda directory: open_directory(directory, tmp_path / "state")


@pytest.fixture
async def tree(export, open_tree):
    async with open_tree(export) as opened:
        yield opened


class Syncs:
    """Records the names of the files that are synced, and fails on request."""

    def __init__(self):
        self.names = []
        self.failures = 0

    def __call__(self, descriptor):
        assert threading.current_thread() is not threading.main_thread()
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self.names.append(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))

    def take(self):
        names, self.names = self.names, []
        return names


@pytest.fixture
def syncs(export, monkeypatch):
    kind = run("stat", "-f", "-c", "%T", export).stdout.strip()
    require(kind != "tmpfs", "needs a temporary directory on a disk")
    recorder = Syncs()
    monkeypatch.setattr(os, "fsync", recorder)
    monkeypatch.setattr(os, "fdatasync", recorder)
    return recorder

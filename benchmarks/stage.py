"""The private namespaces, files and servers that the loads share."""

import random
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from benchmarks.pattern import BLOCK, MIB, stamp
from tests.support.commands import run
from tests.support.namespaces import (
    MNT_DETACH,
    enter_private_mounts,
    libc,
    mount,
    private_network,
)

FILES_PER_MIB = 4  # in the archive, for each MiB of the source file


class Stage:
    def __init__(self, scratch, mebibytes, stack):
        self.scratch = scratch  # on disk
        self.export = scratch / "export"  # on tmpfs; every server exports it
        self.mountpoint = scratch / "mnt"
        self.source = self.export / "source"
        self.target = self.export / "target"
        self.size = mebibytes * MIB
        self._stack = stack
        self._running = {}

    def keep(self, key, start):
        """Enter the context that `start` makes the first time, and leave it when the run ends."""
        if key not in self._running:
            self._running[key] = self._stack.enter_context(start())
        return self._running[key]

    def make_source(self):
        generator = random.Random(0)
        with self.source.open("wb") as file:
            for offset in range(0, self.size, BLOCK):
                file.write(stamp(offset) + generator.randbytes(BLOCK - 8))

    @cached_property
    def tree(self):
        """Small files, as in a source tree; `tree.tar` lies beside it."""
        generator = random.Random(0)
        root = self.scratch / "tree"
        for number in range(FILES_PER_MIB * self.size // MIB):
            path = root / f"directory{number // 20}/file{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(generator.randbytes(generator.randrange(16_000)))
        run("tar", "-cf", root.with_suffix(".tar"), "-C", self.scratch, root.name)
        return root


@contextmanager
def open_stage(mebibytes):
    enter_private_mounts()
    with ExitStack() as stack:
        stack.enter_context(private_network())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ulps-", dir="/var/tmp"))
        stage = Stage(Path(scratch), mebibytes, stack)
        stage.mountpoint.mkdir()
        stage.export.mkdir()
        mount("tmpfs", stage.export, "tmpfs")
        stack.callback(libc.umount2, bytes(stage.export), MNT_DETACH)
        stage.make_source()
        yield stage

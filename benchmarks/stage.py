"""Where loads run: private networks, files, and the servers that stay between rounds."""

import itertools
import os
import random
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.pattern import BLOCK, MIB, stamp
from tests.support.commands import run
from tests.support.namespaces import (
    CLONE_NEWNET,
    MNT_DETACH,
    check,
    enter_private_mounts,
    ip,
    libc,
    mount,
    private_network,
)

FULL_SIZE = 512  # MiB
FULL_TREE = 2000  # files
SERVER_ADDRESS, CLIENT_ADDRESS = "192.0.2.1", "192.0.2.2"
LOOP_IMAGE_FILES = 16  # the image's size, in source files


@dataclass(frozen=True)
class Setting:
    name: str
    veth: bool = False
    ext4: bool = False
    pure_python: bool = False
    variants: bool = False  # our servers have the devices of variants.py


@contextmanager
def inside(network):
    """Move this thread, and so what it starts, to `network`."""
    with open("/proc/thread-self/ns/net") as home:
        check(libc.setns(network.fileno(), CLONE_NEWNET))
        try:
            yield
        finally:
            check(libc.setns(home.fileno(), CLONE_NEWNET))


def evict(path):
    """Drop one file from the page cache, and leave the rest of the machine's alone."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Site:
    """A `Setting` made real. Every server in it serves the same files."""

    def __init__(self, stage, setting, stack):
        self.stage, self.setting, self.size = stage, setting, stage.size
        self.scratch = stage.scratch / setting.name
        self.export = self.scratch / "export"
        self.source = self.export / "source"  # is only read
        self.sink = self.export / "sink"  # is overwritten
        self.host = SERVER_ADDRESS if setting.veth else "127.0.0.1"
        self.environment = {"ULPS_PURE_PYTHON": str(int(setting.pure_python))}
        self.serials = itertools.count()
        self._stack = stack
        self._kept = {}
        self._loop_image = None
        self._make_networks()
        self._make_store()

    def keep(self, key, start, *, client=False):
        """Enter the context that `start` makes the first time, and leave it when the run ends."""
        if key not in self._kept:
            with inside(self.client_network if client else self.server_network):
                self._kept[key] = self._stack.enter_context(start())
        return self._kept[key]

    def chill_source(self):
        """On ext4, make the next read come from the disk."""
        if self.setting.ext4:
            evict(self.source)
        if self._loop_image:
            evict(self._loop_image)

    def _new_network(self):
        with private_network():
            return self._stack.enter_context(open("/proc/thread-self/ns/net"))

    def _make_networks(self):
        self.server_network = self.client_network = self._new_network()
        if not self.setting.veth:
            return
        self.client_network = self._new_network()
        far = f"/proc/{os.getpid()}/fd/{self.client_network.fileno()}"
        with inside(self.server_network):
            ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far)
        ends = {SERVER_ADDRESS: self.server_network, CLIENT_ADDRESS: self.client_network}
        for address, network in ends.items():
            with inside(network):
                ip("address", "add", f"{address}/24", "dev", "wire")
                ip("link", "set", "wire", "mtu", 1500, "up")

    def _make_store(self):
        self.export.mkdir(parents=True)
        if not self.setting.ext4:
            mount("tmpfs", self.export, "tmpfs")
        elif run("findmnt", "-no", "FSTYPE", "-T", self.export).stdout.split()[-1] != "ext4":
            self._mount_loop_image()
        self._stack.callback(libc.umount2, bytes(self.export), MNT_DETACH)
        for path in (self.source, self.sink):
            shutil.copyfile(self.stage.original, path)
            evict(path)

    def _mount_loop_image(self):
        self._loop_image = self.scratch / "ext4.img"
        kibibytes = (LOOP_IMAGE_FILES * self.size + 64 * MIB) // 1024
        run("mkfs.ext4", "-q", "-b", BLOCK, "-E", "nodiscard", self._loop_image, f"{kibibytes}k")
        run("mount", "-o", "loop", self._loop_image, self.export)


class Stage:
    def __init__(self, scratch, mebibytes, stack):
        self.scratch = scratch
        self.size = mebibytes * MIB
        self._stack = stack
        self._sites = {}

    def site(self, setting):
        if setting not in self._sites:
            self._sites[setting] = Site(self, setting, self._stack)
        return self._sites[setting]

    @cached_property
    def original(self):
        generator = random.Random(0)
        path = self.scratch / "original"
        with path.open("wb") as file:
            for offset in range(0, self.size, BLOCK):
                file.write(stamp(offset) + generator.randbytes(BLOCK - 8))
            file.flush()
            os.fsync(file.fileno())  # or it would be written back during a load
        return path

    @cached_property
    def tree(self):
        """Small files, as in a source tree; `tree.tar` holds what is in it."""
        generator = random.Random(0)
        root = self.scratch / "tree"
        for number in range(FULL_TREE * self.size // (FULL_SIZE * MIB)):
            path = root / f"directory{number // 20}/file{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(generator.randbytes(generator.randrange(16_000)))
        run("tar", "-cf", root.with_suffix(".tar"), "-C", root, *sorted(os.listdir(root)))
        return root


@contextmanager
def open_stage(mebibytes):
    enter_private_mounts()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ulps-", dir="/var/tmp"))
        yield Stage(Path(scratch), mebibytes, stack)

"""Linux mounts our server."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.interop.links import RDMA_LINKS, over
from tests.support.commands import Server
from tests.support.trees import MIB, describe

MOUNTPOINT = "/scratch/linux-client"
RETRIES_EXCEEDED = "non-flush error status = 12"  # how rxe logs IB_WC_RETRY_EXC_ERR


@pytest.fixture
def server(linux, export, link):
    options = ["--allow", link.guest, "--device", link.device, "--device", "tcp"]
    with Server(export, *options, "--no-root-squash", host=link.host) as running:
        yield running


@contextmanager
def mounted(linux, server, link):
    """Yields a function that runs a script in the mount."""
    linux.take_role("nfs-client")
    host, family = (f"[{server.host}]", "6") if ":" in server.host else (server.host, "")
    protocol = ("tcp" if link.device == "tcp" else "rdma") + family
    ports = f"port={server.port},mountport={server.port}"
    options = f"vers=3,proto={protocol},{ports},mountproto=tcp{family},nolock"
    linux.run(f"mkdir -p {MOUNTPOINT}; mount -t nfs -o {options} {host}:/ {MOUNTPOINT}")
    try:
        assert f",proto={protocol}," in linux.run(f"grep {MOUNTPOINT} /proc/mounts")
        yield lambda script: linux.run(f"cd {MOUNTPOINT}\n{script}")
    finally:
        linux.run(f"umount {MOUNTPOINT} || {{ umount -fl {MOUNTPOINT}; false; }}")


@pytest.fixture
def in_mount(linux, server, link):
    with mounted(linux, server, link) as run:
        yield run


def test_tree_is_written_and_removed(in_mount, traffic, export, tree, guest_tree):
    in_mount(f"cp -r {guest_tree} tree")
    assert describe(export / "tree") == describe(tree)
    traffic.check_full_packets()
    in_mount("rm -r tree")
    assert list(export.iterdir()) == []


def test_tree_is_read(in_mount, export, tree, guest_tree):
    shutil.copytree(tree, export / "tree", symlinks=True)
    in_mount(f"diff -r --no-dereference {guest_tree} tree")


def test_direct_io_at_odd_offsets(in_mount, export, tree, guest_tree):
    name = f"sizes/{MIB + 1}"
    in_mount(f"""
        dd if={guest_tree}/{name} of=file bs=70001 oflag=direct status=none
        dd if=file bs=33333 iflag=direct status=none | cmp - {guest_tree}/{name}
    """)
    assert (export / "file").read_bytes() == (tree / name).read_bytes()


def test_names_and_attributes_change(in_mount, export):
    in_mount("""
        mkdir directory; echo 0123456789 > first; ln first second; mv second directory/third
        truncate -s 4 first; chown 12:34 first; chmod 640 first; touch -d @1000000000.5 first
        mkfifo fifo; mknod device c 1 3
    """)
    status = (export / "directory/third").stat()
    assert (status.st_mode, status.st_nlink, status.st_size) == (0o100640, 2, 4)
    assert (status.st_uid, status.st_gid, status.st_mtime) == (12, 34, 1000000000.5)
    assert (export / "fifo").is_fifo()
    assert (export / "device").stat().st_rdev == os.makedev(1, 3)
    volume = os.statvfs(export)
    blocks, block_size = map(int, in_mount("stat -f -c '%b %S' .").split())
    assert abs(blocks * block_size - volume.f_blocks * volume.f_frsize) < block_size


def test_mount_outlives_a_killed_server(linux, in_mount, server, export):
    in_mount("mkdir directory; echo before > directory/file")
    server.kill()
    server.start()
    in_mount("echo after >> directory/file")
    assert (export / "directory/file").read_text() == "before\nafter\n"
    # No reset comes over RoCE, so Linux learns of the death by running out of retries.
    assert [line for line in linux.take_kernel_errors() if RETRIES_EXCEEDED not in line] == []


@over(*RDMA_LINKS)
def test_ipv6(linux, link, export, tree, guest_tree):
    options = ["--allow", link.guest6, "--device", link.device, "--device", "tcp"]
    with (
        Server(export, *options, "--no-root-squash", host=link.host6) as server,
        mounted(linux, server, link) as in_mount,
    ):
        in_mount(f"cp {guest_tree}/sizes/{MIB + 1} file")
    assert (export / "file").read_bytes() == (tree / f"sizes/{MIB + 1}").read_bytes()

"""Our API, commands and mount use Linux's server."""

import errno
import shutil

import pytest

import ulps
from tests.interop.links import TCP, over
from tests.mount.mounts import mounted
from tests.support.commands import ULPS, run, run_ulps
from tests.support.requirements import require_fuse
from tests.support.transports import nfs_url
from tests.support.trees import MIB, describe, make_tree
from tests.support.users import as_ordinary_user

# As guest/nfs-server.sh sets them.
EXPORT = "/scratch/export"
SECURE_EXPORT = "/scratch/secure"
MOUNT_PORT = 20048
COPY_TIMEOUT = 300


@pytest.fixture(autouse=True)
def empty_exports(linux):
    linux.take_role("nfs-server")
    linux.run(f"find {EXPORT} {SECURE_EXPORT} -mindepth 1 -delete")


@pytest.fixture
def url_of(link):
    return lambda path="", **query: nfs_url(link.device, link.guest, f"{EXPORT}/{path}", **query)


def test_cp_takes_a_tree_there_and_back(linux, url_of, traffic, tree, guest_tree, tmp_path):
    run_ulps("cp", "-r", tree, url_of("tree"), timeout=COPY_TIMEOUT)
    linux.run(f"diff -r --no-dereference {guest_tree} {EXPORT}/tree")
    run_ulps("cp", "-r", url_of("tree"), tmp_path / "copy", timeout=COPY_TIMEOUT)
    assert describe(tmp_path / "copy") == describe(tree)
    traffic.check_full_packets()


def test_mount_takes_a_tree_there_and_back(linux, url_of, tmp_path):
    require_fuse()
    tree = make_tree(tmp_path / "tree", [0, 1, 4000, MIB + 1], long_names=10)
    mountpoint = tmp_path / "mnt"
    with mounted(url_of(), mountpoint):
        run("cp", "-r", tree, mountpoint / "tree", timeout=COPY_TIMEOUT)
    linux.run(f"diff -r --no-dereference {tree} {EXPORT}/tree")
    with mounted(url_of(), mountpoint):
        assert describe(mountpoint / "tree") == describe(tree)
        shutil.rmtree(mountpoint / "tree")
    assert linux.run(f"ls -A {EXPORT}") == ""


async def test_api_changes_bytes_and_names(linux, url_of, tree):
    data = (tree / f"sizes/{3 * MIB + 3}").read_bytes()
    async with ulps.open_filesystem(url_of()) as fs:
        await fs.mkdir("directory")
        await fs.write_bytes("first", data)
        async with await fs.open("first", "r+b") as file:
            await file.pwrite(b"seam", MIB - 2)
            assert await file.pread(6, MIB - 3) == b"%cseam%c" % (data[MIB - 3], data[MIB + 2])
        await fs.rename("first", "directory/second")
        assert await fs.listdir("directory") == ["second"]
        assert (await fs.stat("directory/second")).st_size == len(data)
        assert (
            await fs.read_bytes("directory/second") == data[: MIB - 2] + b"seam" + data[MIB + 2 :]
        )
        with pytest.raises(FileNotFoundError):
            await fs.stat("first")
        with pytest.raises(OSError, match="empty") as raised:
            await fs.rmdir("directory")
        assert raised.value.errno == errno.ENOTEMPTY
    assert linux.run(f"tail -c +{MIB - 1} {EXPORT}/directory/second | head -c 4 || true") == "seam"


def test_mountport_needs_no_rpcbind(linux, url_of):
    linux.run(f"echo hello > {EXPORT}/file; kill -STOP $(pidof rpcbind)")
    try:
        assert run_ulps("cat", url_of("file", mountport=MOUNT_PORT)).stdout == "hello\n"
    finally:
        linux.run("kill -CONT $(pidof rpcbind)")


def test_ipv6(linux, link):
    linux.run(f"echo hello > {EXPORT}/file")
    url = nfs_url(link.device, f"[{link.guest6}]", f"{EXPORT}/file")
    assert run_ulps("cat", url).stdout == "hello\n"


@over(TCP)
def test_secure_export_takes_root_and_explains_itself_to_others(linux, link):
    linux.run(f"echo hello > {SECURE_EXPORT}/file")
    url = nfs_url(link.device, link.guest, f"{SECURE_EXPORT}/file")
    assert run_ulps("cat", url).stdout == "hello\n"
    refused = run(*as_ordinary_user([ULPS, "cat", url]), check=False)
    assert refused.returncode != 0
    [line] = refused.stderr.splitlines()
    assert "insecure" in line

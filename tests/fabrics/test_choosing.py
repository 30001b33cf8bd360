"""The ways to name a device other than in a URL. Each server speaks that device alone."""

import ulps
from tests.mount.mounts import mounted
from tests.rdma.pinging import ping_server
from tests.support.commands import PATIENCE, Server, run_ulps
from tests.support.requirements import require_fuse
from tests.support.targets import Target


def test_ping_option():
    with ping_server("127.0.0.1:0", "--device", "roce") as (server, address):
        output = run_ulps("ping", address, "--device", "roce", "--count", 3).stdout
        assert server.wait(PATIENCE) == 0
    assert "3 sent over roce" in output


async def test_keyword_and_mount_option(export, tmp_path):
    require_fuse()
    with Server(export, "--no-root-squash", devices=["roce"]) as server:
        url = f"nfs+rdma://{server.address}/"
        async with ulps.open_filesystem(url, device="roce") as files:
            await files.write_bytes("file", b"hello")
        with mounted(url, tmp_path / "mnt", "device=roce"):
            assert (tmp_path / "mnt/file").read_bytes() == b"hello"


async def test_keyword_for_a_disk(tmp_path):
    with Target(tmp_path / "image", "--size", "1M", devices=["roce"]) as target:
        url = f"iser://{target.address}/{target.iqn}/0"
        async with ulps.open_disk(url, device="roce") as disk:
            await disk.pwrite(b"hello", 0)
    assert (tmp_path / "image").read_bytes().startswith(b"hello")

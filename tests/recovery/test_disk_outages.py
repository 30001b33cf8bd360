"""The network goes dark, or the target's own disk fills up."""

import errno
import os

import trio

import ulps
from tests.api.servers import raises_errno
from tests.mount.mounts import mounted, opened
from tests.support.commands import ULPS, run
from tests.support.namespaces import private_network
from tests.support.requirements import require_fuse, require_programs, require_root
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS
from tests.support.trees import MIB

PARTITION_SECONDS = 30
DROP_EVERYTHING = (
    "add table ip cut; add chain ip cut in { type filter hook input priority 0; policy drop; }"
)
ON_SMALL_FILESYSTEM = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'


def test_partition_heals_by_itself(tmp_path):
    async def use(number, transport):
        async with ulps.open_disk(target.url(transport)) as disk:
            ready.release()
            await partitioned.wait()
            await disk.pwrite(bytes([number + 1]) * MIB, number * MIB)
            assert healed.is_set()

    async def main():
        async with trio.open_nursery() as nursery:
            for number, transport in enumerate(TRANSPORTS):
                nursery.start_soon(use, number, transport)
                await ready.acquire()
            run("nft", DROP_EVERYTHING)
            partitioned.set()
            await trio.sleep(PARTITION_SECONDS)
            run("nft", "delete table ip cut")
            healed.set()

    require_root()
    require_programs("nft")
    image, ready, partitioned, healed = (
        tmp_path / "image",
        trio.Semaphore(0),
        trio.Event(),
        trio.Event(),
    )
    with private_network(), Target(image, "--size", len(TRANSPORTS) * MIB) as target:
        trio.run(main)
    assert image.read_bytes() == b"".join(bytes([n + 1]) * MIB for n in range(len(TRANSPORTS)))


def test_full_filesystem_is_enospc_on_the_mount(tmp_path):
    require_root()
    require_fuse()
    (small := tmp_path / "small").mkdir()
    command = "unshare", "--mount", "sh", "-c", ON_SMALL_FILESYSTEM, small, ULPS
    with (
        Target(small / "image", "--size", 8 * MIB, ulps=command) as target,
        mounted(target.url(), tmp_path / "mnt") as mount,
        opened(mount.path / "disk", os.O_RDWR) as disk,
    ):
        os.pwrite(disk, b"kept", 0)
        os.fsync(disk)
        os.pwrite(disk, b"x" * (MIB // 2), MIB)
        os.fsync(disk)
        os.pwrite(disk, b"x" * (MIB // 2), 2 * MIB)
        with raises_errno(errno.ENOSPC):
            os.fsync(disk)
        os.pwrite(disk, b"also", 4)
        os.fsync(disk)
        assert os.pread(disk, 8, 0) == b"keptalso"

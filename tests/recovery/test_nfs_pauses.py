"""A network that carries nothing for a while, and a client that stands still."""

import random
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import trio

import ulps
from tests.mount.mounts import paused
from tests.recovery.nfs_load import run_load
from tests.support.commands import PATIENCE, Server, run
from tests.support.namespaces import private_network
from tests.support.requirements import require_programs, require_root
from tests.support.routes import EVERY_ROUTE
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS

PARTITION = 30
DROP_ALL = "table inet cut { chain input { type filter hook input priority 0; policy drop; }; }"
DISK_SIZE = 1 << 20


def test_partition_heals_by_itself(export, tmp_path):
    require_root()
    require_programs("nft")
    images = [tmp_path / transport for transport in TRANSPORTS]
    for image in images:
        image.write_bytes(bytes(DISK_SIZE))
    working, healed = set(), trio.Event()

    def goes_on(name):
        working.add(name)
        return not healed.is_set()

    async def use_files(route):
        async with ulps.open_filesystem(server.url(route)) as fs:
            await run_load(fs, export, route, 0, partial(goes_on, route))

    async def use_disk(lun, transport):
        chance, expected = random.Random(lun), bytearray(DISK_SIZE)
        async with ulps.open_disk(target.url(transport, lun)) as disk:
            while goes_on(transport):
                offset, data = chance.randrange(DISK_SIZE // 2), chance.randbytes(100_000)
                await disk.pwrite(data, offset)
                expected[offset : offset + len(data)] = data
                await disk.flush()
                await trio.sleep(0.05)
        assert images[lun].read_bytes() == expected

    async def main():
        async with trio.open_nursery() as nursery:
            for route in EVERY_ROUTE:
                nursery.start_soon(use_files, route)
            for lun, transport in enumerate(TRANSPORTS):
                nursery.start_soon(use_disk, lun, transport)
            while len(working) < len(EVERY_ROUTE) + len(TRANSPORTS):  # noqa: ASYNC110
                await trio.sleep(0.02)
            run("nft", "-f", "-", input=DROP_ALL)
            await trio.sleep(PARTITION)
            assert len(nursery.child_tasks) == len(working)
            run("nft", "delete table inet cut")
            healed.set()

    with ExitStack() as stack:
        stack.enter_context(private_network())
        server = stack.enter_context(Server(export, "--no-root-squash"))
        target = stack.enter_context(Target(*images))
        trio.run(main)


SLEEPER = """
import errno, sys, trio, ulps

async def main():
    async with ulps.open_filesystem(sys.argv[1]) as fs:
        file = await fs.open("f", "r+b")
        await file.lock()
        print(flush=True)
        await trio.lowlevel.wait_readable(sys.stdin)
        await fs.write_bytes("new", b"new")
        for call in (file.pwrite(b"bad", 0), file.aclose()):
            try:
                await call
            except OSError as error:
                print(errno.errorcode[error.errno])

trio.run(main)
"""


async def test_suspended_process_opens_files_and_hears_of_its_lost_lock(export):
    (export / "f").write_bytes(b"old")
    with Server(export, "--no-root-squash", "--lease-time", "2") as server:
        url = server.url("iwarp+4.2")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", SLEEPER, url], **pipes) as sleeper:
            assert sleeper.stdout.readline() == b"\n"
            with paused(SimpleNamespace(process=sleeper)):
                async with ulps.open_filesystem(url) as fs, await fs.open("f", "r+b") as rival:
                    await rival.lock()
            assert sleeper.communicate(timeout=PATIENCE)[0].split() == [b"ENOLCK"] * 2
    assert [(export / name).read_bytes() for name in ("f", "new")] == [b"old", b"new"]

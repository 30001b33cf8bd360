"""Linux's NFS client rides out a restart of our server, and ours a restart of Linux's."""

import hashlib
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import ulps
from tests.interop.kernel import GUEST_SCRIPTS
from tests.interop.links import RXE, SIW, along
from tests.interop.locks import linux_tries_lock
from tests.interop.nfs_mounts import mounted, server_for
from tests.recovery.crashes import crash_repeatedly
from tests.support.transports import nfs_url

EXPORT = "/scratch/export"  # as guest/nfs-server.sh sets it
STOP = "/scratch/stop-appending"
USUAL_TIMES = "--lease-time 90 --grace-time 10"
SHORT_TIMES = "--lease-time 20 --grace-time 20"
LOAD_TIMEOUT = 300
# No reset comes over RoCE. Linux runs out of retries or, with nothing to send, out of patience.
SHORT_TIMEO = "timeo=100"
LOST_CONNECTION = re.compile(r"non-flush error status = 12|not responding, still trying")


def check_kernel_saw_only_a_lost_connection(linux):
    assert [line for line in linux.take_kernel_errors() if not LOST_CONNECTION.search(line)] == []


async def we_can_lock(url):
    async with ulps.open_filesystem(url) as fs, await fs.open("file", "r+b") as file:
        try:
            await file.lock(wait=False)
        except BlockingIOError:
            return False
        return True


@along((SIW, "4.2"), (RXE, "4.2"), (SIW, "3"))
def test_linux_writes_while_our_server_is_killed(linux, link, version, export):
    def progress():
        assert not load.done(), load.result()
        return file.stat().st_size

    file = export / "file"
    file.touch()
    command = f"rm -f {STOP}; {sys.executable} -IS {GUEST_SCRIPTS}/append.py file {STOP}"
    with (
        server_for(link, version, export) as server,
        mounted(linux, server, link, version, SHORT_TIMEO) as in_mount,
        ThreadPoolExecutor() as pool,
    ):
        load = pool.submit(in_mount, command, timeout=LOAD_TIMEOUT)
        try:
            crash_repeatedly(server, progress, kills=1)
            if version != "3":
                assert not trio.run(we_can_lock, server.url(link.device))
        finally:
            linux.run(f"touch {STOP}")
        assert load.result().strip() == hashlib.sha256(file.read_bytes()).hexdigest()
        if version != "3":
            assert trio.run(we_can_lock, server.url(link.device))
    check_kernel_saw_only_a_lost_connection(linux)


def restart_nfsd(linux, times, meanwhile=""):
    linux.run(f"rpc.nfsd 0\n{meanwhile}\nrpc.nfsd {times} --rdma=20049 4")


@pytest.fixture
def nfsd(linux):
    """Linux's server. Clients that other tests left behind cannot prolong its grace period."""
    linux.take_role("nfs-server")
    linux.run(f"find {EXPORT} -mindepth 1 -delete")
    yield
    restart_nfsd(linux, USUAL_TIMES)
    linux.run("echo Y > /proc/fs/nfsd/v4_end_grace || true")  # refused if it is over


@pytest.mark.usefixtures("nfsd")
@along((SIW, "4.2"), (RXE, "4.2"), (RXE, "3"))
async def test_we_write_while_linuxs_server_restarts(linux, link, version):
    async def append():
        data = chance.randbytes(chance.choice([1, 700, 5000, 70_000, (1 << 20) + 1]))
        await file.pwrite(data, len(written))
        await file.fsync()
        assert await file.pread(len(data), len(written)) == data
        written.extend(data)

    async def in_guest(script):
        return await trio.to_thread.run_sync(linux.run, script)

    chance, written = random.Random(0), bytearray()
    url = nfs_url(link.device, link.guest, EXPORT, version=version)
    async with (
        ulps.open_filesystem(url) as fs,
        await fs.open("file", "w+b") as file,
        await fs.open("unsynced", "w+b") as unsynced,
    ):
        if version != "3":
            await file.lock()
        await append()
        await unsynced.pwrite(b"sent twice", 0)
        await in_guest(f"until [ -s {EXPORT}/unsynced ]; do sleep 0.1; done")
        async with trio.open_nursery() as nursery:
            # As in a power cut, the server forgets what it has not been told to commit.
            forget = f": > {EXPORT}/unsynced"
            nursery.start_soon(trio.to_thread.run_sync, restart_nfsd, linux, SHORT_TIMES, forget)
            while nursery.child_tasks:
                await append()
        await append()
        if version != "3":
            async with linux_tries_lock(linux, f"{EXPORT}/file", offset=0, length=1) as held:
                assert not held
    if version != "3":
        async with linux_tries_lock(linux, f"{EXPORT}/file", offset=0, length=1) as held:
            assert held
    assert linux.run(f"cat {EXPORT}/unsynced") == "sent twice"
    assert linux.run(f"sha256sum {EXPORT}/file").split()[0] == hashlib.sha256(written).hexdigest()
    check_kernel_saw_only_a_lost_connection(linux)

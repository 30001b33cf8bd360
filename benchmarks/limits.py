"""Crowds, churn and huge directories, against a server process. Needs root for its namespace."""

import argparse
import gc
import os
import re
import resource
import signal
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import trio

import rdma
import ulps
from rdma.nurseries import open_background_nursery
from tests.iscsi.scripted import IserWire, Script, TcpWire
from tests.support.commands import Server, wait_until
from tests.support.namespaces import private_network
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS
from ulps.iscsi import pdus
from ulps.nfs.v3 import wire
from ulps.rpc.client import open_rpc_client
from ulps.rpc.credentials import NOBODY
from ulps.rpc.rdma_client import connect_over_rdma
from ulps.rpc.tcp import connect_over_tcp

MIB = 1 << 20
DEPTH = 4
AT_ONCE = 8
PROTOCOLS = "nfs", "disk"
PATIENCE = 600

# The `ulps` command, which on SIGUSR1 counts its tasks and objects.
COUNTING_ULPS = """
import gc, os, runpy, signal, trio
def count(*_):
    gc.collect()
    objects = gc.get_objects()
    tasks = sum(type(each) is trio.lowlevel.Task for each in objects)
    os.write(2, b"census %d %d\\n" % (tasks, len(objects)))
signal.signal(signal.SIGUSR1, count)
runpy.run_module("ulps", run_name="__main__")
"""


class Census(NamedTuple):
    descriptors: int
    tasks: int
    objects: int
    mebibytes: float


def mebibytes_of(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def cpu_seconds_of(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def census_of(server):
    def counts():
        return re.findall(r"census (\d+) (\d+)\n", server.log)

    earlier = len(counts())
    server.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: len(counts()) > earlier, "the server's census")
    descriptors = len(os.listdir(f"/proc/{server.process.pid}/fd"))
    return Census(descriptors, *map(int, counts()[-1]), mebibytes_of(server, "VmRSS"))


def has_leaked(census, fresh):
    """Finished tasks are counted too, and a local variable may hold the last one."""
    return census.descriptors > fresh.descriptors or census.tasks > fresh.tasks + 2


def settled_census(server, fresh, seconds=30):
    """Once the server is back to the descriptors and tasks of `fresh`, or time is up."""
    deadline = time.monotonic() + seconds
    while has_leaked(census := census_of(server), fresh) and time.monotonic() < deadline:
        time.sleep(0.5)
    return census


@contextmanager
def serving(protocol, scratch):
    """Serves `DEPTH` MiB: as the file `data`, or as a disk."""
    (export := scratch / "export").mkdir(exist_ok=True)
    (export / "data").write_bytes(bytes(DEPTH * MIB))
    command = sys.executable, "-c", COUNTING_ULPS
    if protocol == "nfs":
        server = Server(export, "--no-root-squash", ulps=command)
    else:
        server = Target(export / "data", ulps=command)
    with server, patch("rdma.sockets.RESERVED_PORTS", ()):  # There are too few for a crowd.
        yield server


@asynccontextmanager
async def open_data(server, transport, number):
    if isinstance(server, Target):
        async with ulps.open_disk(server.url(transport), timeout=PATIENCE) as disk:
            yield disk
        return
    url = server.url(f"{transport}+{('3', '4.2')[number % 2]}")
    async with (
        ulps.open_filesystem(url, timeout=PATIENCE) as files,
        await files.open("data", "r+b") as file,
    ):
        yield file


def open_fabric(transport):
    return nullcontext() if transport == "tcp" else rdma.open_device(transport)


async def log_in(server, device, number):
    """A session that costs this process far less than a `Disk`."""
    if device is None:
        link = TcpWire(await trio.open_tcp_stream(server.host, server.port))
    else:
        link = IserWire(device)
        await rdma.connect(link.queue_pair, server.host, server.port, private_data=b"\x80\0\0\0")
    script = Script(link, target=server.iqn, isid=number.to_bytes(6))
    assert await script.log_in() == 0
    return script


async def answer_pings(script):
    while True:
        ping, _ = await script.receive()
        answer = pdus.NopOut(task_tag=pdus.NO_TAG, transfer_tag=ping.transfer_tag)
        await script.send(answer._replace(immediate=True, cmd_sn=script.cmd_sn))


async def crowd(server, transport, idle, busy, rounds):
    """Returns the server's peak memory, in MiB."""
    block, start, leave = b"x" * MIB, trio.Event(), trio.Event()
    finished, connected, connecting = trio.Semaphore(0), trio.Semaphore(0), trio.Semaphore(AT_ONCE)

    async def work(data, offset):
        for _ in range(rounds):
            await data.pwrite(block, offset)
            assert await data.pread(MIB, offset) == block

    async def idle_initiator(number):
        async with connecting:
            script = await log_in(server, device, number)
        connected.release()
        async with open_background_nursery() as pings:
            pings.start_soon(answer_pings, script)
            await leave.wait()
        script.wire.close()

    async def client(number):
        await connecting.acquire()
        async with open_data(server, transport, number) as data:
            await data.pread(4096, 0)
            connecting.release()
            connected.release()
            if number < busy:
                await start.wait()
                async with trio.open_nursery() as workers:
                    for position in range(DEPTH):
                        workers.start_soon(work, data, position * MIB)
                finished.release()
            await leave.wait()

    async with open_fabric(transport) as device, trio.open_nursery() as clients:
        for number in range(idle + busy):
            is_light = number >= busy and isinstance(server, Target)
            clients.start_soon(idle_initiator if is_light else client, number)
        for _ in range(idle + busy):
            await connected.acquire()
        start.set()
        for _ in range(busy):
            await finished.acquire()
        leave.set()
    return mebibytes_of(server, "VmHWM")


async def churn(server, transport, cycles):
    """Each connection makes a call or logs in, and is then dropped without a goodbye."""
    address, numbers = (server.host, server.port), iter(range(cycles))

    async def call(device):
        connect = connect_over_tcp if device is None else partial(connect_over_rdma, device)
        async with open_rpc_client(partial(connect, *address), server.address, PATIENCE) as rpc:
            await rpc.call(wire.NULL, NOBODY, None)

    async def cycle(device):
        for number in numbers:
            if isinstance(server, Target):
                (await log_in(server, device, number)).wire.close()
            else:
                await call(device)

    async with open_fabric(transport) as device, trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(cycle, device)


async def listing(server, route, name, entries):
    """The server's CPU seconds, and the longest wait of a client that asks five times a second."""
    waits = []

    async def keep_asking(files):
        while True:
            began = time.monotonic()
            await files.stat("data")
            waits.append(time.monotonic() - began)
            await trio.sleep(0.2)

    async with (
        ulps.open_filesystem(server.url(route)) as lister,
        ulps.open_filesystem(server.url(route)) as other,
        open_background_nursery() as nursery,
    ):
        nursery.start_soon(keep_asking, other)
        before = cpu_seconds_of(server)
        assert len(await lister.listdir(name)) == entries
        return cpu_seconds_of(server) - before, max(waits)


def report_crowd(scratch, transport, protocols):
    for protocol in protocols:
        with serving(protocol, scratch) as server:
            peak = trio.run(crowd, server, transport, 1000, 100, 2)
            yield f"{protocol}: {peak:.0f} MiB at the peak"


def report_churn(scratch, transport, protocols):
    for protocol in protocols:
        with serving(protocol, scratch) as server:
            counts = [census_of(server)]
            for _ in range(2):
                trio.run(churn, server, transport, 5000)
                counts.append(settled_census(server, counts[0]))
            yield f"{protocol}, after 0, 5,000 and 10,000: " + "; ".join(
                f"{field} {' '.join(f'{value:.0f}' for value in values)}"
                for field, *values in zip(Census._fields, *counts, strict=True)
            )


def report_listing(scratch, transport, protocols):
    if "nfs" not in protocols:
        return
    sizes = 20_000, 200_000
    for size in sizes:
        if not (directory := scratch / "export" / str(size)).exists():
            directory.mkdir(parents=True)
            for number in range(size):
                os.mknod(directory / f"file{number}")
    for version in ("3", "4.2"):
        with serving("nfs", scratch) as server:
            (small, _), (large, wait) = (
                trio.run(listing, server, f"{transport}+{version}", str(size), size)
                for size in sizes
            )
        yield (
            f"version {version}: {small:.2f} and {large:.2f} CPU seconds, "
            f"{large / small:.1f} times; another client waited at most {wait * 1000:.0f} ms"
        )


LOADS = {"crowd": report_crowd, "churn": report_churn, "listing": report_listing}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--load", action="append", choices=LOADS, help="default: all")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="default: all")
    parser.add_argument("--protocol", action="append", choices=PROTOCOLS, help="default: all")
    arguments = parser.parse_args()
    protocols = arguments.protocol or PROTOCOLS
    gc.set_threshold(50_000)  # Only here, where a thousand clients share one process.
    if os.geteuid():
        parser.error("a private network needs root; run it with sudo")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with private_network(), tempfile.TemporaryDirectory(prefix="ulps-", dir="/var/tmp") as scratch:
        for load in arguments.load or LOADS:
            for transport in arguments.transport or TRANSPORTS:
                for line in LOADS[load](Path(scratch), transport, protocols):
                    print(f"{load} over {transport}, {line}", flush=True)


if __name__ == "__main__":
    main()

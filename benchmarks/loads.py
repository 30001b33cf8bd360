"""Loads that need no mount. Each checks its data outside the timing, and returns a `Sample`."""

import json
import math
import os
import re
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

import trio

import ulps
from benchmarks.contenders import LOAD_TIMEOUT, OurNfs, ask_client, iperf3_server, perf_server
from benchmarks.meter import Meter, Sample
from benchmarks.pattern import MIB, check
from tests.support.commands import run, run_ulps
from tests.support.targets import Target

SECTOR = 512
SPARSE_SIZE = 8 << 40  # ext4 takes files of up to 16 TiB
DEPTH = 8
LEAST_STREAM = 64 * MIB  # iperf3 does not count what is in the socket buffers when it stops


@contextmanager
def subject(site, pattern):
    """Yield the file, and a byte to write that it does not hold yet. Writes are then checked."""
    if not pattern.write:
        site.chill_source()
        yield site.source, 0
        return
    fill = next(site.serials) % 255 + 1
    yield site.sink, fill
    expected = bytes([fill]) * pattern.size
    with site.sink.open("rb") as file:
        for offset in set(pattern.offsets(site.size)):
            found = os.pread(file.fileno(), pattern.size, offset)
            check(found == expected, f"wrong data was written at offset {offset}")


def sample(meter, pattern, count):
    return meter.of_bytes(count * pattern.size) if pattern.is_bulk else meter.of_operations(count)


def our_client(site, pattern, contender):
    with subject(site, pattern) as (path, fill):
        server = contender.reach(site, path)
        place = {"url": server.url, "name": server.name, "path": str(path)}
        meter = ask_client(
            site, "pattern", server.pids, pattern=asdict(pattern), fill=fill, **place
        )
    return sample(meter, pattern, pattern.count(site.size))


def compare_once(site, url):
    """The peers' clients discard what they read, so read it all once more."""
    command = ["qemu-img", "compare", "-f", "raw", "-F", "raw", url, site.source]
    site.keep(url, lambda: nullcontext(run(*command, timeout=LOAD_TIMEOUT)), client=True)


def qemu_img(site, pattern, contender):
    count = pattern.count(site.size)
    options = ["-c", count, "-d", pattern.depth, "-s", pattern.size, "-S", pattern.stride]
    options += ["-t", "directsync" if pattern.synced else "none"]
    with subject(site, pattern) as (path, fill):
        server = contender.reach(site, path)
        options += ["-w", f"--pattern={fill}"] if pattern.write else []
        with Meter(server.pids) as meter:
            done = run("qemu-img", "bench", "-f", "raw", *options, server.url, timeout=LOAD_TIMEOUT)
    if not pattern.write:
        compare_once(site, server.url)
    seconds = float(re.search(r"completed in ([\d.]+) seconds", done.stdout)[1])
    meter.seconds = max(seconds, 0.001)  # it prints milliseconds
    return sample(meter, pattern, count)


def iscsi_perf(site, pattern, contender):
    """It only reads, and for whole seconds."""
    server = contender.reach(site, site.source)
    options = ["-t", 1, "-m", pattern.depth, "-b", pattern.size // SECTOR]
    options += [] if pattern.is_bulk else ["--random"]
    with Meter(server.pids) as meter:
        done = run("iscsi-perf", *options, server.url)
    compare_once(site, server.url)
    rate = int(re.findall(r"iops average (\d+)", done.stdout)[-1])
    return sample(meter, pattern, rate * meter.seconds)


def rdma_write(site, copies, device):
    """Send as much as `copies` source files hold."""
    server = site.keep(("perf", device), lambda: perf_server(site, device))
    count = math.ceil(copies * site.size / MIB)
    words = [server.url, f"--device={device}", "--operation=write", f"--count={count}"]
    words += [f"--size={MIB}", f"--depth={DEPTH}"]
    return ask_client(site, "perf", server.pids, words=words).of_bytes(count * MIB)


def iperf3(site, copies):
    length = max(copies * site.size, LEAST_STREAM)
    command = ["iperf3", "--json", "--client", site.host, "--bytes", length]
    with Meter([iperf3_server(site).pid]) as meter:
        done = run(*command, timeout=LOAD_TIMEOUT)
    received = json.loads(done.stdout)["end"]["sum_received"]
    meter.seconds = received["seconds"]
    return meter.of_bytes(received["bytes"])


def list_export(site):
    server = OurNfs().reach(site, site.source)
    with Meter(server.pids) as meter:
        done = run_ulps("ls", server.url)
    check(sorted(done.stdout.split()) == sorted(os.listdir(site.export)), "the listing is wrong")
    return Sample(meter.seconds * 1000)


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return Sample(int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024)


def pieces(path):
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(MIB), b"")


async def scatter(url, site):
    """Write the source's pieces at even steps over the whole disk, then read them back."""
    step = SPARSE_SIZE // site.size * MIB

    async def write(share):
        for number, piece in share:
            await disk.pwrite(piece, number * step)

    async def read(share):
        for number, piece in share:
            check(await disk.pread(MIB, number * step) == piece, f"piece {number} is wrong")

    async with ulps.open_disk(url) as disk:
        for job in (write, read):
            share = enumerate(pieces(site.source))
            async with trio.open_nursery() as workers:
                for _ in range(DEPTH):
                    workers.start_soon(job, share)
            await disk.flush()


def target_memory(site):
    with tempfile.NamedTemporaryFile(dir=site.export) as image:
        image.truncate(SPARSE_SIZE)
        with Target(image.name) as target:
            trio.run(scatter, target.url(), site)
            return peak_memory(target.process.pid)

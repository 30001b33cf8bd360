"""Our side of `qemu-img bench` and iperf3. It stays between loads, as starting takes a while.

Each line of input is a job and its arguments in JSON, and each line of output a `Meter`.
"""

import io
import json
import os
import sys
from contextlib import AsyncExitStack, redirect_stdout
from dataclasses import asdict

import trio

import ulps
import ulps.cli
from benchmarks import variants
from benchmarks.meter import Meter
from benchmarks.pattern import Pattern, check, stamp

COMPARE_EVERY = 61  # reads; the others are checked by their length and stamp


async def connect(stack, url, name, write):
    """Return a disk or a file, and what makes its writes stable."""
    if name is None:
        disk = await stack.enter_async_context(ulps.open_disk(url))
        return disk, disk.flush
    filesystem = await stack.enter_async_context(ulps.open_filesystem(url))
    file = await stack.enter_async_context(await filesystem.open(name, "r+b" if write else "rb"))
    return file, file.fsync


async def follow(pattern, url, name, file_size, fill, meter):
    """Return some of what was read, by offset."""
    requests = enumerate(pattern.offsets(file_size))
    payload = bytes([fill]) * pattern.size
    kept = {}

    async def read(file, _):
        for number, offset in requests:
            data = await file.pread(pattern.size, offset)
            if len(data) != pattern.size or data[:8] != stamp(offset):
                raise AssertionError(f"wrong data was read at offset {offset}")
            if number % COMPARE_EVERY == 0:
                kept[offset] = data

    async def write(file, sync):
        for _, offset in requests:
            await file.pwrite(payload, offset)
            if pattern.synced:
                await sync()

    async with AsyncExitStack() as stack:
        clients = [await connect(stack, url, name, pattern.write) for _ in range(pattern.clients)]
        with meter:
            async with trio.open_nursery() as workers:
                for client in clients * pattern.depth:
                    workers.start_soon(write if pattern.write else read, *client)
    return kept


def run_pattern(meter, pattern, url, name, path, fill):
    """`path` is the server's own name for the file."""
    kept = trio.run(follow, Pattern(**pattern), url, name, os.path.getsize(path), fill, meter)
    with open(path, "rb") as file:
        for offset, data in kept.items():
            expected = os.pread(file.fileno(), len(data), offset)
            check(data == expected, f"wrong data was read at offset {offset}")


def run_perf(meter, words):
    """`ulps perf`, which checks every message itself."""
    with redirect_stdout(io.StringIO()) as output, meter:
        try:
            ulps.cli.main(["perf", "--json", *words])
        except SystemExit as ending:
            if ending.code:
                raise
    [result] = json.loads(output.getvalue())
    meter.seconds = result["seconds"]


JOBS = {"pattern": run_pattern, "perf": run_perf}

if __name__ == "__main__":
    variants.register()
    for line in sys.stdin:
        job, pids, arguments = json.loads(line)
        meter = Meter(pids)
        JOBS[job](meter, **arguments)
        print(json.dumps(asdict(meter)), flush=True)

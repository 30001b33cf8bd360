"""The work. Each load returns its figures by label, after checking the data outside the timing."""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import trio

import ulps
from benchmarks.contenders import ulps_mount
from benchmarks.pattern import FILL, MIB, stamp
from tests.support import CHECKOUT
from tests.support.commands import Server, run
from tests.support.targets import Target
from tests.support.trees import describe
from ulps.pipeline import DEPTH

LOAD_TIMEOUT = 600
FILE_NUMBERS = itertools.count()
MEMORY_FILE_COPIES = 8  # of the source file
SPARSE_SIZE = 8 << 40  # ext4 takes files of up to 16 TiB


def pieces(path):
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(MIB), b"")


@contextmanager
def subject(pattern, stage):
    """The file to read, or one to write, which is checked afterwards."""
    if not pattern.write:
        yield stage.source
        return
    # A new name each time, as NFS-Ganesha would still reach the deleted file by the old one.
    target = stage.export / f"written{next(FILE_NUMBERS)}"
    shutil.copyfile(stage.source, target)
    yield target
    assert target.stat().st_size == stage.size
    assert set(pieces(target)) == {bytes([FILL]) * MIB}, "wrong data was written"
    target.unlink()


def run_client(pattern, *place):
    command = [sys.executable, "-m", "benchmarks.client", json.dumps(asdict(pattern)), *place]
    return float(run(*command, cwd=CHECKOUT, timeout=LOAD_TIMEOUT).stdout)


def our_client(pattern, stage, contender):
    with subject(pattern, stage) as path, contender(stage, path) as (label, place):
        seconds = run_client(pattern, *place)
    return {label: pattern.figure(stage.size, seconds)}


def qemu_img(pattern, stage, contender):
    options = ["-c", pattern.count(stage.size), "-d", pattern.depth]
    options += ["-s", pattern.size, "-S", pattern.stride]
    options += ["-w", f"--pattern={FILL}"] if pattern.write else []
    with subject(pattern, stage) as path, contender(stage, path) as (label, place):
        url = "/".join(place)
        command = ["qemu-img", "bench", "-f", "raw", "-t", "none", *options, url]
        output = run(*command, timeout=LOAD_TIMEOUT).stdout
        if not pattern.write:  # `bench` discards what it reads
            run("qemu-img", "compare", "-f", "raw", "-F", "raw", url, stage.source)
    seconds = float(re.search(r"completed in ([\d.]+) seconds", output)[1])
    return {label: pattern.figure(stage.size, max(seconds, 0.001))}  # it prints milliseconds


def read_file(stage, contender):
    path = stage.mountpoint / stage.source.name
    buffer = bytearray(MIB)
    with contender(stage) as label:
        start = time.perf_counter()
        with path.open("rb", buffering=0) as file:
            for offset in range(0, stage.size, MIB):
                assert file.readinto(buffer) == MIB
                assert buffer.startswith(stamp(offset))
        seconds = time.perf_counter() - start
        run("cmp", path, stage.source)
    return {label: stage.size / seconds / 1e6}


def write_copies(source, destination, copies):
    with destination.open("wb") as file:
        for _ in range(copies):
            file.writelines(pieces(source))
        file.flush()
        os.fsync(file.fileno())


def write_file(stage, contender):
    with contender(stage) as label:
        start = time.perf_counter()
        write_copies(stage.source, stage.mountpoint / stage.target.name, 1)
        seconds = time.perf_counter() - start
    run("cmp", stage.target, stage.source)
    stage.target.unlink()
    return {label: stage.size / seconds / 1e6}


def untar(stage, contender):
    expected = describe(stage.tree)
    command = ["tar", "-xf", stage.tree.with_suffix(".tar"), "--no-same-owner"]
    with contender(stage) as label:
        start = time.perf_counter()
        run(*command, "-C", stage.mountpoint, timeout=LOAD_TIMEOUT)
        seconds = time.perf_counter() - start
    assert describe(stage.export / stage.tree.name) == expected
    shutil.rmtree(stage.export / stage.tree.name)
    return {label: sum(kind == "file" for kind, *_ in expected.values()) / seconds}


def peak_mebibytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


def peak_memory(stage, route):
    path = stage.mountpoint / "large"
    mount_peaks = []
    with (
        tempfile.TemporaryDirectory(dir=stage.scratch) as export,
        Server(export, "--no-root-squash") as server,
    ):
        with ulps_mount(server.url(route), stage.mountpoint) as mount:
            write_copies(stage.source, path, MEMORY_FILE_COPIES)
            mount_peaks.append(peak_mebibytes(mount))
        with ulps_mount(server.url(route), stage.mountpoint) as mount, path.open("rb") as file:
            for _ in range(MEMORY_FILE_COPIES):
                assert all(file.read(MIB) == piece for piece in pieces(stage.source))
            mount_peaks.append(peak_mebibytes(mount))
        return {"server": peak_mebibytes(server.process), "mount": max(mount_peaks)}


async def scatter(url, stage):
    """Write the source's pieces at even steps over the whole disk, then read them back."""
    step = SPARSE_SIZE // stage.size * MIB

    async def write(share):
        for number, piece in share:
            await disk.pwrite(piece, number * step)

    async def check(share):
        for number, piece in share:
            assert await disk.pread(MIB, number * step) == piece

    async with ulps.open_disk(url) as disk:
        for job in (write, check):
            share = enumerate(pieces(stage.source))
            async with trio.open_nursery() as workers:
                for _ in range(DEPTH):
                    workers.start_soon(job, share)
            await disk.flush()


def peak_target_memory(stage, transport):
    with tempfile.NamedTemporaryFile(dir=stage.scratch) as image:
        image.truncate(SPARSE_SIZE)
        with Target(image.name) as target:
            trio.run(scatter, target.url(transport), stage)
            return {"target": peak_mebibytes(target.process)}

"""A load that checks every byte and name, through the API or a mount.

As a program it takes EXPORT PROGRESS SEED PLACE..., each place a URL or a mount point, and runs
until its input ends. Mounts need that: a test that starts a server closes copies of its own
descriptors, and closing waits for the server.
"""

import os
import random
import sys
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

import ulps
from ulps.urls import is_url

SIZES = [1, 700, 5000, 70_000, 300_000, (1 << 20) + 1]
SPAN = 1 << 20


class Local:
    """A directory, with the methods of `ulps.Filesystem`. They block."""

    def __init__(self, top):
        self._top = Path(top)

    def __getattr__(self, name):
        async def call(*arguments):
            paths = 2 if name in ("rename", "link") else 1
            located = [self._top / path for path in arguments[:paths]]
            return getattr(os, name)(*located, *arguments[paths:])

        return call

    async def symlink(self, target, path):
        os.symlink(target, self._top / path)

    async def open(self, path, mode):
        return _LocalFile((self._top / path).open(mode, buffering=0))


class _LocalFile:
    def __init__(self, file):
        self._file = file

    async def pwrite(self, data, offset):
        return os.pwrite(self._file.fileno(), data, offset)

    async def pread(self, count, offset):
        return os.pread(self._file.fileno(), count, offset)

    async def truncate(self, size):
        return self._file.truncate(size)

    async def fsync(self):
        os.fsync(self._file.fileno())

    async def aclose(self):
        self._file.close()


async def _write_and_check(file, expected, chance):
    for _ in range(chance.randint(1, 5)):
        offset, data = chance.randrange(SPAN), chance.randbytes(chance.choice(SIZES))
        assert await file.pwrite(data, offset) == len(data)
        expected.extend(bytes(max(offset - len(expected), 0)))
        expected[offset : offset + len(data)] = data
    if chance.random() < 0.2:
        size = chance.randint(0, len(expected))
        await file.truncate(size)
        del expected[size:]
    if chance.random() < 0.5:
        offset = chance.randrange(SPAN)
        assert await file.pread(100_000, offset) == expected[offset : offset + 100_000]


async def _change_names(fs, top, on_server, chance):
    data = chance.randbytes(999)
    with suppress(FileExistsError):  # if the server died between making it and replying
        await fs.mkdir(f"{top}/d")
    file = await fs.open(f"{top}/d/new", "wb")
    await file.pwrite(data, 0)
    await file.aclose()
    await fs.rename(f"{top}/d/new", f"{top}/renamed")
    await fs.link(f"{top}/renamed", f"{top}/d/linked")
    await fs.symlink("target", f"{top}/d/symlink")
    assert (on_server / "d/linked").read_bytes() == data
    assert sorted(await fs.listdir(f"{top}/d")) == ["linked", "symlink"]
    for name in ("d/linked", "d/symlink"):
        await fs.unlink(f"{top}/{name}")
    await fs.rmdir(f"{top}/d")
    assert sorted(os.listdir(on_server)) == ["data", "renamed"]


async def run_load(fs, export, top, seed, goes_on):
    """Work in the new directory `top`, asking `goes_on` after each round."""
    chance, expected = random.Random(f"{seed} {top}"), bytearray()
    await fs.mkdir(top)
    file = await fs.open(f"{top}/data", "w+b")
    while True:
        await _write_and_check(file, expected, chance)
        await _change_names(fs, top, export / top, chance)
        if chance.random() < 0.5:
            await file.fsync()
            assert (export / top / "data").read_bytes() == expected
        if not goes_on():
            break
    await file.aclose()
    assert (export / top / "data").read_bytes() == expected


@asynccontextmanager
async def _open(place):
    if is_url(place):
        async with ulps.open_filesystem(place) as fs:
            yield fs
    else:
        yield Local(place)


async def _main(export, progress, seed, *places):
    stopping = threading.Event()

    async def work(number):
        def goes_on():
            with Path(progress, str(number)).open("ab") as rounds:
                rounds.write(b".")
            return not stopping.is_set()

        async with _open(places[number]) as fs:
            await run_load(fs, Path(export), f"load{number}", seed, goes_on)

    async with trio.open_nursery() as nursery:
        for number, place in enumerate(places):
            if is_url(place):
                nursery.start_soon(work, number)
            else:
                nursery.start_soon(trio.to_thread.run_sync, trio.run, work, number)
        try:
            await trio.lowlevel.wait_readable(sys.stdin)
        finally:
            stopping.set()


if __name__ == "__main__":
    trio.run(_main, *sys.argv[1:])

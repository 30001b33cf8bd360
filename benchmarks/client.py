"""Our side of `qemu-img bench`: follow a pattern through the public API and print the seconds.

usage: python -m benchmarks.client PATTERN-AS-JSON (EXPORT-URL NAME | DISK-URL)
"""

import json
import sys
import time

import trio

import ulps
from benchmarks.pattern import FILL, Pattern, stamp


async def follow(pattern, file, file_size):
    offsets = (n * pattern.stride % file_size for n in range(pattern.count(file_size)))
    payload = bytes([FILL]) * pattern.size

    async def read():
        for offset in offsets:
            data = await file.pread(pattern.size, offset)
            if len(data) != pattern.size or data[:8] != stamp(offset):
                raise AssertionError(f"wrong data at offset {offset}")

    async def write():
        for offset in offsets:
            await file.pwrite(payload, offset)

    async with trio.open_nursery() as workers:
        for _ in range(pattern.depth):
            workers.start_soon(write if pattern.write else read)


async def on_disk(pattern, url):
    async with ulps.open_disk(url) as disk:
        start = time.perf_counter()
        await follow(pattern, disk, disk.size)
        print(time.perf_counter() - start)


async def on_file(pattern, url, name):
    async with ulps.open_filesystem(url) as fs:
        file_size = (await fs.stat(name)).st_size
        start = time.perf_counter()
        # Closing is timed too, as it waits for the writes.
        async with await fs.open(name, "r+b" if pattern.write else "rb") as file:
            await follow(pattern, file, file_size)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    place = sys.argv[2:]
    trio.run(on_disk if len(place) == 1 else on_file, Pattern(**json.loads(sys.argv[1])), *place)

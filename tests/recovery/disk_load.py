"""A verifying write load. As a program: PATH IMAGE PROGRESS-FILE, until its input ends."""

import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKERS = 4
SHARE = (1 << 20) + 128
"""Each worker's bytes. Neighbours share a block."""
SIZE = WORKERS * SHARE


def steps(worker, model):
    """Yield an offset, what must be there, what to write over it, and whether to flush then."""
    chance = random.Random(worker)
    while True:
        length = chance.choice([100, 4096, 65536, 300_000])
        place = chance.choice([0, SHARE - length, *chance.sample(range(SHARE - length), 8)])
        offset, data = worker * SHARE + place, chance.randbytes(length)
        old, model[offset : offset + length] = model[offset : offset + length], data
        yield offset, old, data, chance.random() < 0.05


def main(path, image, progress_file):
    def work(worker):
        writer, reader = os.open(path, os.O_WRONLY), os.open(path, os.O_RDONLY | os.O_DIRECT)
        for offset, old, data, flush in steps(worker, model):
            assert os.pread(reader, len(old), offset) == old
            assert os.pwrite(writer, data, offset) == len(data)
            if flush:
                os.fsync(writer)
            progress.write(b".")
            if stopping.is_set():
                break
        os.close(writer)

    model, stopping = bytearray(SIZE), threading.Event()
    with Path(progress_file).open("ab", buffering=0) as progress, ThreadPoolExecutor() as pool:
        results = pool.map(work, range(WORKERS))
        sys.stdin.read()
        stopping.set()
        list(results)
    assert Path(image).read_bytes() == model


if __name__ == "__main__":
    main(*sys.argv[1:])

"""usage: append.py FILE STOP

Locks FILE, then appends to it and reads back until STOP exists. Prints the data's SHA-256.
"""

import fcntl
import hashlib
import os
import random
import sys

_, path, stop = sys.argv
descriptor = os.open(path, os.O_RDWR)
fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
chance, digest, size = random.Random(0), hashlib.sha256(), 0
while not os.path.exists(stop):
    data = chance.randbytes(chance.choice([1, 700, 5000, 70_000, (1 << 20) + 1]))
    assert os.write(descriptor, data) == len(data)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(descriptor, len(data), size) == data
    digest.update(data)
    size += len(data)
os.close(descriptor)
print(digest.hexdigest())

"""usage: lock.py FILE OFFSET LENGTH

Prints `busy`, or its process ID and then holds the lock until it is killed.
"""

import fcntl
import os
import signal
import sys

_, path, offset, length = sys.argv
descriptor = os.open(path, os.O_RDWR)
try:
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, int(length), int(offset))
except BlockingIOError:
    print("busy")
else:
    print(os.getpid(), flush=True)
    os.closerange(1, 3)  # the caller reads until the end of the output
    signal.pause()

"""Time and CPU time, of this process and of the servers that work for it."""

import ctypes
import resource
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Sample:
    figure: float
    cpu: float | None = None  # seconds for each GiB, or microseconds for each operation


def process_seconds(pid):
    """The CPU time of a process and its living descendants, finer than /proc's ticks."""
    clock = ctypes.c_int()
    if libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(f"process {pid} has ended")
    seconds = time.clock_gettime(clock.value)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            seconds += process_seconds(int(child))
    return seconds


@dataclass
class Meter:
    """Measures a block: this process, the commands that it runs meanwhile, and `pids`."""

    pids: list
    seconds: float = 0
    cpu_seconds: float = 0

    def __enter__(self):
        self.cpu_seconds = -self._cpu_so_far()
        self.seconds = -time.perf_counter()
        return self

    def __exit__(self, failure, *_):
        if failure is None:
            self.seconds += time.perf_counter()
            self.cpu_seconds += self._cpu_so_far()

    def _cpu_so_far(self):
        commands = resource.getrusage(resource.RUSAGE_CHILDREN)
        servers = sum(map(process_seconds, self.pids))
        return time.process_time() + commands.ru_utime + commands.ru_stime + servers

    def of_bytes(self, count):
        return Sample(count / self.seconds / 1e6, self.cpu_seconds / count * (1 << 30))

    def of_operations(self, count):
        return Sample(count / self.seconds, self.cpu_seconds / count * 1e6)

"""Mounting as a user would."""

import os
import select
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.commands import PATIENCE, ULPS, end, run


def mount_table_entry(path):
    """The source, type and options of what is mounted on `path`, or None."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        source, target, kind, options, *_ = line.split()
        if target == str(path):
            return source, kind, options.split(",")
    return None


def detach(path):
    if mount_table_entry(path):
        run("fusermount3", "-uz", path)


@dataclass
class Mount:
    path: Path
    process: subprocess.Popen

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10


@contextmanager
def mounted(url, path, *options, ulps=(ULPS,), stderr=None):
    """`ulps mount --foreground`, for the length of a block."""
    path.mkdir(exist_ok=True)
    command = [*ulps, "mount", url, path, "--foreground", "-o", ",".join(options)]
    with subprocess.Popen(
        list(map(os.fspath, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
    ) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE)[0], "the mount never started"
            assert process.stdout.readline() == b"ready\n"
            yield Mount(path, process)
        finally:
            end(process)
            detach(path)


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def opened(path, flags, mode=0o644):
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

"""`ulps ping --listen` in a process of its own."""

import subprocess
from contextlib import contextmanager

from tests.support.commands import ULPS, background


@contextmanager
def ping_server(address, *options):
    """Yield the process, and the address that it printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with background(ULPS, "ping", "--listen", address, *options, **pipes) as process:
        printed = process.stdout.readline().strip()
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield process, printed

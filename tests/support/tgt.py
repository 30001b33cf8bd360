"""tgt, tuned for speed, on the usual port of a private network."""

import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.commands import background, end, run, wait_until

PROGRAMS = ["tgtd", "tgtadm", "env"]
NAME = "iqn.2026-12.test:peer"
TUNING = {
    "MaxRecvDataSegmentLength": 262144,
    "MaxXmitDataSegmentLength": 262144,
    "FirstBurstLength": 262144,
    "MaxBurstLength": 1048576,
    "InitialR2T": "No",
}


@dataclass
class Tgt:
    environment: str
    pid: int = 0
    url: str = f"iscsi://127.0.0.1/{NAME}/1"

    def admin(self, operation, mode, *arguments, check=True):
        command = ["tgtadm", "--lld", "iscsi", "--op", operation, "--mode", mode, *arguments]
        return run("env", self.environment, *command, check=check)

    def configure(self, settings):
        for key, value in settings.items():
            self.admin("update", "target", "--tid", 1, "-n", key, "-v", value)


@contextmanager
def tgt(image, scratch, *, settings=TUNING, block_size=512, host="127.0.0.1", stderr=None):
    """Serve `image` at the `url` of what it yields. Call it inside `private_network`."""
    peer = Tgt(f"TGT_IPC_SOCKET={os.fspath(scratch)}/tgt", url=f"iscsi://{host}/{NAME}/1")
    command = ["tgtd", "-f", "--iscsi", f"portal={host}:3260"]
    with background("env", peer.environment, *command, stderr=stderr) as server:
        try:
            peer.pid = server.pid
            wait_until(lambda: peer.admin("show", "target", check=False).returncode == 0, "tgtd")
            peer.admin("new", "target", "--tid", 1, "-T", NAME)
            unit = ["--tid", 1, "--lun", 1, "-b", image, "--blocksize", block_size]
            peer.admin("new", "logicalunit", *unit)
            peer.admin("bind", "target", "--tid", 1, "-I", "ALL")
            peer.configure(settings)
            yield peer
        finally:
            end(server, signal.SIGKILL)  # it ignores SIGTERM while it has targets

"""Values that are this host's own, and stay the same across restarts."""

import hmac
import os
import socket
from contextlib import suppress
from pathlib import Path


def host_digest(purpose: bytes) -> bytes:
    """Disks and initiators are known by these 32 bytes: never change how they are made."""
    host = os.fsencode(socket.gethostname())
    with suppress(OSError):
        host = Path("/etc/machine-id").read_bytes().strip() or host
    # machine-id(5) asks for a keyed hash, so that the ID itself never reaches the network.
    return hmac.digest(host, purpose, "sha256")

"""Names that stay the same across restarts, with nothing stored."""

import errno
import hmac
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_AUTHORITY = "iqn.2026-12.invalid.ulps"
_MAX_NAME_BYTES = 223  # RFC 7143, section 4.2.7.1
_NAME = re.compile(
    r"iqn\.[0-9]{4}-[0-9]{2}\.[\w.:-]+|eui\.[0-9a-f]{16}|naa\.[0-9a-f]{16}([0-9a-f]{16})?"
)


def identity_of(*names: str) -> bytes:
    """16 bytes for `names` on this host. Initiators know disks by them: never change this."""
    host = os.fsencode(socket.gethostname())
    with suppress(OSError):
        host = Path("/etc/machine-id").read_bytes().strip() or host
    # machine-id(5) asks for a keyed hash, so that the ID itself never reaches the network.
    return hmac.digest(host, b"\0".join([b"ulps disk", *map(os.fsencode, names)]), "sha256")[:16]


def image_identity(path: Path) -> bytes:
    # A link such as /dev/disk/by-id/... outlasts a reboot, and the /dev/sdX behind it may not.
    return identity_of(os.path.abspath(path) if path.is_block_device() else os.path.realpath(path))


def default_target_name(identity: bytes) -> str:
    return f"{_AUTHORITY}:{identity[:6].hex()}"


def normal_name(name: str) -> str:
    """An iSCSI name in lower case, as names are compared."""
    if not _NAME.fullmatch(name.lower()) or len(name.encode()) > _MAX_NAME_BYTES:
        raise OSError(
            errno.EINVAL,
            f"{name!r} is not an iSCSI name; write one such as iqn.2026-01.com.example:disk",
        )
    return name.lower()

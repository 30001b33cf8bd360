"""Names that stay the same across restarts, with nothing stored."""

import errno
import os
import re
from pathlib import Path

from ulps.machine import host_digest

_AUTHORITY = "iqn.2026-12.invalid.ulps"
_MAX_NAME_BYTES = 223  # RFC 7143, section 4.2.7.1
_NAME = re.compile(
    r"iqn\.[0-9]{4}-[0-9]{2}\.[\w.:-]+|eui\.[0-9a-f]{16}|naa\.[0-9a-f]{16}([0-9a-f]{16})?"
)


def identity_of(*names: str) -> bytes:
    """16 bytes for `names` on this host. Initiators know disks by them: never change this."""
    return host_digest(b"\0".join([b"ulps disk", *map(os.fsencode, names)]))[:16]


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

"""The names of extended attributes, between Linux's form and NFS's.

NFS carries only the `user.` namespace, and leaves that prefix out (RFC 8276, section 5).
"""

import errno

from .paths import os_error

PREFIX = b"user."
MAX_NAME = 255  # with the prefix, as on Linux


def wire_name(name: bytes) -> bytes:
    if not 0 < len(name) <= MAX_NAME:
        raise os_error(errno.ERANGE)
    if not name.startswith(PREFIX):
        message = "NFS carries only user attributes; start the name with `user.`"
        raise OSError(errno.EOPNOTSUPP, message)
    if name == PREFIX:
        raise os_error(errno.EINVAL)
    return name.removeprefix(PREFIX)


def local_names(listed: list[bytes]) -> list[bytes]:
    """Without those that Linux has no way to name."""
    names = (PREFIX + name for name in listed if name and b"\0" not in name)
    return [name for name in names if len(name) <= MAX_NAME]

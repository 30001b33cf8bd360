"""Keeps persistent reservations across a restart.

The file is a line with its version and the CRC-32 of the rest, then JSON.
"""

import errno
import json
import os
import re
import tempfile
import zlib
from pathlib import Path

from ulps.scsi.device import InitiatorPort

from .reservations import Kind, Reservations

_VERSION = 1
_FORMAT = re.compile(rb"ulps-reservations (\d{1,9})\b ?(\w*)[^\n]*\n(.*)", re.DOTALL)


def load(path: Path) -> Reservations:
    try:
        stored = _FORMAT.fullmatch(path.read_bytes())
    except FileNotFoundError:
        return Reservations()
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot read the reservations in {str(path)!r}: {error.strerror}; "
            "make it readable, or choose another --state-dir",
        ) from None
    if stored and int(stored[1]) > _VERSION:
        raise OSError(
            errno.EINVAL,
            f"{str(path)!r} is from a newer ulps; upgrade, or choose another --state-dir",
        )
    try:
        if not stored or stored[2] != _checksum(stored[3]):
            raise ValueError
        return _decode(stored[3])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise OSError(
            errno.EINVAL,
            f"{str(path)!r} is damaged; restore it, or delete it to drop the disk's reservations",
        ) from None


def save(path: Path, state: Reservations) -> None:
    """Blocks until the change is stable. State that does not persist has no file."""
    missing = [directory for directory in path.parents if not directory.exists()]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if state.persists:
        body = _encode(state)
        replace_file(path, b"ulps-reservations %d %s\n%s" % (_VERSION, _checksum(body), body))
    else:
        path.unlink(missing_ok=True)
    for changed in (path, *missing):
        descriptor = os.open(changed.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
    try:
        with open(descriptor, "wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(descriptor)
        os.replace(name, path)
    except OSError:
        os.unlink(name)
        raise


def _checksum(body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body)


def _encode(state: Reservations) -> bytes:
    registrations = [
        {"initiator": port.name, "isid": port.isid.hex(), "key": key, "holds": port == state.holder}
        for port, key in state.keys.items()
    ]
    return json.dumps({"type": state.kind, "registrations": registrations}).encode() + b"\n"


def _decode(body: bytes) -> Reservations:
    stored = json.loads(body)
    state = Reservations(kind=stored["type"] and Kind(stored["type"]), persists=True)
    for entry in stored["registrations"]:
        port = InitiatorPort(entry["initiator"], bytes.fromhex(entry["isid"]))
        key = state.keys[port] = entry["key"]
        str.encode(port.name, errors="surrogateescape")  # raises unless it can go on the wire
        if type(key) is not int or key >> 64:
            raise ValueError
        if entry["holds"]:
            state.holder = port
    return state

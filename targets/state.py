"""What a server keeps between runs. Any number of servers may share one state directory."""

import errno
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

_KEY_FILE = "handle-key"
_KEY_SIZE = 32
_KEY_VERSION = 1
_KEY_FORMAT = re.compile(rb"ulps-handle-key (\d{1,9})\n(.*)", re.DOTALL)
_KEY_DIGITS = re.compile(rb"[0-9a-f]{%d}\n" % (2 * _KEY_SIZE))


def locate_state(chosen: str | os.PathLike[str] | None) -> Path:
    return Path(os.path.realpath(_default_directory() if chosen is None else chosen))


def state_directory(chosen: str | os.PathLike[str] | None, *, outside: Path) -> Path:
    """The directory to use, which clients of the export at `outside` must not be able to reach."""
    directory = locate_state(chosen)
    for ancestor in (directory, *directory.parents):
        # By identity, as a bind mount gives a directory a second path.
        if os.path.exists(ancestor) and ancestor.samefile(outside):
            raise OSError(
                errno.EINVAL,
                f"the state directory {str(directory)!r} is inside the export, where clients "
                "could read its key; choose another with --state-dir",
            )
    return directory


def _default_directory() -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    if not os.path.isabs(base):
        raise OSError(errno.ENOENT, "this user has no home for state; give --state-dir")
    return Path(base, "ulps")


def unusable(directory: Path, error: OSError) -> OSError:
    return OSError(
        error.errno,
        f"cannot keep state in {str(directory)!r}: {error.strerror}; "
        "choose another directory with --state-dir",
    )


def reservations_file(chosen: str | os.PathLike[str] | None, identity: bytes) -> Path:
    """Where the logical unit with `identity` keeps its persistent reservations."""
    directory = locate_state(chosen)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(directory, error) from None
    return directory / f"reservations-{identity.hex()}"


def load_key(directory: Path) -> bytes:
    """The secret that authenticates file handles, made on first use."""
    path = directory / _KEY_FILE
    try:
        if not path.exists():
            _create_key(path)
        stored = _KEY_FORMAT.fullmatch(path.read_bytes())
    except OSError as error:
        raise unusable(directory, error) from None
    if stored and int(stored[1]) > _KEY_VERSION:
        raise OSError(
            errno.EINVAL,
            f"{str(path)!r} is from a newer ulps; upgrade, or choose another --state-dir",
        )
    if not stored or not _KEY_DIGITS.fullmatch(stored[2]):
        raise OSError(
            errno.EINVAL,
            f"{str(path)!r} is damaged; restore it, or delete it and have clients mount again",
        )
    return bytes.fromhex(stored[2].decode())


def _create_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}-") as draft:
        draft.write(f"ulps-handle-key {_KEY_VERSION}\n{secrets.token_hex(_KEY_SIZE)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole, and never replaces the key of a server that was quicker.
        with suppress(FileExistsError):
            os.link(draft.name, path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)

"""Checks that version 4 words differently from a `FileTree`."""

from ...errors import Status, error_for
from ...model import Attributes, FileType

_NOT_REGULAR = {FileType.DIRECTORY: Status.ISDIR, FileType.SYMLINK: Status.SYMLINK}


def check_regular(attributes: Attributes) -> None:
    if attributes.type is not FileType.REGULAR:
        raise error_for(_NOT_REGULAR.get(attributes.type, Status.WRONG_TYPE))


def check_name(name: bytes) -> None:
    """Names are bytes, as on Linux: one that is not UTF-8 is served too."""
    if not name:
        raise error_for(Status.INVAL)
    if name in (b".", b"..") or b"/" in name or b"\0" in name:
        raise error_for(Status.BADNAME)

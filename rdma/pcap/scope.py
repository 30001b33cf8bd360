"""Capturing this process's traffic.

While a capture is on, sockets are made from subclasses that record what passes through them.
Otherwise they are plain sockets, and the code that moves data is the same as ever.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .file import CaptureFile

_current: ContextVar[CaptureFile | None] = ContextVar("capture", default=None)


@contextmanager
def capture(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a pcap file of the connections that this block, and the tasks it starts, open.

    Raises `OSError` if the file cannot be created. A later failure to write is logged, and ends
    only the capture.
    """
    from .file import CaptureFile

    with closing(CaptureFile(path)) as file:
        token = _current.set(file)
        try:
            yield
        finally:
            _current.reset(token)


def open_capture() -> CaptureFile | None:
    """Where a socket that is made now should record its traffic."""
    file = _current.get()
    return file if file and file.is_open else None


def tap_stream(connection: socket.socket, *, accepted: bool) -> socket.socket:
    """Return the socket to use from now on in place of a new TCP connection."""
    file = open_capture()
    if file is None:
        return connection
    from .streams import TappedStream

    try:
        return TappedStream(connection, file, accepted=accepted)
    except OSError:  # reset already, which its user will find out
        return connection

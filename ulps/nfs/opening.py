"""Does what `open` does with a path and a mode: finds or makes a file, and checks access."""

import errno
import re
from pathlib import Path
from typing import NamedTuple, Self

from .errors import Status, error_for
from .model import CreateMode, FileType, Handle, NewAttributes, Node, Permission, Stability
from .paths import locate, os_error
from .session import Session

_MODES = {frozenset(f"{kind}b{plus}") for kind in "rwxa" for plus in ("", "+")}


class Mode(NamedTuple):
    text: str
    reads: bool
    writes: bool
    appends: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if frozenset(text) not in _MODES or len(set(text)) != len(text):
            raise ValueError(f"invalid mode {text!r}; use rb, wb, xb or ab, with or without +")
        return cls(text, "r" in text or "+" in text, "r" not in text or "+" in text, "a" in text)


def apply_umask(permissions: int) -> int:
    # `os.umask` cannot read the mask without changing it under other threads.
    match = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return permissions & 0o7777 & ~(int(match[1], 8) if match else 0o022)


async def open_node(
    session: Session, start: Handle, path: bytes, mode: Mode, permissions: int
) -> tuple[Handle, int]:
    """Return the file's handle and size."""
    client, who = session.client, session.who
    exclusive, empties = "x" in mode.text, "w" in mode.text
    if path.endswith(b"/") and "r" not in mode.text:
        raise os_error(errno.EISDIR)
    directory, name, node = await locate(client, who, start, path, follow=not exclusive)
    if node is None:
        if "r" in mode.text:
            raise error_for(Status.NOENT)
        how = CreateMode.EXCLUSIVE if exclusive else CreateMode.UNCHECKED
        new = NewAttributes(mode=apply_umask(permissions), size=0 if empties else None)
        node, _ = await client.create(who, directory, name, how, new)
        return node.handle, node.attributes.size
    if exclusive:
        raise error_for(Status.EXIST)
    await check_access(session, node, mode)
    if empties:
        await session.set_attributes(node.handle, NewAttributes(size=0))
    return node.handle, 0 if empties else session.corrected(*node).size


async def check_access(session: Session, node: Node, mode: Mode) -> None:
    """A server lets an owner past the mode bits, and leaves this check to the client's `open`."""
    if node.attributes.type is FileType.DIRECTORY:
        raise os_error(errno.EISDIR)
    if node.attributes.type is not FileType.REGULAR:
        raise OSError(errno.EINVAL, "not a regular file; open it on the server itself")
    allowed, _ = await session.client.access(session.who, node.handle)
    if mode.writes and Permission.MODIFY not in allowed:
        # ACCESS gives no reason. An empty WRITE changes nothing, and tells of a read-only export.
        await session.client.write(session.who, node.handle, 0, memoryview(b""), Stability.UNSTABLE)
        raise error_for(Status.ACCES)
    if mode.reads and Permission.READ not in allowed:
        raise error_for(Status.ACCES)

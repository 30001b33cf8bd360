"""Turns paths into handles.

Symbolic links are followed here, as NFS leaves that to clients. An absolute target is a path on
the server, and so leads nowhere unless it is inside the export. `..` stops at the export's root.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from ..rpc.credentials import Credentials
from .client import Client, Source
from .errors import Status, error_for
from .model import FileType, Handle, Node

MAX_SYMLINKS = 40  # in one path, as on Linux
MAX_PATH = 4096

AnyPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Place(NamedTuple):
    """A name in a directory, and what is there, if anything."""

    directory: Handle
    name: bytes
    node: Node | None


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@contextmanager
def naming(path: AnyPath, other: AnyPath | None = None) -> Iterator[None]:
    """Give an `OSError` the caller's file names, as `os` does."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(path)
        if other is not None:
            error.filename2 = os.fspath(other)
        raise


def path_below_export(client: Client, path: bytes) -> bytes:
    """What remains of a path on the server after the export's own. It starts with `.`."""
    export, names = _names(client.export_path), _names(path)
    if names[: len(export)] != export:
        raise OSError(errno.ENOENT, "a symbolic link leads out of the export; make it relative")
    return b"/".join([b".", *names[len(export) :]]) + (b"/" if path.endswith(b"/") else b"")


async def resolve_source(client: Client, who: Credentials, source: Source) -> Node:
    """The node that a URL names."""
    try:
        return await resolve(client, who, client.root, path_below_export(client, source.path))
    except OSError as error:
        error.filename = os.fsdecode(source.path)
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            error.strerror = f"{error.strerror} on {source.host}; check the URL's path"
        raise


async def resolve(
    client: Client, who: Credentials, start: Handle, path: bytes, *, follow: bool = True
) -> Node:
    """The node at `path` from `start`. `follow` is about a link in the last position."""
    place = await locate(client, who, start, path, follow=follow)
    if place.node is None:
        raise error_for(Status.NOENT)
    return place.node


async def locate(
    client: Client, who: Credentials, start: Handle, path: bytes, *, follow: bool = True
) -> Place:
    """Like `resolve`, but the last name need not exist."""
    directory, remaining, links = start, _steps(client, path), 0
    while True:
        name = remaining.pop()
        try:
            node = await _step(client, who, directory, name)
        except FileNotFoundError:
            if remaining:
                raise
            return Place(directory, name, None)
        if node.attributes.type is FileType.SYMLINK and (follow or remaining):
            links += 1
            if links > MAX_SYMLINKS:
                raise os_error(errno.ELOOP)
            target = await client.readlink(who, node.handle)
            if target.startswith(b"/"):
                directory, target = client.root, path_below_export(client, target)
            remaining += _steps(client, target)
        elif not remaining:
            return Place(directory, name, node)
        elif node.attributes.type is FileType.DIRECTORY:
            directory = node.handle
        else:
            raise os_error(errno.ENOTDIR)


async def resolve_parent(
    client: Client, who: Credentials, start: Handle, path: bytes
) -> tuple[Handle, bytes]:
    """The directory that holds the last name of `path`, and that name, which is not looked up."""
    _check(client, path)
    head, _, name = path.rstrip(b"/").rpartition(b"/")
    if not _names(head):
        return start, name or b"."
    parent = await resolve(client, who, start, head)
    if parent.attributes.type is not FileType.DIRECTORY:
        raise os_error(errno.ENOTDIR)
    return parent.handle, name


def _names(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def _check(client: Client, path: bytes) -> None:
    if not path:
        raise os_error(errno.ENOENT)
    if len(path) >= MAX_PATH or max(map(len, path.split(b"/"))) > client.limits.max_name:
        raise os_error(errno.ENAMETOOLONG)


def _steps(client: Client, path: bytes) -> list[bytes]:
    """The names to look up, last first. A final `.` insists on a directory."""
    _check(client, path)
    names = _names(path)
    if path.rpartition(b"/")[2] in (b"", b"."):
        names.append(b".")
    return names[::-1]


async def _step(client: Client, who: Credentials, directory: Handle, name: bytes) -> Node:
    if name == b"." or (name == b".." and directory == client.root):
        return Node(directory, await client.getattr(who, directory))
    return await client.lookup(who, directory, name)

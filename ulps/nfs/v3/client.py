"""The NFS version 3 client."""

import secrets
from collections.abc import Callable
from typing import cast

import trio

from ...framing import protocol_error
from ...rpc.client import RpcClient
from ...rpc.credentials import Credentials
from ...rpc.messages import A, Procedure, R
from ..client import EVERY_PERMISSION, Client, Cursor, Page, busy_delay, checked_page
from ..errors import NfsError, Status, error_for
from ..model import (
    MAX_TRANSFER,
    NOW,
    Attributes,
    Change,
    CreateMode,
    FileType,
    Handle,
    Limits,
    NewAttributes,
    Node,
    Permission,
    Stability,
    Usage,
    Written,
)
from ..repeats import Repeats
from . import wire
from .wire import Reply


def _place(directory: Handle, name: bytes) -> wire.Place:
    if len(name) > wire.MAX_PATH:
        raise error_for(Status.NAMETOOLONG)
    return wire.Place(directory, name)


class V3Client(Client):
    version = "3"

    def __init__(self, rpc: RpcClient, root: Handle, export_path: bytes, timeout: float) -> None:
        self._rpc = rpc
        self._timeout = timeout
        self._has_readdirplus = True
        self._repeats = Repeats(self, self._watch_for_repeat)
        self.root, self.export_path = root, export_path

    def _watch_for_repeat(self) -> Callable[[], bool]:
        losses = self._rpc.losses
        return lambda: self._rpc.losses != losses

    async def learn_limits(self, who: Credentials) -> None:
        info = await self._call(wire.FSINFO, who, self.root)
        names = await self._call(wire.PATHCONF, who, self.root)
        self.limits = Limits(
            max_read=min(info.max_read or MAX_TRANSFER, MAX_TRANSFER),
            max_write=min(info.max_write or MAX_TRANSFER, MAX_TRANSFER),
            max_file_size=min(info.max_file_size, Limits.max_file_size),
            max_name=names.max_name,
            max_links=names.max_links,
        )

    async def _call(
        self, procedure: Procedure[A, Reply[R]], who: Credentials, arguments: A, payload: int = 0
    ) -> R:
        waited = 0.0
        while True:
            status, results = await self._rpc.call(procedure, who, arguments, payload)
            if not status:
                return results
            if status != Status.JUKEBOX or waited >= self._timeout:
                raise error_for(status)
            delay = busy_delay(waited)
            await trio.sleep(delay)
            waited += delay

    async def getattr(self, who: Credentials, handle: Handle) -> Attributes:
        return await self._call(wire.GETATTR, who, handle)

    async def setattr(self, who: Credentials, handle: Handle, new: NewAttributes) -> Change:
        return await self._call(wire.SETATTR, who, wire.SetattrArguments(handle, new, None))

    async def lookup(self, who: Credentials, directory: Handle, name: bytes) -> Node:
        handle, attributes, _ = await self._call(wire.LOOKUP, who, _place(directory, name))
        return Node(handle, attributes or await self.getattr(who, handle))

    async def access(
        self, who: Credentials, handle: Handle
    ) -> tuple[Permission, Attributes | None]:
        asked = wire.AccessArguments(handle, EVERY_PERMISSION)
        attributes, allowed = await self._call(wire.ACCESS, who, asked)
        return Permission(allowed & EVERY_PERMISSION), attributes

    async def readlink(self, who: Credentials, handle: Handle) -> bytes:
        return (await self._call(wire.READLINK, who, handle)).target

    async def read(
        self, who: Credentials, handle: Handle, offset: int, count: int
    ) -> tuple[bytes, bool]:
        asked = wire.Range(handle, offset, count)
        _, length, at_end, data = await self._call(wire.READ, who, asked, count)
        if length != len(data) or length > count:
            raise protocol_error("the server's reply to a read has the wrong length")
        return cast(bytes, data), at_end

    async def write(
        self, who: Credentials, handle: Handle, offset: int, data: memoryview, stability: Stability
    ) -> Written:
        asked = wire.WriteArguments(handle, offset, len(data), stability, data)
        written = await self._call(wire.WRITE, who, asked)
        if written.length > len(data):
            raise protocol_error("the server claims to have written more than it was sent")
        return written

    async def commit(self, who: Credentials, handle: Handle) -> tuple[Change, bytes]:
        return await self._call(wire.COMMIT, who, wire.Range(handle, 0, 0))

    async def _make(
        self,
        procedure: Procedure[A, Reply[wire.Created]],
        who: Credentials,
        place: wire.Place,
        arguments: A,
    ) -> tuple[Node, Change]:
        created = await self._call(procedure, who, arguments)
        handle, attributes, directory = created
        if handle is None or attributes is None:
            return await self.lookup(who, *place), directory
        return Node(handle, attributes), directory

    async def create(
        self, who: Credentials, directory: Handle, name: bytes, mode: CreateMode, new: NewAttributes
    ) -> tuple[Node, Change]:
        place = _place(directory, name)
        how = secrets.token_bytes(8) if mode is CreateMode.EXCLUSIVE else new
        asked = wire.CreateArguments(place, (mode, how))
        try:
            node, change = await self._make(wire.CREATE, who, place, asked)
        except NfsError as error:
            if mode is not CreateMode.EXCLUSIVE or error.status != Status.NOTSUPP:
                raise
            return await self.create(who, directory, name, CreateMode.GUARDED, new)
        if mode is CreateMode.EXCLUSIVE:
            # The server may keep the verifier in the times (RFC 1813, section 3.3.8).
            new = new._replace(
                atime_ns=NOW if new.atime_ns is None else new.atime_ns,
                mtime_ns=NOW if new.mtime_ns is None else new.mtime_ns,
            )
            after = (await self.setattr(who, node.handle, new)).after
            node = Node(node.handle, after or await self.getattr(who, node.handle))
        return node, change

    async def mkdir(
        self, who: Credentials, directory: Handle, name: bytes, new: NewAttributes
    ) -> tuple[Node, Change]:
        place = _place(directory, name)
        return await self._make(wire.MKDIR, who, place, wire.MkdirArguments(place, new))

    async def symlink(
        self, who: Credentials, directory: Handle, name: bytes, target: bytes
    ) -> tuple[Node, Change]:
        if len(target) > wire.MAX_PATH:
            raise error_for(Status.NAMETOOLONG)
        place = _place(directory, name)
        asked = wire.SymlinkArguments(place, NewAttributes(mode=0o777), target)
        request = self._make(wire.SYMLINK, who, place, asked)
        return await self._repeats.symlink(who, *place, target, request)

    async def mknod(
        self,
        who: Credentials,
        directory: Handle,
        name: bytes,
        kind: FileType,
        new: NewAttributes,
        major: int = 0,
        minor: int = 0,
    ) -> tuple[Node, Change]:
        place = _place(directory, name)
        is_device = kind in (FileType.BLOCK_DEVICE, FileType.CHARACTER_DEVICE)
        what = wire.NewDevice(new, major, minor) if is_device else new
        return await self._make(wire.MKNOD, who, place, wire.MknodArguments(place, (kind, what)))

    async def remove(self, who: Credentials, directory: Handle, name: bytes) -> Change:
        request = self._call(wire.REMOVE, who, _place(directory, name))
        return await self._repeats.remove(who, directory, request)

    async def rmdir(self, who: Credentials, directory: Handle, name: bytes) -> Change:
        request = self._call(wire.RMDIR, who, _place(directory, name))
        return await self._repeats.remove(who, directory, request)

    async def rename(
        self, who: Credentials, directory: Handle, name: bytes, to_directory: Handle, to_name: bytes
    ) -> tuple[Change, Change]:
        asked = wire.RenameArguments(_place(directory, name), _place(to_directory, to_name))
        request = self._call(wire.RENAME, who, asked)
        return await self._repeats.rename(who, directory, to_directory, to_name, request)

    async def link(
        self, who: Credentials, handle: Handle, directory: Handle, name: bytes
    ) -> tuple[Attributes | None, Change]:
        request = self._call(wire.LINK, who, wire.LinkArguments(handle, _place(directory, name)))
        return await self._repeats.link(who, handle, directory, name, request)

    async def readdir(self, who: Credentials, directory: Handle, cursor: Cursor) -> Page:
        listing = await self._list(who, directory, cursor)
        return checked_page(
            cursor, listing.entries, listing.verifier, listing.directory, at_end=listing.at_end
        )

    async def _list(self, who: Credentials, directory: Handle, cursor: Cursor) -> wire.Listing:
        size = wire.MAX_LISTING
        if self._has_readdirplus:
            try:
                asked = wire.ReaddirplusArguments(directory, *cursor, size, size)
                return await self._call(wire.READDIRPLUS, who, asked)
            except NfsError as error:
                if error.status != Status.NOTSUPP:
                    raise
                self._has_readdirplus = False
        return await self._call(wire.READDIR, who, wire.ReaddirArguments(directory, *cursor, size))

    async def usage(self, who: Credentials, handle: Handle) -> Usage:
        return (await self._call(wire.FSSTAT, who, handle)).usage

"""An NFS client at the level of handles, in whichever version the server speaks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from ..rpc.credentials import Credentials
from .model import (
    Attributes,
    Change,
    CreateMode,
    Entry,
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

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where an export is, and how to reach it."""

    host: str
    port: int
    path: bytes
    """Absolute. It may go below the export."""
    device: str
    """An RDMA device's name, `auto`, or `tcp`."""
    mount_port: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    """Seconds without any answer from the server before calls fail. May be `math.inf`."""


class Cursor(NamedTuple):
    """A place in a directory listing."""

    cookie: int = 0
    verifier: bytes = bytes(8)


class Page(NamedTuple):
    entries: list[Entry]
    """Without `.` and `..`. A server may leave out an entry's attributes or handle."""
    following: Cursor | None
    """None at the end."""
    directory: Attributes | None


class Client(ABC):
    """One export, for any number of tasks.

    Calls ride out lost connections and fail with `OSError`. One that is cancelled may still take
    effect. A `Change` beside a node is that of the directory.
    """

    root: Handle
    export_path: bytes
    """The server's path of `root`: the leading components of `Source.path`."""
    limits: Limits

    @abstractmethod
    async def getattr(self, who: Credentials, handle: Handle) -> Attributes: ...

    @abstractmethod
    async def setattr(self, who: Credentials, handle: Handle, new: NewAttributes) -> Change: ...

    @abstractmethod
    async def lookup(self, who: Credentials, directory: Handle, name: bytes) -> Node: ...

    @abstractmethod
    async def access(
        self, who: Credentials, handle: Handle
    ) -> tuple[Permission, Attributes | None]:
        """All that `who` may do."""

    @abstractmethod
    async def readlink(self, who: Credentials, handle: Handle) -> bytes: ...

    @abstractmethod
    async def read(
        self, who: Credentials, handle: Handle, offset: int, count: int
    ) -> tuple[bytes, bool]:
        """Read up to `limits.max_read` bytes, and tell whether they reach the end of the file.

        A server may return fewer than asked for before the end.
        """

    @abstractmethod
    async def write(
        self, who: Credentials, handle: Handle, offset: int, data: memoryview, stability: Stability
    ) -> Written:
        """Write up to `limits.max_write` bytes; a server may take fewer.

        `data` must never change, as the server may fetch it even after a cancellation.
        """

    @abstractmethod
    async def commit(self, who: Credentials, handle: Handle) -> tuple[Change, bytes]:
        """Make the file's data stable, and return the write verifier."""

    @abstractmethod
    async def create(
        self, who: Credentials, directory: Handle, name: bytes, mode: CreateMode, new: NewAttributes
    ) -> tuple[Node, Change]:
        """Make a regular file. `new` is applied in every mode, exclusive included."""

    @abstractmethod
    async def mkdir(
        self, who: Credentials, directory: Handle, name: bytes, new: NewAttributes
    ) -> tuple[Node, Change]: ...

    @abstractmethod
    async def symlink(
        self, who: Credentials, directory: Handle, name: bytes, target: bytes
    ) -> tuple[Node, Change]: ...

    @abstractmethod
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
        """Make a device, a socket or a FIFO."""

    @abstractmethod
    async def remove(self, who: Credentials, directory: Handle, name: bytes) -> Change: ...

    @abstractmethod
    async def rmdir(self, who: Credentials, directory: Handle, name: bytes) -> Change: ...

    @abstractmethod
    async def rename(
        self, who: Credentials, directory: Handle, name: bytes, to_directory: Handle, to_name: bytes
    ) -> tuple[Change, Change]: ...

    @abstractmethod
    async def link(
        self, who: Credentials, handle: Handle, directory: Handle, name: bytes
    ) -> tuple[Attributes | None, Change]: ...

    @abstractmethod
    async def readdir(self, who: Credentials, directory: Handle, cursor: Cursor) -> Page:
        """One page of a listing; `Cursor()` is the start."""

    @abstractmethod
    async def usage(self, who: Credentials, handle: Handle) -> Usage: ...

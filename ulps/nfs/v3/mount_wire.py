"""The MOUNT protocol, version 3, on the wire (RFC 1813, appendix I)."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from ...rpc.codec import Codec
from ...rpc.messages import NOTHING, Procedure
from ...rpc.xdr import U32, Array, Chain, Opaque, Union, Void
from ..errors import Status
from .wire import WireHandle

PROGRAM, VERSION = 100005, 3
MAX_PATH = 1024
MAX_LIST = 16384
MAX_LIST_SIZE = 256 << 10

PATH = Opaque(MAX_PATH)
HOST = Opaque(255)


class Mounted(NamedTuple):
    root: WireHandle
    auth_flavors: Annotated[list[int], Array(U32, 32)]


class MountRecord(NamedTuple):
    host: Annotated[bytes, HOST]
    path: Annotated[bytes, PATH]


class ExportRecord(NamedTuple):
    path: Annotated[bytes, PATH]
    clients: Annotated[list[bytes], Chain(HOST, MAX_LIST)]


_PATH: Codec[bytes] = Codec(PATH)
_MOUNTED: Codec[tuple[int, Mounted]] = Codec(Union({Status.OK: Mounted}, default=Void))
_MOUNTS: Codec[list[MountRecord]] = Codec(Chain(MountRecord, MAX_LIST))
_EXPORTS: Codec[list[ExportRecord]] = Codec(Chain(ExportRecord, MAX_LIST))

NULL = Procedure(PROGRAM, VERSION, 0, NOTHING, NOTHING)
MNT = Procedure(PROGRAM, VERSION, 1, _PATH, _MOUNTED)
DUMP = Procedure(PROGRAM, VERSION, 2, NOTHING, _MOUNTS, MAX_LIST_SIZE)
UMNT = Procedure(PROGRAM, VERSION, 3, _PATH, NOTHING)
UMNTALL = Procedure(PROGRAM, VERSION, 4, NOTHING, NOTHING)
EXPORT = Procedure(PROGRAM, VERSION, 5, NOTHING, _EXPORTS, MAX_LIST_SIZE)


def components(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def nearest_export(exports: Iterable[bytes], path: bytes) -> bytes | None:
    """The deepest of `exports` that is `path` or above it."""
    names = components(path)
    above = [export for export in exports if names[: len(components(export))] == components(export)]
    return max(above, key=lambda export: len(components(export)), default=None)

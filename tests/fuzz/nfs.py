"""Both ends of NFS, as the two harnesses use them."""

import os
import resource
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path

import ulps
from tests.fuzz.conversing import OVER_RDMA, Protocol, record
from tests.fuzz.inputs import Message
from tests.fuzz.sandbox import HOST, replaced
from ulps.nfs.export import Export, Grant
from ulps.nfs.server import open_nfs_server
from ulps.rpc.tcp import LAST_FRAGMENT
from ulps.targets.files import tree
from ulps.targets.files.handles import Handles

VERSIONS = ("3", "4.1", "4.2", None)
"""By bits 1 and 2 of the options. Bits 3 and 4 choose a tour."""
BELOW_THE_ROOT = 0x80
"""An option: the export lies in a pseudo-filesystem."""
MAX_FILE_SIZE = 8 << 20
_TOKEN = b"handle number "
_latest_handles = []


def token(number):
    """Stands in a message for the `number`th handle that the server makes, the root's being 0."""
    return (_TOKEN + b"%d" % number).ljust(44)


@contextmanager
def _scratch_export():
    """No input can fill the disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with tempfile.TemporaryDirectory(prefix="ulps-fuzz-") as scratch:
        (export := Path(scratch, "export")).mkdir()
        (export / "file").write_bytes(b"some data")
        (export / "link").symlink_to("file")
        export.chmod(0o777)
        (export / "file").chmod(0o666)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_SIZE, limits[1]))
        try:
            yield export
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@asynccontextmanager
async def _open_server(options):
    """Root is squashed, so no input can make a device."""
    make, handles = Handles.make, _latest_handles
    handles.clear()
    path = b"/file" if options & BELOW_THE_ROOT else b"/"

    def make_and_note(*arguments):
        if (handle := make(*arguments)) not in handles:
            handles.append(handle)
        return handle

    def prepare(message):
        body = message.body
        for number, handle in enumerate(handles):
            body = body.replace(token(number), handle)
        return message._replace(body=body)

    with (
        _scratch_export() as export,
        replaced(Handles, make=make_and_note),
        replaced(tree, load_key=lambda directory: bytes(32)),
        replaced(os, fsync=lambda descriptor: None, fdatasync=lambda descriptor: None),
    ):
        async with (
            tree.open_directory(export, export.parent / "state") as files,
            open_nfs_server([Export(path, files, lambda client: Grant())], lease=10) as server,
        ):
            server.prepare = prepare
            yield server


async def _move_data(fs, steps, size):
    with steps:
        await fs.write_bytes("new", bytes(size))
    with steps:
        await fs.read_bytes("new")
    with steps:
        await fs.truncate("new", 5)


async def _change_names(fs, steps, size):
    with steps:
        await fs.mkdir("directory")
    with steps:
        await fs.symlink("file", "directory/link")
    with steps:
        await fs.link("file", "other")
    with steps:
        await fs.rename("other", "directory/other")
    with steps:
        await fs.unlink("link")
    with steps:
        await fs.mkdir("empty")
        await fs.rmdir("empty")


async def _look(fs, steps, size):
    with steps:
        await fs.scandir()
    with steps:
        await fs.stat("link")
    with steps:
        await fs.statvfs()
    with suppress(OSError):  # not every version and filesystem has them
        await fs.setxattr("file", "user.a", bytes(min(size, 9000)))
    with suppress(OSError):
        await fs.setxattr("file", "user.a", b"value")
        await fs.listxattr("file")
        await fs.getxattr("file", "user.a")
        await fs.removexattr("file", "user.a")


async def _hold_open(fs, steps, size):
    async with await fs.open("made", "x+b") as file:
        with suppress(OSError):
            await file.lock(5, wait=False)
            await file.unlock(2)
        with steps:
            await file.pwrite(b"data", 0)
            await file.fsync()
        with steps:
            await file.pread(100, 0)


TOURS = (_move_data, _change_names, _look, _hold_open)


async def _use_client(options, steps):
    keys = {"timeout": 10, "version": VERSIONS[options >> 1 & 3]}
    url = f"nfs+rdma://{HOST}/?device=puppet" if options & OVER_RDMA else f"nfs://{HOST}/"
    async with ulps.open_filesystem(url, **keys) as fs:
        await TOURS[options >> 3 & 3](fs, steps, 20_001 if options & OVER_RDMA else 50)


def _cut(stream):
    while stream:
        end = 4 + int.from_bytes(stream[:4]) % LAST_FRAGMENT
        yield Message(stream[4:end])
        stream = stream[end:]


def _mend(record):
    return (LAST_FRAGMENT | len(record)).to_bytes(4) + record


NFS = Protocol(_open_server, _use_client, _cut, _mend)


def _with_tokens(message):
    body = message.body
    for number, handle in enumerate(_latest_handles):
        body = body.replace(handle, token(number))
    return message._replace(body=body)


@cache
def recordings():
    """By options: each tour in versions 3 and 4.2 on both transports, and one in the others."""
    found = {}
    for options in (2, 7, *(tour << 3 | route for tour in range(4) for route in (0, 1, 4, 5))):
        recording = record(NFS, options)
        found[options] = recording._make([*map(_with_tokens, side)] for side in recording)
    return found

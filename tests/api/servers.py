"""Servers that misbehave, for seeing what a client makes of it."""

import errno
import socket
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from tests.support.transports import nfs_url, transport_of
from ulps.nfs.export import Export, Grant
from ulps.nfs.model import Change, Stability, Written
from ulps.nfs.server import open_nfs_server
from ulps.targets.addresses import resolve_listening
from ulps.targets.files.tree import open_directory
from ulps.targets.listening import open_listeners
from ulps.targets.serving import nfs_handlers


def raises_errno(code):
    return pytest.raises(OSError, check=lambda error: error.errno == code)


class Wrapper:
    """A real directory's tree. Subclasses override the methods that should go wrong."""

    starts_inline = False

    def __init__(self, tree):
        self.tree = tree

    def __getattr__(self, name):
        return getattr(self.tree, name)


class Forgetful(Wrapper):
    """Holds unstable writes in memory until a commit, and loses them when it restarts."""

    boots = 0
    unstable = ()

    def restart(self):
        self.boots += 1
        self.unstable = ()

    async def write(self, who, handle, offset, data, stability):
        self.unstable = (*self.unstable, (who, handle, offset, memoryview(bytes(data))))
        if stability != Stability.UNSTABLE:
            await self.commit(who, handle)
        return Written(Change(), len(data), stability, self.boots.to_bytes(8))

    async def commit(self, who, handle):
        writes, self.unstable = self.unstable, ()
        for write in writes:
            await self.tree.write(*write, Stability.UNSTABLE)
        return Change(), self.boots.to_bytes(8)


class Gated(Wrapper):
    """Holds up the first write."""

    def __init__(self, tree):
        super().__init__(tree)
        self.arrived, self.released = trio.Event(), trio.Event()

    async def write(self, *arguments):
        if not self.arrived.is_set():
            self.arrived.set()
            await self.released.wait()
        return await self.tree.write(*arguments)


class Full(Wrapper):
    async def commit(self, who, handle):
        raise OSError(errno.ENOSPC, "full")


class Connections:
    """Stands before an NFS server, to cut its connections."""

    def __init__(self, nfs):
        self.cutters = []
        self._nfs = nfs
        self._arrived = trio.Event()

    async def cut_and_await_another(self):
        self._arrived = trio.Event()
        self.cutters[-1]()
        await self._arrived.wait()

    async def serve_stream(self, connection):
        self._note(partial(connection.shutdown, socket.SHUT_RDWR))
        await self._nfs.serve_stream(connection)

    async def serve_rdma(self, request):
        async def accept(queue_pair, private_data):
            self._note(queue_pair.close)
            await request.accept(queue_pair, private_data)

        watched = Wrapper(request)
        watched.accept = accept
        await self._nfs.serve_rdma(watched)

    def _note(self, cutter):
        self.cutters.append(cutter)
        self._arrived.set()


@asynccontextmanager
async def serving(kind, export, route, *, path=b"/", grant=Grant(root_squash=False)):  # noqa: B008
    """Serve `export` as `path` through the wrapper `kind`. Yield the wrapper, with its `url`."""
    addresses = await resolve_listening(["127.0.0.1:0"], ())
    async with open_directory(export, export.parent / "state") as tree:
        wrapper = kind(tree)
        async with open_nfs_server([Export(path, wrapper, lambda client: grant)]) as nfs:
            wrapper.connections = Connections(nfs)
            handlers = nfs_handlers(wrapper.connections)
            async with open_listeners(addresses, [transport_of(route)], handlers) as ends:
                wrapper.url_of = lambda below: nfs_url(route, str(ends[0].address), below)
                wrapper.url = wrapper.url_of(path.decode())
                yield wrapper

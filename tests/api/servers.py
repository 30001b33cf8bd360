"""Servers that misbehave, for seeing what a client makes of it."""

from contextlib import asynccontextmanager

import pytest

from tests.support.transports import nfs_url
from ulps.nfs.export import Export, Grant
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


@asynccontextmanager
async def serving(kind, export, transport, *, path=b"/", grant=Grant(root_squash=False)):  # noqa: B008
    """Serve `export` as `path` through the wrapper `kind`. Yield the wrapper, with its `url`."""
    addresses = await resolve_listening(["127.0.0.1:0"], ())
    async with open_directory(export, export.parent / "state") as tree:
        wrapper = kind(tree)
        async with (
            open_nfs_server([Export(path, wrapper, lambda client: grant)]) as nfs,
            open_listeners(addresses, [transport], nfs_handlers(nfs)) as ends,
        ):
            wrapper.url_of = lambda below: nfs_url(transport, str(ends[0].address), below)
            wrapper.url = wrapper.url_of(path.decode())
            yield wrapper

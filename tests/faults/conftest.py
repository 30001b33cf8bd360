from functools import partial

import pytest

from tests.support.transports import TRANSPORTS, address_of, disk_url, nfs_url
from ulps.targets import MemoryStore, serve_directory, serve_disks

IQN = "iqn.2026-01.test:faulty"
LISTENING = {"listen": "127.0.0.1:0", "device": TRANSPORTS}


@pytest.fixture
def start_files(nursery, export, tmp_path):
    """Returns the server and its URL."""

    async def start(route, **options):
        options |= {"state_dir": tmp_path / "state", "no_root_squash": True, **LISTENING}
        server = await nursery.start(partial(serve_directory, export, **options))
        return server, nfs_url(route, address_of(server.urls[0]))

    return start


@pytest.fixture
def store():
    return MemoryStore(1 << 20)


@pytest.fixture
def start_disk(nursery, store):
    """Returns the server and its URL."""

    async def start(transport, **options):
        server = await nursery.start(partial(serve_disks, store, iqn=IQN, **LISTENING, **options))
        return server, disk_url(transport, address_of(server.urls[0]), IQN)

    return start

from contextlib import closing

import pytest

import rdma
from tests.rdma.iwarp.raw import RawPeers
from tests.rdma.pairs import select_loop


@pytest.fixture(params=["c", "python"])
def loop(request, monkeypatch):
    select_loop(monkeypatch, request.param)


@pytest.fixture
def options():
    """Parameterise a test with this name to open the device otherwise."""
    return {}


@pytest.fixture
async def device(loop, options):
    async with rdma.open_device("iwarp", **options) as opened:
        yield opened


@pytest.fixture
async def raw(device):
    with closing(RawPeers(device)) as peers:
        yield peers

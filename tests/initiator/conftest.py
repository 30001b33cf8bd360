import os
from functools import partial

import pytest

import rdma
from tests.initiator.portals import Device, Store, offering, open_portal
from tests.support.transports import TRANSPORTS

WITHOUT_INVALIDATION = {f"{name}-no-invalidate": name for name in TRANSPORTS if name != "tcp"}
for alias, name in WITHOUT_INVALIDATION.items():
    rdma.register_device(alias, partial(rdma.open_device, name, remote_invalidation=False))


@pytest.fixture(autouse=True)
def no_accounts_in_environment(monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("ULPS_CHAP_", "LIBISCSI_CHAP_")):
            monkeypatch.delenv(variable)


@pytest.fixture(params=[*TRANSPORTS, *WITHOUT_INVALIDATION])
def serve(request):
    """Opens a portal for an `Offering`, to be reached over each transport in turn."""
    transport = WITHOUT_INVALIDATION.get(request.param, request.param)
    return partial(open_portal, transport=transport, initiator_device=request.param)


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def device(store):
    return Device(store)


@pytest.fixture
async def portal(serve, device):
    async with serve(offering(device)) as opened:
        yield opened

"""The combinations of transport and NFS version that tests run over."""

import pytest

from tests.support.transports import TRANSPORTS

# Every combination would take too long, so most tests take `ROUTES`.
EVERY_ROUTE = [f"{name}+{version}" for name in TRANSPORTS for version in ("3", "4.2")]
RDMA_ROUTES = ["iwarp+4.2", "roce+3"]
ROUTES = [*RDMA_ROUTES, "tcp+4.2"]

every_route = pytest.mark.parametrize("route", EVERY_ROUTE)
rdma_routes = pytest.mark.parametrize("route", RDMA_ROUTES)


def only_version(version):
    """Run a test on each transport, with this version of NFS."""
    return pytest.mark.parametrize("route", [f"{name}+{version}" for name in TRANSPORTS])

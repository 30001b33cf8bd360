import pytest

from tests.rdma.ib.cabling import cabled_devices


@pytest.fixture
async def devices():
    """The test itself must take `autojump_clock`, or pytest-trio does not use it."""
    async with cabled_devices() as both:
        yield both

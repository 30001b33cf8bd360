import pytest

from tests.support.namespaces import private_network
from tests.support.requirements import require_programs, require_root


@pytest.fixture
def network():
    """A private network for the processes that the test starts.

    Keep trio out of these tests: its cached threads would carry the network into later ones.
    """
    require_root()
    require_programs("ip")
    with private_network():
        yield

"""What the connection manager needs to know of a link."""

from abc import ABC, abstractmethod

from ...verbs import Address
from ..link import Path


class Route(ABC):
    """A path, with what it takes to make a connection on it. Close it when done."""

    path: Path
    local_address: Address
    peer_host: str
    mtu: int
    """The largest that it carries."""
    buffer_kib: int
    """What to tell the peer of our room for packets, or 0 for a peer that would not understand."""

    @abstractmethod
    def window(self, mtu: int, peer_buffer_kib: int) -> int:
        """How many packets may be under way."""

    @abstractmethod
    def close(self) -> None:
        """What is queued for the path still leaves."""

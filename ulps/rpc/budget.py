"""The buffer memory of a service, and each host's share of it."""

from collections.abc import Callable

MAX_HOST_HELD = 64 << 20
MAX_TOTAL_HELD = 192 << 20


class Share:
    """What the connections of one host hold."""

    def __init__(self, budget: "Budget", host: str) -> None:
        self._budget, self.host = budget, host
        self.held = self.connections = 0
        self.starved: dict[Callable[[], None], None] = {}
        """How to resume each connection that waits for memory, the longest-waiting first."""

    def is_crowded(self) -> bool:
        """From three quarters of either limit, a connection runs one call at a time."""
        return 4 * self.held >= 3 * MAX_HOST_HELD or 4 * self._budget.held >= 3 * MAX_TOTAL_HELD

    def is_exhausted(self) -> bool:
        return self.held >= MAX_HOST_HELD or self._budget.held >= MAX_TOTAL_HELD

    def is_contended(self) -> bool:
        return bool(self._budget.starved) and self.is_exhausted()

    def charge(self, size: int) -> None:
        """After a refund, call `Budget.feed_starved`."""
        self.held += size
        self._budget.held += size

    def wait_turn(self, resume: Callable[[], None]) -> None:
        self.starved[resume] = None
        self._budget.starved[self] = None


class Budget:
    def __init__(self) -> None:
        self.held = 0
        self.starved: dict[Share, None] = {}
        self._shares: dict[str, Share] = {}
        self._feeding = False

    def join(self, host: str) -> Share:
        share = self._shares.setdefault(host, Share(self, host))
        share.connections += 1
        return share

    def leave(self, share: Share, resume: Callable[[], None]) -> None:
        share.starved.pop(resume, None)
        if not share.starved:
            self.starved.pop(share, None)
        share.connections -= 1
        if not share.connections:
            del self._shares[share.host]
        self.feed_starved()

    def feed_starved(self) -> None:
        """Hosts take turns, and so do the connections of each."""
        if self._feeding:
            return
        self._feeding = True
        try:
            while share := next((each for each in self.starved if not each.is_exhausted()), None):
                resume = next(iter(share.starved))
                del share.starved[resume], self.starved[share]
                if share.starved:
                    self.starved[share] = None
                resume()
        finally:
            self._feeding = False

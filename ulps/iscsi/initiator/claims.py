"""Writes that overlap take turns, as a target may run its commands in any order."""

import trio


class Claim:
    """A range of a disk that is being written, in the queue of all such ranges."""

    __slots__ = ("_ended", "_holders", "_queue", "end", "start")

    def __init__(self, queue: dict["Claim", None], start: int, end: int) -> None:
        """Join `queue`. The maker is the first holder."""
        self.start, self.end = start, end
        self._queue = queue
        self._holders = 1
        self._ended: trio.Event | None = None
        queue[self] = None

    async def wait_for_turn(self) -> None:
        """Return once no earlier claim overlaps this one: at once, as a rule."""
        start, end = self.start, self.end
        while True:
            latest = None
            for other in self._queue:
                if other.start < end and start < other.end:
                    if other is self:
                        break
                    latest = other
            if latest is None:
                return
            if latest._ended is None:
                latest._ended = trio.Event()
            await latest._ended.wait()

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            del self._queue[self]
            if self._ended is not None:
                self._ended.set()

"""Recognizes a write that comes on a connection which its client has given up.

The client has sent it again on a newer connection, and may since have written over it.
"""

import itertools
from collections import OrderedDict

MAX_NOTED = 16384
MAX_NOTED_PER_CONNECTION = 1024
"""The first ones, since a client begins a connection with the calls that it sends again."""
_HEAD = 128


class Origin:
    """A connection."""

    _serials = itertools.count()

    def __init__(self) -> None:
        self.serial = next(self._serials)
        self.noted = 0


class Stragglers:
    def __init__(self) -> None:
        self._newest: OrderedDict[tuple[str, bytes], int] = OrderedDict()

    def is_superseded(self, host: str, call: memoryview, origin: Origin) -> bool:
        key = host, call[:_HEAD].tobytes()
        if self._newest.get(key, -1) > origin.serial:
            return True
        if origin.noted < MAX_NOTED_PER_CONNECTION:
            origin.noted += 1
            self._newest[key] = origin.serial
            if len(self._newest) > MAX_NOTED:
                self._newest.popitem(last=False)
        return False

"""Tells apart the changes to a file that its ctime does not.

Before Linux 6.13 a ctime moves once per clock tick, and on any kernel a write moves it before
its data lands. So each change that we make, creation included, ends by giving the file a new
revision. None of them is 0: when a revision is forgotten, here or by a restart, the file merely
seems to have changed once more, and never seems to be back in an earlier state.
"""

import itertools

GENERATION_SIZE = 32768


class Revisions:
    """By file ID, for the files changed last. Safe to use from any thread."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def of(self, fileid: int) -> int:
        return self._recent.get(fileid) or self._older.get(fileid, 0)

    def advance(self, fileid: int) -> None:
        self._recent[fileid] = next(self._numbers)
        if len(self._recent) >= GENERATION_SIZE:
            self._older = self._recent
            self._recent = {}

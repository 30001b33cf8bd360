"""Decides whether a system call may run on the event loop."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_PAUSE_PER_SECOND_STALLED = 20
"""So slow calls take at most a twentieth of the loop's time."""
_FORGIVEN_PAUSE = 0.2
"""A lone hiccup, such as being descheduled, sends nothing to threads."""
_LONGEST_PAUSE = 30.0


class WouldStallError(Exception):
    """The operation has changed nothing yet, and must start again in a thread."""


class Pace:
    """How one kind of operation has been measuring on the loop."""

    def __init__(self, slow: float) -> None:
        self.slow = slow
        """Seconds beyond which a call counts as a stall."""
        self.threads_until = 0.0

    def stalled(self, start: float, end: float) -> None:
        owed_from = max(self.threads_until, end - _FORGIVEN_PAUSE)
        pause = (end - start) * _PAUSE_PER_SECOND_STALLED
        self.threads_until = min(owed_from + pause, end + _LONGEST_PAUSE)


class _Thread(threading.local):
    runs_loop = False


this_thread = _Thread()


def run_as_worker(operation: Callable[..., T], *arguments: object) -> T:
    this_thread.runs_loop = False  # Threads are reused, and this one may once have run a loop.
    return operation(*arguments)


def leave_loop() -> None:
    """Call before anything that is known to be slow, and before changing anything."""
    if this_thread.runs_loop:
        raise WouldStallError

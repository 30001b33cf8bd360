"""Decides whether a system call may run on the event loop."""

import resource
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_PAUSE_PER_SECOND_STALLED = 20
"""So slow calls take at most a twentieth of the loop's time."""
_FORGIVEN_PAUSE = 0.2
"""A lone hiccup, such as being descheduled, sends nothing to threads."""
_LONGEST_PAUSE = 30.0
_LONGEST_WAIT_FOR_A_CORE = 0.05
_SUSPICION = 10.0
"""Seconds after a slow call in which each call is watched closely."""


class WouldStallError(Exception):
    """The operation has changed nothing yet, and must start again in a thread."""


class Pace:
    """How one kind of operation has been measuring on the loop."""

    def __init__(self, slow: float) -> None:
        self.slow = slow
        """Seconds beyond which a call counts as a stall."""
        self.threads_until = self.suspect_until = 0.0

    def overran(self, start: float, end: float, before: resource.struct_rusage | None) -> None:
        """A call on the loop took over `slow`. `before` is from `thread_usage`, if it was suspect.

        On a busy machine, time passes while other programs run. Threads do not help with that.
        """
        self.suspect_until = end + _SUSPICION
        if before is None:
            if end - start < _LONGEST_WAIT_FOR_A_CORE:
                return
        elif (after := thread_usage()).ru_nvcsw == before.ru_nvcsw:  # it never slept
            start = end - (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        if end - start > self.slow:
            self.stalled(start, end)

    def stalled(self, start: float, end: float) -> None:
        owed_from = max(self.threads_until, end - _FORGIVEN_PAUSE)
        pause = (end - start) * _PAUSE_PER_SECOND_STALLED
        self.threads_until = min(owed_from + pause, end + _LONGEST_PAUSE)


def thread_usage() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_THREAD)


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

"""Keeps clients from flooding a server's log."""

import logging

MAX_ALIKE = 20
"""Warnings or errors of one kind in each period."""
PERIOD_SECONDS = 10.0


class FloodFilter(logging.Filter):
    """The next line of a kind to be logged says how many were left out before it."""

    def __init__(self) -> None:
        super().__init__()
        self._periods: dict[tuple[str, int], tuple[float, int]] = {}
        """By the place in the source: when its period began, and its records since."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True  # These were asked for, with -v.
        kind = record.pathname, record.lineno
        began, count = self._periods.get(kind, (record.created, 0))
        if not 0 <= record.created - began < PERIOD_SECONDS:
            if count > MAX_ALIKE:
                _append(record, f"{count - MAX_ALIKE:,} like this were left out")
            began, count = record.created, 0
        count += 1
        self._periods[kind] = began, count
        if count == MAX_ALIKE:
            _append(record, f"more like this are left out for up to {PERIOD_SECONDS:g} s")
        return count <= MAX_ALIKE


def _append(record: logging.LogRecord, remark: str) -> None:
    record.msg, record.args = f"{record.getMessage()} ({remark})", ()

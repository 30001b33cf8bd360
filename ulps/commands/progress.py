"""A progress bar, when somebody is watching."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..terminal import printable

if TYPE_CHECKING:
    import rich.progress


class Progress:
    """Shows nothing."""

    def begin(self, name: str, size: int | None) -> None:
        """Start on the next file."""

    def advance(self, count: int) -> None:
        """Count bytes of the current file."""


class _Bar(Progress):
    def __init__(self, display: "rich.progress.Progress") -> None:
        self._display = display
        self._task = display.add_task("", visible=False)

    def begin(self, name: str, size: int | None) -> None:
        # `update` and `reset` would keep the last file's total when this one has none.
        self._display.remove_task(self._task)
        self._task = self._display.add_task(printable(name), total=size)

    def advance(self, count: int) -> None:
        self._display.advance(self._task, count)


@contextmanager
def show_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress()
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        yield _Bar(display)

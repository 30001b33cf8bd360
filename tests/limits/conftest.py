import time

import pytest
import trio
import trio.testing

from tests.iscsi.scripted import bench  # noqa: F401


class HurriedClock(trio.abc.Clock):
    """Time runs as usual, until a test skips some."""

    skipped = 0

    def start_clock(self):
        pass

    def current_time(self):
        return time.monotonic() + self.skipped

    def deadline_to_sleep_time(self, deadline):
        return deadline - self.current_time()

    async def __call__(self, seconds):
        for _ in range(seconds // 5):
            await trio.testing.wait_all_tasks_blocked()
            self.skipped += 5
        await trio.testing.wait_all_tasks_blocked()


@pytest.fixture
def hurry():
    return HurriedClock()


async def until(condition):
    while not condition():  # noqa: ASYNC110 (the server offers no event)
        await trio.sleep(0.005)

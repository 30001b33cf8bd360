"""Killing a real server at seeded moments, and bringing it back on the same port."""

import os
import random
import time
from contextlib import contextmanager

import pytest

from tests.support.commands import wait_until

KILLS = int(os.environ.get("ULPS_TEST_KILLS", "2"))
SEED = int(os.environ.get("ULPS_TEST_SEED", "0"))
LONGEST_LIFE = 0.25
"""Seconds that a server lives on, once it is due to be killed."""

time_for_kills = pytest.mark.timeout(120 + 20 * KILLS)


@contextmanager
def crashed(server):
    """A `ServerProcess` is dead for the length of the block."""
    server.kill()
    try:
        yield
    finally:
        server.start()


def crash_repeatedly(server, progress, *, kills=KILLS, seed=SEED, while_dead=lambda: None):
    """Kill and restart a `ServerProcess`. This blocks, so give it or the load a thread.

    `progress()` grows as the load gets answers. Most kills wait for it, as does the return. The
    rest come at once, to catch the client as it recovers.
    """
    chance = random.Random(seed)

    def wait_for_progress():
        before = progress()
        wait_until(lambda: progress() > before, "the load to go on")

    for kill in range(kills):
        if not kill or chance.random() < 0.75:
            wait_for_progress()
        time.sleep(chance.uniform(0, LONGEST_LIFE))
        with crashed(server):
            while_dead()
    wait_for_progress()

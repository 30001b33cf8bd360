"""An NFS server that is killed again and again, under load."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.mount.mounts import mounted
from tests.recovery.crashes import KILLS, SEED, crash_repeatedly, time_for_kills
from tests.support import CHECKOUT
from tests.support.commands import PATIENCE, wait_until
from tests.support.requirements import require_fuse
from tests.support.transports import TRANSPORTS


@time_for_kills
@pytest.mark.parametrize("version", ["3", "4.2"])
def test_api_and_mounts_see_no_error_and_lose_no_byte(server, export, tmp_path, version):
    require_fuse()
    urls = [server.url(f"{transport}+{version}") for transport in TRANSPORTS]
    places = [*urls, *(tmp_path / transport for transport in TRANSPORTS)]
    counters = [tmp_path / str(number) for number in range(len(places))]
    for counter in counters:
        counter.touch()

    def rounds():
        assert load.poll() is None, "the load failed"
        return [counter.stat().st_size for counter in counters]

    def progress():
        """Grows once every load has finished another round."""
        nonlocal seen, steps
        if all(now > before for now, before in zip(rounds(), seen, strict=True)):
            seen, steps = rounds(), steps + 1
        return steps

    seen, steps = [0] * len(places), 0
    command = [sys.executable, "-m", "tests.recovery.nfs_load", export, tmp_path, str(SEED)]
    with ExitStack() as stack:
        for url, transport in zip(urls, TRANSPORTS, strict=True):
            stack.enter_context(mounted(url, tmp_path / transport))
        load = subprocess.Popen([*command, *places], cwd=CHECKOUT, stdin=subprocess.PIPE)
        stack.callback(load.kill)
        wait_until(progress, "the loads to start")
        crash_repeatedly(server, progress)
        print(f"{KILLS} kills, {sum(rounds())} rounds")
        load.communicate(timeout=PATIENCE)
        assert load.returncode == 0

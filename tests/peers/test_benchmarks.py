"""The benchmarks still run, and their data checks pass. Their figures are not judged."""

import sys

from benchmarks.rows import ROWS
from tests.support import CHECKOUT, ganesha, tgt
from tests.support.commands import run
from tests.support.requirements import require_fuse, require_programs, require_root


def test_every_row_is_reported():
    require_root()
    require_fuse()
    require_programs(*ganesha.PROGRAMS, *tgt.PROGRAMS, "qemu-img", "sshfs", "socat")
    command = [sys.executable, "-m", "benchmarks", "--rounds", 1, "--size", 2]
    table = run(*command, cwd=CHECKOUT, timeout=110).stdout.splitlines()[4:]
    assert [line.split()[1] for line in table] == list(ROWS)

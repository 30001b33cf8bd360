from functools import partial

import trio

from tests.support.commands import run_ulps


async def run_beside(*arguments, **options):
    """Run `ulps` while this process goes on serving."""
    return await trio.to_thread.run_sync(partial(run_ulps, *arguments, check=False, **options))


def complaint(done, status=1):
    """The one line that a failed command printed."""
    assert done.returncode == status, done.stderr
    line = done.stderr.removesuffix("\n")
    assert line.startswith("ulps: ")
    assert line.isprintable(), line
    assert "internal error" not in line
    return line


def output(done):
    """What a command that succeeded in silence printed."""
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    return done.stdout

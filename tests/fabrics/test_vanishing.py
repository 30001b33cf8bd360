"""A client that is killed says no farewell."""

import subprocess
import sys
from functools import partial

import pytest
import trio

import ulps
from ulps.targets import dispatching, serve_directory, serve_disks

CLIENT = """
import sys, trio, ulps

async def main():
    async with getattr(ulps, sys.argv[1])(sys.argv[2]):
        print("connected", flush=True)
        await trio.sleep_forever()

trio.run(main)
"""


async def is_admitted(opener, url):
    try:
        async with opener(url, timeout=0.5):
            return True
    except OSError:
        return False


@pytest.mark.parametrize("opener", ["open_filesystem", "open_disk"])
async def test_killed_client_gives_up_its_place(nursery, export, transport, opener, monkeypatch):
    """A place is free only once the connection's task has ended and closed all that it held."""
    monkeypatch.setattr(dispatching, "MAX_CONNECTIONS", 1)
    serve = partial(serve_directory, export)
    if opener == "open_disk":
        serve = partial(serve_disks, [export / "image"], size="1M")
    [url] = (await nursery.start(partial(serve, listen="127.0.0.1:0", device=transport))).urls
    command = [sys.executable, "-c", CLIENT, opener, url]
    client = await nursery.start(
        partial(trio.run_process, command, stdout=subprocess.PIPE, check=False)
    )
    assert (await client.stdout.receive_some()).startswith(b"connected")
    assert not await is_admitted(getattr(ulps, opener), url)
    client.kill()
    with trio.fail_after(60):
        while not await is_admitted(getattr(ulps, opener), url):  # noqa: ASYNC110
            await trio.sleep(0.05)

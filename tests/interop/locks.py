"""Byte-range locks between a process in the guest and our client, on either one's server."""

import sys
from contextlib import asynccontextmanager

import pytest
import trio

import ulps
from tests.interop.kernel import GUEST_SCRIPTS


@asynccontextmanager
async def linux_tries_lock(linux, path, offset, length):
    """Yields whether Linux got the lock, which it then holds to the end of the block."""

    async def run(script):
        return await trio.to_thread.run_sync(linux.run, script)  # our lease needs the loop

    command = f"{sys.executable} -IS {GUEST_SCRIPTS}/lock.py {path} {offset} {length}"
    answer = (await run(f"echo $({command} 2>&1 &)")).strip()
    if answer == "busy":
        yield False
        return
    holder = int(answer)
    try:
        yield True
    finally:
        alive = f"grep -qs '^State:.[^Z]' /proc/{holder}/status"
        await run(f"kill {holder}; while {alive}; do sleep 0.05; done")


async def check_locks_exclude_each_other(linux, path, url):
    """`path` is Linux's name for `file` in the directory at `url`."""
    async with ulps.open_filesystem(url) as fs, await fs.open("file", "r+b") as file:
        async with linux_tries_lock(linux, path, offset=10, length=10) as held:
            assert held
            with pytest.raises(BlockingIOError):
                await file.lock(offset=19, length=5, wait=False)
            await file.lock(offset=20, length=5, wait=False)
        await file.lock(offset=10, length=10)
        async with linux_tries_lock(linux, path, offset=24, length=5) as held:
            assert not held
        await file.unlock(offset=24, length=1)
        async with linux_tries_lock(linux, path, offset=24, length=5) as held:
            assert held

"""Our initiator against a target with faults."""

from functools import partial

import pytest
import trio

import ulps
from tests.faults.test_files import strike

OLD, NEW = b"o" * 512, b"n" * 512
SYNCHRONIZE_CACHE = b"\x35" + bytes(9)


async def stored(store):
    content = bytearray(512)
    await store.read(0, memoryview(content))
    return content


async def test_storage_errors_change_nothing_and_end_when_lifted(start_disk, store, transport):
    server, url = await start_disk(transport)
    async with ulps.open_disk(url) as disk:
        await disk.pwrite(OLD, 0)
        flush = partial(disk.command, SYNCHRONIZE_CACHE)  # `Disk.flush` would remember a failure.
        for fault, action, sense in [
            ("medium-error", lambda: disk.pread(512, 0), "3/11/00"),
            ("medium-error", lambda: disk.pwrite(NEW * 1024, 0), "3/0c/00"),
            ("medium-error", flush, "3/0c/00"),
            ("no-space", lambda: disk.pwrite(NEW, 0), "7/27/07"),
            ("no-space", flush, "7/27/07"),
        ]:
            server.set_faults(fault)
            with pytest.raises(OSError, match=sense):
                await action()
            assert await stored(store) == OLD
        server.set_faults()
        await disk.pwrite(NEW, 0)
        await disk.flush()
    assert await stored(store) == NEW


async def test_write_protection_comes_before_an_injected_error(start_disk):
    server, url = await start_disk("tcp", read_only=True, fault="no-space:on=write")
    async with ulps.open_disk(url) as disk:
        with pytest.raises(OSError, match="7/27/00"):
            await disk.command(bytes.fromhex("2a000000000000000100"), NEW)
    assert server.faults_injected == 0


async def test_the_logged_seed_repeats_a_run_on_every_transport(start_disk, caplog):
    async def failures(url):
        found = []
        async with ulps.open_disk(url) as disk:
            for number in range(60):
                try:
                    await disk.pread(512, 0)
                except OSError:
                    found.append(number)
        return found

    server, url = await start_disk("tcp", fault="medium-error:rate=0.5")
    (fault,) = server.faults
    assert f"FAULT INJECTION IS ON for disks: {fault}" in caplog.messages
    first = await failures(url)
    assert 0 < len(first) == server.faults_injected < 60
    for transport in ("iwarp", "roce"):
        _, url = await start_disk(transport, fault=fault)
        assert await failures(url) == first


async def test_a_bad_fault_leaves_the_old_ones(start_disk):
    server, _ = await start_disk("tcp", fault="loss")
    with pytest.raises(OSError, match="needs a time"):
        server.set_faults(["no-space", "delay"])
    assert server.faults == ["loss"]


async def test_disconnects_lose_no_data(start_disk, transport):
    server, url = await start_disk(transport, fault="disconnect:rate=0.3,seed=1")
    async with ulps.open_disk(url) as disk:
        for number in range(8):
            data = bytes([number]) * (128 << 10)
            await disk.pwrite(data, 0)
            assert await disk.pread(len(data), 0) == data
    assert server.faults_injected >= 3


@pytest.mark.parametrize("fault", ["loss", "delay:time=3600s"])
async def test_only_the_reply_is_affected(start_disk, store, transport, fault):
    await store.write(0, memoryview(OLD))
    server, url = await start_disk(transport)
    answered = trio.Event()
    async with ulps.open_disk(url) as disk, trio.open_nursery() as nursery:

        async def write():
            await disk.command(bytes.fromhex("2a000000000000000100"), NEW)
            answered.set()

        server.set_faults(fault)
        nursery.start_soon(write)
        await strike(server)
        await disk.command(bytes(6))
        assert await stored(store) == NEW
        assert not answered.is_set()
        server.set_faults()
        await disk.command(bytes(6))
        if fault == "loss":
            assert not answered.is_set()
            nursery.cancel_scope.cancel()

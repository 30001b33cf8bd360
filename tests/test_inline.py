import gc
import weakref

import pytest
import trio

from ulps import inline


async def test_a_handler_runs_on_the_spot_until_it_detaches():
    tasks = []

    async def handler():
        tasks.append(trio.lowlevel.current_task())
        await inline.detach()
        await inline.detach()
        assert await inline.in_thread(abs, -1) == 1
        tasks.append(trio.lowlevel.current_task())

    async with trio.open_nursery() as nursery:
        inline.start(nursery, handler())
        assert tasks == [trio.lowlevel.current_task()]
    assert tasks[1] is not tasks[0]


async def test_waiting_without_detaching_is_reported():
    async def handler():
        await trio.lowlevel.cancel_shielded_checkpoint()

    async with trio.open_nursery() as nursery:
        with pytest.raises(RuntimeError, match="detach"):
            inline.start(nursery, handler())


async def test_failure_in_a_thread_keeps_nothing_alive():
    references = []

    def fail():
        held = set()
        references.append(weakref.ref(held))
        raise OSError("full")

    gc.disable()
    try:
        with pytest.raises(OSError, match="full"):
            await inline.in_thread(fail)
        assert references[0]() is None
    finally:
        gc.enable()

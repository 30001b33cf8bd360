"""Faults of the same kind as one that fuzzing found, in places that no input reaches."""

import trio
import trio.testing

from ulps.iscsi.initiator.claims import Claim
from ulps.nfs.v4.server.slots import Slot


async def test_two_writes_wait_for_the_same_earlier_one():
    queue = {}
    wide = Claim(queue, 0, 1024)
    async with trio.open_nursery() as nursery:
        for start in (0, 512):
            nursery.start_soon(Claim(queue, start, start + 512).wait_for_turn)
        await trio.testing.wait_all_tasks_blocked()
        assert len(nursery.child_tasks) == 2
        wide.release()


async def test_two_copies_of_a_compound_wait_for_its_slot():
    slot = Slot()
    slot.busy = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(slot.wait)
        nursery.start_soon(slot.wait)
        await trio.testing.wait_all_tasks_blocked()
        assert len(nursery.child_tasks) == 2
        slot.finish(None)

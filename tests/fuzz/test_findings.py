"""Faults of the kinds that the harnesses look for, in places that they do not reach."""

import importlib.util

import pytest
import trio
import trio.testing

from tests.support.requirements import require
from ulps.commands import show
from ulps.iscsi.initiator.claims import Claim
from ulps.nfs.model import Attributes, FileType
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


@pytest.mark.parametrize("seconds", [2**63 - 1, -(2**63), 2**56, 10**12, -(10**11)])
def test_a_time_beyond_the_calendar_is_shown_in_seconds(seconds):
    assert show._exact_time(seconds * 10**9) == str(seconds)


def test_a_mount_takes_any_size_and_device_number():
    require(importlib.util.find_spec("pyfuse3"), "needs pyfuse3")
    from ulps.fuse.files.attributes import kernel_attributes

    most = Attributes(FileType.BLOCK_DEVICE, 0, *[2**32 - 1] * 12)._replace(size=2**64 - 1)
    assert kernel_attributes(1, most).st_size == 2**63 - 1

"""A disk is a bytearray, through lost connections and cancelled calls."""

import random

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import ulps
from tests.initiator.portals import MIB, Device, Store, offering, open_portal
from tests.support.transports import TRANSPORTS

SIZE = 2 * MIB + 8192
EDGES = [0, 512, 4096, 8192, 65536, MIB, MIB + 4096, SIZE]

places = st.one_of(
    st.sampled_from(EDGES),
    st.builds(int.__add__, st.sampled_from(EDGES), st.integers(-600, 600)),
    st.integers(0, SIZE),
).map(lambda place: min(max(place, 0), SIZE))
steps = st.tuples(
    st.sampled_from(["write", "discard", "read", "flush"]),
    st.tuples(places, places).map(sorted),
    st.sampled_from([None, "cut", "cancel"]),
    st.integers(0, 40),
)


class UnevenStore(Store):
    """Commands overtake each other, as they do in threads."""

    def __init__(self):
        super().__init__(SIZE)
        self._chance = random.Random(0)

    async def write(self, offset, data):
        await pass_turns(self._chance.choice([0, 3, 60]))
        await super().write(offset, data)


async def pass_turns(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


async def check(transport, block_size, script):
    async def perform(action, start, end, data):
        if action == "write":
            await disk.pwrite(data, start)
        elif action == "discard":
            await disk.discard(start, end - start)
        elif action == "read":
            assert await disk.pread(end - start, start) == model[start:end]
        else:
            await disk.flush()

    model, store, chance = bytearray(SIZE), UnevenStore(), random.Random(0)
    device, cuts = Device(store, block_size=block_size), 0
    async with (
        open_portal(offering(device), transport, transport) as portal,
        ulps.open_disk(portal.url()) as disk,
    ):
        for action, (start, end), mishap, turns in script:
            data = chance.randbytes(end - start) if action == "write" else bytes(end - start)
            buffer = bytearray(data)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(perform, action, start, end, buffer)
                await pass_turns(turns)
                if mishap == "cut":
                    portal.cut()
                    cuts += 1
                elif mishap == "cancel":
                    nursery.cancel_scope.cancel()
            buffer.clear()  # This raises if anything still has a view of it.
            if action in ("write", "discard"):
                if mishap == "cancel":  # Any part may land, but never on top of this.
                    await disk.pwrite(data := chance.randbytes(end - start), start)
                model[start:end] = data
        assert await disk.pread(SIZE, 0) == model
    assert len(device.ports) <= 1 + cuts
    assert not portal.server.sessions
    await store.read(0, memoryview(stored := bytearray(SIZE)))
    assert stored == model


@pytest.mark.parametrize("transport", TRANSPORTS)
@settings(max_examples=25)
@given(block_size=st.sampled_from([512, 4096]), script=st.lists(steps, min_size=4, max_size=12))
def test_disk_is_a_bytearray(transport, block_size, script):
    trio.run(check, transport, block_size, script)

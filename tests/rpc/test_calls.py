"""RPC between our two ends, on each transport."""

import dataclasses
import errno
import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from ulps.rpc.client import ProgramUnavailableError
from ulps.rpc.credentials import NOBODY, Credentials
from ulps.rpc.messages import NOTHING
from ulps.rpc.rdma_wire import INLINE_SIZE

from .conftest import (
    CRASH,
    ECHO,
    GATED_COUNT,
    GATED_ECHO,
    GATED_OVERWRITE,
    LONG_ECHO,
    MIB,
    WHO,
    Parcel,
)

DATA = random.Random(0).randbytes(MIB)
SMALL = Parcel(b"a", b"bc", 7)


async def echoes(rpc, size, procedure=ECHO):
    parcel = Parcel(b"x", DATA[MIB - size :], size)
    assert await rpc.call(procedure, NOBODY, parcel, size) == parcel


async def test_payloads_of_every_awkward_size(echo):
    sizes = [*range(10), *range(INLINE_SIZE - 700, INLINE_SIZE + 300), 65536, MIB - 1, MIB]
    async with echo.client() as rpc:
        for size in sizes:
            await echoes(rpc, size)


async def test_the_smallest_inline_size(rdma_echo):
    async with rdma_echo.client(inline_size=1024) as rpc:
        for size in range(300, 1324):
            await echoes(rpc, size)


@pytest.mark.parametrize("size", [0, 3, 9001, 500_001])
async def test_long_calls_and_long_replies(echo, size):
    parcel = Parcel(DATA[:size], b"tail!", 9)
    async with echo.client() as rpc:
        assert await rpc.call(LONG_ECHO, NOBODY, parcel, 5) == parcel


async def test_a_reply_without_room_fails_that_call_alone(rdma_echo):
    async with rdma_echo.client() as rpc:
        with pytest.raises(OSError, match="chunks") as raised:
            await rpc.call(ECHO, NOBODY, Parcel(DATA[:20000], b"", 0))
        assert raised.value.errno == errno.EIO
        await echoes(rpc, 20000)
    assert rdma_echo.connections == 1


async def test_more_callers_than_credits(echo):
    async with echo.client() as rpc, trio.open_nursery() as callers:
        for number in range(300):
            callers.start_soon(echoes, rpc, number * 997)
    assert echo.connections == 1


async def test_credentials_arrive_with_at_most_sixteen_groups(echo):
    async with echo.client() as rpc:
        seen = await rpc.call(WHO, Credentials(5, 6, tuple(range(20))), None)
    assert seen == [5, 6, *range(16)]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"program": 7}, errno.EPROTONOSUPPORT),
        ({"version": 7}, errno.EPROTONOSUPPORT),
        ({"number": 77}, errno.EOPNOTSUPP),
        ({"number": ECHO.number}, errno.EINVAL),
        ({"number": WHO.number, "results": ECHO.results}, errno.EPROTO),
        ({}, errno.EREMOTEIO),
    ],
)
async def test_a_failed_call_leaves_the_connection_usable(echo, change, code):
    async with echo.client() as rpc:
        with pytest.raises(OSError, match="server") as raised:
            await rpc.call(dataclasses.replace(CRASH, **change), NOBODY, None)
        assert raised.value.errno == code
        await echoes(rpc, 5)
    assert echo.connections == 1


async def test_a_wrong_version_reports_the_right_ones(echo):
    async with echo.client() as rpc:
        with pytest.raises(ProgramUnavailableError) as raised:
            await rpc.call(dataclasses.replace(CRASH, version=9, arguments=NOTHING), NOBODY, None)
    assert raised.value.versions == (1, 1)


async def test_cancelled_calls_give_their_credits_back(echo):
    async with echo.client() as rpc:
        await echoes(rpc, 1)
        async with trio.open_nursery() as callers:
            for _ in range(100):
                callers.start_soon(echoes, rpc, 50_000, GATED_ECHO)
            for _ in range(64):
                await echo.arrivals.acquire()
            callers.cancel_scope.cancel()
        echo.gate.set()
        async with trio.open_nursery() as callers:
            for _ in range(100):
                callers.start_soon(echoes, rpc, 50_001)
    assert echo.connections == 1


async def test_calls_in_flight_are_sent_again_on_a_new_connection(echo):
    async with echo.client() as rpc, trio.open_nursery() as callers:
        await echoes(rpc, 1)
        for size in (1, 70_001, MIB):
            callers.start_soon(echoes, rpc, size, GATED_ECHO)
            await echo.arrivals.acquire()
        echo.cut_connections()
        await echo.arrivals.acquire()
        echo.gate.set()
    assert echo.connections == 2


async def test_a_call_that_is_sent_again_runs_once(echo):
    async def count():
        assert await rpc.call(GATED_COUNT, NOBODY, None) == 1

    async with echo.client() as rpc, trio.open_nursery() as callers:
        callers.start_soon(count)
        await echo.arrivals.acquire()
        echo.cut_connections()
        for _ in range(2):
            await echo.service.calls.acquire()
        echo.gate.set()
    assert (echo.count, echo.connections) == (1, 2)


async def test_a_write_that_is_sent_again_does_not_overtake_the_first(echo):
    async with echo.client() as rpc, trio.open_nursery() as callers:
        callers.start_soon(rpc.call, GATED_OVERWRITE, NOBODY, None)
        await echo.arrivals.acquire()
        echo.cut_connections()
        for _ in range(2):
            await echo.service.calls.acquire()
        await wait_all_tasks_blocked()
        running = echo.count
        echo.gate.set()
    assert (running, echo.count) == (1, 2)


async def test_silence_ends_in_a_timeout_and_the_client_recovers(echo):
    async with echo.client(timeout=1) as rpc:
        with pytest.raises(TimeoutError, match="has not answered for 1 s"):
            await rpc.call(GATED_ECHO, NOBODY, SMALL)
        echo.gate.set()
        await echoes(rpc, 100_000)


async def test_closing_fails_the_calls_that_still_wait(echo):
    async def wait_in_vain():
        with pytest.raises(OSError, match="is closed"):
            await rpc.call(GATED_ECHO, NOBODY, SMALL)

    async with trio.open_nursery() as callers, echo.client() as rpc:
        callers.start_soon(wait_in_vain)
        await echo.arrivals.acquire()
    await wait_all_tasks_blocked()
    await wait_in_vain()

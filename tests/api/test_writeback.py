"""Write-behind, against a client in memory that reorders, shortens and forgets writes."""

import errno
import random

import pytest
import trio

from rdma.nurseries import open_background_nursery
from tests.api.servers import raises_errno
from ulps.nfs.errors import Status, error_for
from ulps.nfs.model import Change, Limits, NewAttributes, Stability, Written
from ulps.nfs.writeback import MAX_HELD, SMALL_WRITE, Writeback
from ulps.rpc.credentials import NOBODY

MIB = 1 << 20
TIMES = NewAttributes(mtime_ns=1)


class Memory:
    """One file. Each call takes a random time before and after it has its effect."""

    def __init__(self, seed=0, *, restart_chance=0.0, short_chance=0.0, max_write=64):
        self.limits = Limits(max_write=max_write)
        self.rng = random.Random(seed)
        self.restart_chance, self.short_chance = restart_chance, short_chance
        self.cache, self.disk = bytearray(), bytearray()
        self.boots = 0
        self.calls = []
        self.errors = {}

    async def pause(self):
        await trio.sleep(self.rng.random())
        if self.rng.random() < self.restart_chance:
            self.cache, self.boots = self.disk.copy(), self.boots + 1

    async def write(self, who, handle, offset, data, stability):
        self.calls.append((offset, len(data), stability))
        await self.pause()
        if offset in self.errors:
            raise self.errors[offset]
        if self.rng.random() < self.short_chance:
            data = data[: self.rng.randint(1, len(data))]
        if self.rng.random() < self.short_chance:
            stability = Stability.FILE_SYNC
        for copy in (self.cache, self.disk) if stability else (self.cache,):
            overwrite(copy, offset, data)
        written = Written(Change(), len(data), stability, self.boots.to_bytes(8))
        await self.pause()
        return written

    write_without_attributes = write

    async def write_with_times(self, who, handle, offset, data, times):
        written = await self.write(who, handle, offset, data, Stability.FILE_SYNC)
        self.calls.append(times)
        return written, True

    async def read(self, who, handle, offset, count):
        await self.pause()
        return bytes(self.cache[offset : offset + count]), True

    async def commit(self, who, handle):
        self.calls.append("commit")
        await self.pause()
        if "commit" in self.errors:
            raise self.errors.pop("commit")
        self.disk, verifier = self.cache.copy(), self.boots.to_bytes(8)
        await self.pause()
        return Change(), verifier


def overwrite(contents, offset, data):
    contents.extend(bytes(max(0, offset + len(data) - len(contents))))
    contents[offset : offset + len(data)] = data


@pytest.mark.parametrize("restart_chance", [0, 0.02, 0.2, 1])
@pytest.mark.parametrize("seed", range(10))
async def test_commit_leaves_on_disk_what_was_written_in_order(
    autojump_clock, nursery, seed, restart_chance
):
    client = Memory(seed, restart_chance=restart_chance, short_chance=0.2)
    writer = Writeback(client, nursery, linger=seed % 2).open(b"f")
    rng, expected, end = random.Random(seed), bytearray(), 0
    for _ in range(6):
        for _ in range(rng.randrange(25)):
            offset, data = rng.choice([end, rng.randrange(300)]), rng.randbytes(rng.randint(1, 99))
            await writer.write(NOBODY, offset, data)
            overwrite(expected, offset, data)
            end = offset + len(data)
            with trio.move_on_after(rng.random()):
                await rng.choice([writer.drain, writer.commit, trio.lowlevel.checkpoint])()
        await writer.drain()
        assert await writer.read(NOBODY, 7, 10_000) == expected[7:]
        await writer.commit()
        assert client.disk == expected
        assert writer.clean


async def test_states_and_changes(autojump_clock, nursery):
    changes = []
    writer = Writeback(Memory(), nursery).open(b"f", changes.append)
    assert (writer.idle, writer.clean, writer.end) == (True, True, 0)
    await writer.write(NOBODY, 7, b"abc")
    assert (writer.idle, writer.clean, writer.end) == (False, False, 10)
    await writer.drain()
    assert (writer.idle, writer.clean, writer.end) == (True, False, 0)
    await writer.commit()
    assert writer.clean
    assert len(changes) == 2


async def test_small_writes_are_joined(autojump_clock, nursery):
    client = Memory()
    writer = Writeback(client, nursery).open(b"f")
    for offset in range(20):
        await writer.write(NOBODY, offset, b"x")
    await writer.commit()
    assert client.calls == [(0, 1, Stability.UNSTABLE), (1, 19, Stability.UNSTABLE), "commit"]


async def test_lone_write_takes_one_round_trip(autojump_clock, nursery):
    client = Memory()
    writer = Writeback(client, nursery).open(b"f")
    await writer.write(NOBODY, 0, b"abc")
    await writer.commit()
    assert client.calls == [(0, 3, Stability.FILE_SYNC)]


async def test_lingering_writes_take_one_round_trip(autojump_clock, nursery):
    client = Memory()
    writer = Writeback(client, nursery, linger=5).open(b"f")
    for offset in range(3):
        await writer.queue(NOBODY, offset, b"x")
        await trio.sleep(1)
    await writer.commit()
    assert client.calls == [(0, 3, Stability.FILE_SYNC)]


async def test_only_small_writes_linger_and_not_for_ever(autojump_clock, nursery):
    client = Memory(max_write=MIB)
    writeback = Writeback(client, nursery, linger=5)
    for _ in range(2):
        client.calls.clear()
        for size in (1, 2, SMALL_WRITE):
            await writeback.open(b"f").queue(NOBODY, 0, bytes(size))
        await trio.sleep(4)
        assert [size for _, size, _ in client.calls] == [SMALL_WRITE]
        await trio.sleep(2)
        assert sorted(size for _, size, _ in client.calls) == [1, 2, SMALL_WRITE]


@pytest.mark.parametrize("short_chance", [0, 1])
async def test_times_go_with_the_last_bytes_of_a_lone_write(autojump_clock, nursery, short_chance):
    client = Memory(short_chance=short_chance)
    writer = Writeback(client, nursery, linger=5).open(b"f")
    await writer.queue(NOBODY, 0, b"x" * 60)
    assert await writer.commit_with_times(NOBODY, TIMES)
    assert (client.disk, client.calls[-1]) == (b"x" * 60, TIMES)


async def test_times_stay_behind_if_a_write_may_be_repeated_or_is_anothers(autojump_clock, nursery):
    client = Memory()
    writer = Writeback(client, nursery, linger=5).open(b"f")
    await writer.queue(NOBODY, 0, b"a")
    assert not await writer.commit_with_times(NOBODY._replace(uid=7), TIMES)
    await writer.queue(NOBODY, 1, b"b")
    await writer.drain()
    await writer.queue(NOBODY, 2, b"c")
    assert not await writer.commit_with_times(NOBODY, TIMES)
    assert (client.disk, TIMES in client.calls) == (b"abc", False)


async def test_drain_does_not_wait_for_later_writes(autojump_clock, nursery):
    writer = Writeback(Memory(), nursery).open(b"f")

    async def keep_writing():
        while True:
            await writer.write(NOBODY, 0, b"x")
            await trio.sleep(0.1)

    nursery.start_soon(keep_writing)
    await trio.sleep(1)
    with trio.fail_after(1000):
        await writer.drain()
        await writer.commit()
    assert not writer.idle


async def test_failed_write_reaches_every_waiter_and_then_commit(autojump_clock, nursery):
    client = Memory()
    client.errors[0] = error_for(Status.NOSPC)
    writer = Writeback(client, nursery).open(b"f")

    async def drain():
        with raises_errno(errno.ENOSPC):
            await writer.drain()

    await writer.write(NOBODY, 0, b"lost")
    async with trio.open_nursery() as waiters:
        waiters.start_soon(drain)
        waiters.start_soon(drain)
    assert not writer.clean
    await writer.write(NOBODY, 1, b"kept")
    with raises_errno(errno.ENOSPC):
        await writer.commit()
    assert client.disk == b"\0kept"
    assert writer.clean


async def test_failed_write_reaches_the_next_write(autojump_clock, nursery):
    client = Memory()
    client.errors[0] = error_for(Status.DQUOT)
    writer = Writeback(client, nursery).open(b"f")
    await writer.write(NOBODY, 0, b"lost")
    await trio.sleep(10)
    with raises_errno(errno.EDQUOT):
        await writer.write(NOBODY, 9, b"next")


async def test_lost_server_fails_the_whole_queue_at_once(autojump_clock, nursery):
    client = Memory()
    client.errors[0] = OSError(errno.ETIMEDOUT, "silent")
    writer = Writeback(client, nursery).open(b"f")
    for _ in range(5):
        await writer.write(NOBODY, 0, b"x")
    with pytest.raises(TimeoutError):
        await writer.commit()
    assert len(client.calls) == 1


async def test_failed_commit_never_turns_into_success(autojump_clock, nursery):
    client = Memory()
    client.errors["commit"] = error_for(Status.IO)
    writer = Writeback(client, nursery).open(b"f")
    await writer.write(NOBODY, 0, b"x")
    await writer.drain()
    for _ in range(3):
        with raises_errno(errno.EIO):
            await writer.commit()
    writer.discard()
    await writer.commit()
    assert writer.clean


async def test_failed_stable_write_never_turns_into_success(autojump_clock, nursery):
    client = Memory()
    client.errors[0] = error_for(Status.IO)
    writer = Writeback(client, nursery).open(b"f")
    await writer.write(NOBODY, 0, b"x")
    for _ in range(2):
        with raises_errno(errno.EIO):
            await writer.commit()
    assert client.calls == [(0, 1, Stability.FILE_SYNC)]


async def test_discarded_writes_are_not_sent_again(autojump_clock, nursery):
    client = Memory()
    writer = Writeback(client, nursery).open(b"f")
    await writer.write(NOBODY, 0, b"acknowledged")
    await writer.drain()
    await writer.write(NOBODY, 20, b"in flight")
    await writer.write(NOBODY, 20, b"queued")
    writer.discard()
    client.restart_chance = 1
    await writer.write(NOBODY, 0, b"new")
    await writer.commit()
    assert client.disk == b"new"


async def test_waiter_is_woken_when_the_background_work_ends(autojump_clock, nursery):
    failed = trio.Event()

    async def wait(writer):
        with raises_errno(errno.ECANCELED):
            await writer.commit()
        failed.set()

    async with open_background_nursery() as background:
        writer = Writeback(Memory(), background).open(b"f")
        await writer.write(NOBODY, 0, b"x")
        nursery.start_soon(wait, writer)
        await trio.sleep(0.001)
    with trio.fail_after(1000):
        await failed.wait()


class Counting:
    """Writes are quick and commits slow. Counts the bytes that are stable."""

    limits = Limits()

    def __init__(self):
        self.unstable, self.stable, self.commits, self.overlaps = {}, 0, 0, 0

    async def write_without_attributes(self, who, handle, offset, data, stability):
        await trio.sleep(1)
        self.overlaps += bool(self.commits)
        self.unstable[handle] = self.unstable.get(handle, 0) + len(data)
        return Written(Change(), len(data), Stability.UNSTABLE, bytes(8))

    async def commit(self, who, handle):
        covered = self.unstable.pop(handle, 0)
        self.commits += 1
        await trio.sleep(20)
        self.commits -= 1
        self.stable += covered
        return Change(), bytes(8)


@pytest.mark.parametrize("files", [1, 3, 100])
async def test_memory_is_bounded_for_all_files_together(autojump_clock, nursery, files):
    client = Counting()
    writeback = Writeback(client, nursery)
    writers = [writeback.open(bytes([number])) for number in range(files)]
    data = bytes(MIB)
    for count in range(1, 300):
        await writers[count % files].write(NOBODY, count * MIB, data)
        assert count * MIB - client.stable <= MAX_HELD
    assert client.overlaps

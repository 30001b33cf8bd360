"""A flush that succeeds has made every earlier write stable, whatever became of the target."""

import errno
import os
import random
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

import ulps
from tests.api.servers import raises_errno
from tests.commands.volatile import VolatileStore
from tests.initiator.portals import IQN, MIB, Device, check_condition, offering, open_portal
from tests.mount.mounts import mounted
from tests.support.requirements import require_fuse
from tests.support.transports import address_of, disk_url
from ulps.scsi.commands import Opcode
from ulps.scsi.device import Outcome
from ulps.scsi.status import Reason, SenseKey, Status
from ulps.targets import serve_disks
from ulps.targets.disks import cache_epoch
from ulps.targets.disks.cache_epoch import CacheEpoch
from ulps.targets.disks.handlers import identity

on_tcp = pytest.mark.parametrize("transport", ["tcp"])


class Host:
    """A target whose store forgets what was not flushed."""

    def __init__(self, portal, store):
        self.portal, self.store, self.url = portal, store, portal.url()
        self.start_target()

    def start_target(self):
        self.device = Device(self.store)
        self.portal.server.offer(offering(self.device))

    def lose_power(self):
        self.store.cached[:] = self.store.stable
        self.start_target()


@pytest.fixture
async def host(transport):
    store = VolatileStore(MIB)
    async with open_portal(offering(Device(store)), transport, transport) as portal:
        yield Host(portal, store)


@pytest.fixture(params=["ours", "foreign"])
def maker(request, monkeypatch):
    if request.param == "foreign":
        monkeypatch.setattr(identity, "_VENDOR", b"ANOTHER ")


@asynccontextmanager
async def doomed_disk(url):
    """Two flushes after the block must fail, and so must leaving."""
    flushes_failed = False
    with raises_errno(errno.EIO):
        async with ulps.open_disk(url) as disk:
            yield disk
            for _ in range(2):
                with raises_errno(errno.EIO):
                    await disk.flush()
            flushes_failed = True
    assert flushes_failed


async def test_flush_fails_exactly_when_a_write_was_lost(host, maker):
    chance, outcomes = random.Random(6), set()
    for _ in range(12):
        model, unflushed, lost, reported = bytearray(host.store.cached), False, False, False
        try:
            async with ulps.open_disk(host.url) as disk:
                for step in chance.choices(["write", "flush", "cut", "crash"], [4, 2, 1, 1], k=8):
                    if step == "write":
                        offset, data = chance.randrange(20_000), chance.randbytes(9000)
                        await disk.pwrite(data, offset)
                        model[offset : offset + len(data)], unflushed = data, True
                    elif step == "flush":
                        await disk.flush()
                        assert host.store.stable == model
                        unflushed = False
                    elif step == "cut":
                        host.portal.cut()
                    else:
                        host.lose_power()
                        lost |= unflushed
        except OSError as error:
            reported = error.errno == errno.EIO and "lost its write cache" in error.strerror
            assert reported
        assert reported == lost
        assert lost or host.store.stable == model
        outcomes.add(lost)
        host.lose_power()
    assert outcomes == {False, True}


@on_tcp
async def test_loss_is_reported_on_every_retry(host, maker):
    async with doomed_disk(host.url) as disk:
        await disk.pwrite(b"lost", 0)
        host.lose_power()


@on_tcp
async def test_lost_discard_is_reported(host):
    async def discard(offset, length):
        host.store.cached[offset : offset + length] = bytes(length)

    host.store.allocation_unit, host.store.discard = 512, discard
    host.start_target()
    async with doomed_disk(host.url) as disk:
        await disk.discard(0, 512)
        host.lose_power()


@on_tcp
async def test_flush_that_is_sent_again_after_a_crash_fails(host, maker):
    async def crash_instead():
        del host.store.flush
        host.lose_power()

    async with doomed_disk(host.url) as disk:
        await disk.pwrite(b"lost", 0)
        host.store.flush = crash_instead


@on_tcp
async def test_target_that_reports_a_failed_flush_only_once_is_not_believed_again(host):
    async with doomed_disk(host.url) as disk:
        await disk.pwrite(b"lost", 0)
        failure = check_condition(SenseKey.MEDIUM_ERROR, Reason.WRITE_ERROR)
        host.device.script[Opcode.SYNCHRONIZE_CACHE_10] = [failure]


@on_tcp
async def test_flush_that_was_only_refused_can_be_tried_again(host):
    async with ulps.open_disk(host.url) as disk:
        await disk.pwrite(b"kept", 0)
        host.device.script[Opcode.SYNCHRONIZE_CACHE_10] = [Outcome(Status.RESERVATION_CONFLICT)]
        with raises_errno(errno.EBUSY):
            await disk.flush()
    assert host.store.stable[:4] == b"kept"


def register(disk, key):
    return disk.command(bytes.fromhex("5f000000000000001800"), bytes(8) + key + bytes(8))


@on_tcp
async def test_initiator_that_only_registered_closes_though_fenced(host):
    async with ulps.open_disk(host.url) as holder, ulps.open_disk(host.url) as fenced:
        await register(holder, b"holder  ")
        await register(fenced, b"fenced  ")
        await holder.command(bytes.fromhex("5f010100000000001800"), b"holder  " + bytes(16))
        with raises_errno(errno.EBUSY):
            await fenced.flush()


@on_tcp
async def test_registering_does_not_hide_a_lost_write(host, maker):
    async with doomed_disk(host.url) as disk:
        await disk.pwrite(b"lost", 0)
        await register(disk, b"any key ")
        host.lose_power()


@pytest.mark.parametrize("transport", ["iwarp"])
async def test_mount_reports_a_lost_cache_at_fsync_close_and_exit(host, tmp_path):
    def use():
        with mounted(host.url, tmp_path / "mnt") as mount:
            disk = os.open(mount.path / "disk", os.O_RDWR | os.O_DIRECT)
            os.pwrite(disk, b"kept", 0)
            os.fsync(disk)
            os.pwrite(disk, b"lost", 0)
            trio.from_thread.run_sync(host.lose_power)
            for report in os.fsync, os.fsync, os.close:
                with raises_errno(errno.EIO):
                    report(disk)
        assert mount.process.returncode == 1

    require_fuse()
    await trio.to_thread.run_sync(use)
    assert host.store.stable[:4] == b"kept"


@pytest.fixture
def reboot(tmp_path, monkeypatch):
    path, chance = tmp_path / "boot_id", random.Random(0)
    path.write_text("first")
    monkeypatch.setattr(cache_epoch, "_BOOT_ID", path)
    return lambda: path.write_bytes(chance.randbytes(16))


class ImageServer:
    def __init__(self, nursery, directory):
        self._nursery, self._address = nursery, "127.0.0.1:0"
        options = {"size": MIB, "device": "tcp", "iqn": IQN, "state_dir": directory / "state"}
        self._serve = partial(serve_disks, directory / "image", **options)

    async def start(self):
        async def run(task_status):
            with self._scope, suppress(OSError):  # that of a failed flush
                await self._serve(listen=self._address, task_status=task_status)
            self._ended.set()

        self._scope, self._ended = trio.CancelScope(), trio.Event()
        self._address = address_of((await self._nursery.start(run)).urls[0])
        return disk_url("tcp", self._address, IQN)

    async def stop(self):
        self._scope.cancel()
        await self._ended.wait()


async def test_orderly_reboot_of_the_host_is_no_loss(nursery, tmp_path, reboot):
    server = ImageServer(nursery, tmp_path)
    async with ulps.open_disk(await server.start()) as disk:
        await disk.pwrite(b"kept", 0)
        await server.stop()
        reboot()
        await server.start()
        await disk.flush()


async def test_restart_does_not_hide_a_failed_fdatasync(nursery, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    server = ImageServer(nursery, tmp_path)
    async with doomed_disk(await server.start()) as disk:
        await disk.pwrite(b"lost", 0)
        monkeypatch.setattr(os, "fdatasync", fail)
        await server.stop()
        monkeypatch.undo()
        await server.start()


@pytest.mark.parametrize(
    ("history", "is_same"),
    [
        ("start", True),
        ("reboot", False),
        ("stop reboot", True),
        ("stop reboot start", True),
        ("stop reboot peek reboot", True),
        ("stop start reboot", False),
        ("stop reboot start reboot", False),
        ("fail", False),
        ("fail start stop reboot", False),
        ("stop damage", False),
    ],
)
def test_epoch_changes_only_if_writes_may_be_lost(tmp_path, reboot, history, is_same):
    path = tmp_path / "epoch"
    first = latest = CacheEpoch(path, read_only=False)
    for event in history.split():
        if event in ("start", "peek"):
            latest = CacheEpoch(path, read_only=event == "peek")
        else:
            damage = partial(path.write_bytes, b"ulps-cache-epoch 1\n")
            others = {"stop": latest.note_clean_stop, "fail": latest.note_loss}
            {"reboot": reboot, "damage": damage, **others}[event]()
    assert (CacheEpoch(path, read_only=False).value == first.value) == is_same


def test_first_format_of_the_epoch_stays_readable(tmp_path):
    path = tmp_path / "epoch"
    path.write_text(f"ulps-cache-epoch 1\n{'ab' * 16} {'00' * 16}\n")
    assert CacheEpoch(path, read_only=False).value == b"\xab" * 16

"""Our initiator uses LIO, Linux's target. Its backing file is the judge."""

import hashlib
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trio

import ulps
from tests.interop.links import RXE, SIW, TCP, over
from tests.support.commands import run_ulps
from tests.support.namespaces import ip
from tests.support.trees import MIB

# As guest/iscsi-target.sh sets them.
IMAGE = "/scratch/lio.img"
SIZE = 16 * MIB
OPEN = "iqn.2026-12.test.linux:open"
GUARDED = "iqn.2026-12.test.linux:guarded"
WELCOME = "initiator_name=iqn.2026-12.test:welcome"
ACCOUNT = "alice%alices-secret-1@"
MUTUAL = "target_user=lio&target_secret=the-secret-of-lio"

# Linux may take its queue pair down while its own refusal is still being sent.
REFUSAL = re.compile("negotiation failed|not authorized|CHAP|QP fatal error|login send failure")
INTERRUPTION = re.compile("Unable to locate Target Portal Group|negotiation failed|isert: ")
ISER_PORT = 3260
TCP_PORT = 3261  # siw's port is a TCP port, so the two cannot share one


@pytest.fixture
def url_of(linux, link):
    over_tcp = link.device == "tcp"
    portal = f"{link.guest}:{TCP_PORT if over_tcp else ISER_PORT}"
    linux.take_role("iscsi-target")
    linux.run(f"""
        truncate -s 0 {IMAGE}; truncate -s {SIZE} {IMAGE}
        cd /sys/kernel/config/target/iscsi
        [ ! -d {OPEN}/tpgt_1/np/{portal} ] || exit 0
        mkdir {{{OPEN},{GUARDED}}}/tpgt_1/np/{portal}
        [ {link.device} != tcp ] || exit 0
        ss -K -lt src {portal}  # LIO opens a TCP listener first, which would keep siw out
        for switch in */tpgt_1/np/{portal}/iser; do echo 1 > $switch; done
    """)

    def url(path, *query, account=""):
        query = "&".join(query if over_tcp else [f"device={link.device}", *query])
        return f"{'iscsi' if over_tcp else 'iser'}://{account}{portal}{path}?{query}".rstrip("?")

    return url


def assert_image_starts_with(linux, data):
    digest = linux.run(f"head -c {len(data)} {IMAGE} | md5sum").split()[0]
    assert digest == hashlib.md5(data).hexdigest()


@contextmanager
def from_second_address(link):
    """Connections made in the block leave from `link.second_host`."""
    route = link.guest, "dev", f"tap{link.number}", "src", link.second_host
    ip("route", "add", *route)
    try:
        yield
    finally:
        ip("route", "del", *route)


def take_refusal(linux):
    linux.run("until /busybox dmesg | grep -q 'Login negotiation failed'; do sleep 0.1; done", 20)
    assert [line for line in linux.take_kernel_errors() if not REFUSAL.search(line)] == []


async def test_writes_of_any_size_reach_the_backing_file(linux, url_of, traffic):
    generator, expected = random.Random(0), bytearray(6 * MIB)
    writes = [(0, 3 * MIB + 512), (4090, 100), (4 * MIB, 8192), (4 * MIB + 8193, 70_001)]
    async with ulps.open_disk(url_of(f"/{OPEN}/0")) as disk:
        assert (disk.size, disk.block_size, disk.read_only) == (SIZE, 512, False)
        for offset, count in writes:
            expected[offset : offset + count] = data = generator.randbytes(count)
            await disk.pwrite(data, offset)
        await disk.flush()
        assert_image_starts_with(linux, expected)
        linux.run(f"printf linux | dd of={IMAGE} bs=1 seek=510 conv=notrunc")
        expected[510:515] = b"linux"
        assert await disk.pread(len(expected) - 1, 1) == expected[1:]
    traffic.check_full_packets()


@over(SIW, RXE, TCP)
async def test_writes_outlive_a_restart_of_the_target(linux, url_of):
    async def restart():
        nonlocal restarted
        switch = f"/sys/kernel/config/target/iscsi/{OPEN}/tpgt_1/enable"
        await trio.to_thread.run_sync(linux.run, f"echo 0 > {switch}; sleep 1; echo 1 > {switch}")
        restarted = True

    generator, expected, restarted = random.Random(3), bytearray(MIB), False
    async with ulps.open_disk(url_of(f"/{OPEN}/0")) as disk, trio.open_nursery() as nursery:
        nursery.start_soon(restart)
        while not restarted:
            offset = generator.randrange(MIB - 20_000)
            expected[offset : offset + 20_000] = data = generator.randbytes(20_000)
            await disk.pwrite(data, offset)
    assert_image_starts_with(linux, expected)
    assert [line for line in linux.take_kernel_errors() if not INTERRUPTION.search(line)] == []


async def test_acl_takes_its_initiator_with_mutual_chap(linux, url_of):
    data = random.Random(1).randbytes(100_000)
    async with ulps.open_disk(url_of(f"/{GUARDED}/0", WELCOME, MUTUAL, account=ACCOUNT)) as disk:
        await disk.pwrite(data, 0)
        assert await disk.pread(len(data), 0) == data
    assert_image_starts_with(linux, data)


@pytest.mark.parametrize(
    ("name", "account"),
    [("initiator_name=iqn.2026-12.test:other", ACCOUNT), (WELCOME, "alice%alices-secret-2@")],
    ids=["name", "secret"],
)
async def test_acl_refuses_others(linux, url_of, name, account):
    # Over iSER, LIO may hang up before its answer has left.
    with pytest.raises((PermissionError, ConnectionResetError)) as raised:
        async with ulps.open_disk(url_of(f"/{GUARDED}/0", name, account=account)):
            pass
    assert "alices-secret" not in str(raised.value)
    take_refusal(linux)


async def test_two_processes_keep_a_session_each(linux, link, url_of, tmp_path):
    """They have one initiator name, so only their ISIDs keep one from replacing the other."""
    url, generator = url_of(f"/{OPEN}/0"), random.Random(2)
    theirs, ours = generator.randbytes(2 * MIB), bytearray()
    (tmp_path / "image").write_bytes(theirs)
    async with ulps.open_disk(url) as disk:
        with from_second_address(link), ThreadPoolExecutor() as pool:
            copying = pool.submit(run_ulps, "cp", tmp_path / "image", url)
            while not copying.done():
                ours = generator.randbytes(20_000)
                await disk.pwrite(ours, len(theirs))
        assert copying.result().stderr == ""
        assert await disk.pread(len(theirs + ours), 0) == theirs + ours
    assert_image_starts_with(linux, theirs + ours)


def test_discover_lists_luns_and_warns_of_a_refusal(linux, url_of):
    done = run_ulps("discover", url_of(""))
    assert {url_of(f"/{OPEN}/0"), url_of(f"/{GUARDED}")} <= set(done.stdout.split())
    assert f"cannot list the LUNs of {url_of(f'/{GUARDED}')}" in done.stderr
    take_refusal(linux)

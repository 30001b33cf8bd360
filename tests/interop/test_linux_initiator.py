"""open-iscsi and Linux's iSER and TCP drivers use our target."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.interop.links import RDMA_LINKS, RXE, SIW, TCP, over
from tests.interop.linux import GuestError
from tests.recovery.crashes import crash_repeatedly
from tests.support.commands import run
from tests.support.targets import Target
from tests.support.trees import MIB

NAME = "iqn.2026-12.test:disk"
SIZE = 8 * MIB
USER, SECRET = "alice", "alices-secret-1"
PORTAL_GROUP = 1
DISK = "/dev/sda"
MOUNTPOINT = "/scratch/disk"  # as guest/iscsi-initiator.sh makes it
LOGIN_REFUSED = 24  # iscsiadm's ISCSI_ERR_LOGIN_AUTH_FAILED
LOST_CONNECTION = re.compile(r"iser: |connection\d+:0: |siw")


class Initiator:
    """iscsiadm, for one portal and transport."""

    def __init__(self, linux, portal, transport):
        self._linux = linux
        self.portal = portal
        self.driver = "tcp" if transport == "tcp" else "iser"
        self._where = f"-I {'default' if transport == 'tcp' else 'iser'} -p {portal}"

    def discover(self):
        return self._linux.run(f"iscsiadm -m discovery -t sendtargets {self._where}")

    @contextmanager
    def logged_in(self, secret=None):
        node = f"iscsiadm -m node -T {NAME} {self._where},{PORTAL_GROUP}"
        chap = {"authmethod": "CHAP", "username": USER, "password": secret} if secret else {}
        settings = " ".join(f"-n node.session.auth.{key} -v {chap[key]}" for key in chap)
        self._linux.run(f"""
            {node} >/dev/null || {node} -o new
            {f"{node} -o update {settings}" if chap else ""}
            {node} --login
        """)
        try:
            sessions = self._linux.run(f"""
                until [ -b {DISK} ]; do sleep 0.1; done
                iscsiadm -m session
            """)
            assert sessions.startswith(f"{self.driver}: ")
            yield
        finally:
            self._linux.run(f"! mountpoint -q {MOUNTPOINT} || umount {MOUNTPOINT}; {node} --logout")


@pytest.fixture(autouse=True)
def no_records(linux):
    linux.take_role("iscsi-initiator")
    linux.run("rm -rf /etc/iscsi/{nodes,send_targets}")


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "image"
    path.write_bytes(b"\xa5" * SIZE)
    return path


@pytest.fixture
def serving(linux, image, link):
    @contextmanager
    def serve(*options):
        options += ("--iqn", NAME, "--allow", link.guest)
        options += ("--device", link.device, "--device", "tcp")
        with Target(image, *options, host=link.host) as target:
            yield Initiator(linux, target.address, link.device)

    return serve


def test_ext4_is_made_and_filled(linux, serving, traffic, image, tmp_path):
    data = random.Random(0).randbytes(SIZE)
    (tmp_path / "data").write_bytes(data)
    with serving() as initiator:
        assert initiator.discover().split() == [f"{initiator.portal},{PORTAL_GROUP}", NAME]
        with initiator.logged_in():
            size = linux.run(f"""
                mkfs.ext4 -q {DISK}
                mount {DISK} {MOUNTPOINT}
                cd {MOUNTPOINT}
                for number in {{1..100}}; do echo $number > small$number; done
                ! dd if={tmp_path}/data of=large bs=1M conv=fsync 2>/scratch/said
                grep -q 'No space left' /scratch/said
                stat -c %s large
                cd /; umount {MOUNTPOINT}; mount -o ro {DISK} {MOUNTPOINT}
                cmp -n $(stat -c %s {MOUNTPOINT}/large) {MOUNTPOINT}/large {tmp_path}/data
            """)
    traffic.check_full_packets()
    assert int(size) > SIZE // 2
    run("e2fsck", "-fn", image)
    (files := tmp_path / "files").mkdir()
    run("debugfs", "-R", f"rdump / {files}", image)
    assert (files / "large").read_bytes() == data[: int(size)]
    assert all((files / f"small{n}").read_text() == f"{n}\n" for n in range(1, 101))


@over(SIW, RXE, TCP)
def test_writes_outlive_a_killed_target(linux, image, link, tmp_path):
    generator = random.Random(1)
    for name in "ab":
        (tmp_path / name).write_bytes(generator.randbytes(MIB))
    load = f"""
        until [ -e /scratch/stop ]; do
            for data in {tmp_path}/{{a,b}}; do
                dd if=$data of={DISK} bs=64k oflag=direct conv=fsync status=none
                dd if={DISK} bs=1M count=1 iflag=direct status=none | cmp - $data
            done
        done
        rm /scratch/stop
    """
    options = "--iqn", NAME, "--allow", link.guest, "--device", link.device
    with (
        Target(image, *options, host=link.host) as target,
        Initiator(linux, target.address, link.device).logged_in(),
        ThreadPoolExecutor() as pool,
    ):
        writing = pool.submit(linux.run, load)
        try:
            crash_repeatedly(target, lambda: image.stat().st_mtime_ns, kills=1)
        finally:
            linux.run("touch /scratch/stop")
        writing.result()
    assert image.read_bytes()[:MIB] == (tmp_path / "b").read_bytes()
    assert [line for line in linux.take_kernel_errors() if not LOST_CONNECTION.search(line)] == []


@over(*RDMA_LINKS)
def test_discovery_needs_no_tcp(linux, image, link):
    options = "--iqn", NAME, "--allow", link.guest, "--device", link.device
    with Target(image, *options, host=link.host) as target:
        assert NAME in Initiator(linux, target.address, link.device).discover().split()


def test_chap_login_and_blkdiscard_with_large_blocks(linux, serving, image, tmp_path):
    (secret_file := tmp_path / "secret").write_text(SECRET)
    secret_file.chmod(0o600)
    chap = "--chap-user", USER, "--chap-secret-file", secret_file
    with serving(*chap, "--block-size", 4096) as initiator:
        with pytest.raises(GuestError) as refused, initiator.logged_in(SECRET[:-1] + "2"):
            pass
        assert refused.value.status == LOGIN_REFUSED
        with initiator.logged_in(SECRET):
            assert linux.run(f"blockdev --getss --getsize64 {DISK}").split() == ["4096", str(SIZE)]
            linux.run(f"blkdiscard --offset {MIB} {DISK}")
    assert image.read_bytes() == b"\xa5" * MIB + bytes(SIZE - MIB)
    assert image.stat().st_blocks * 512 < 2 * MIB

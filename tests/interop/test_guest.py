"""The judge itself: a harness that noticed nothing would pass every other test."""

from dataclasses import replace

import pytest

from tests.interop.links import RDMA_LINKS, RXE, RXE_JUMBO, SIW, TCP
from tests.interop.linux import GuestError
from tests.interop.traffic import Traffic
from tests.support.commands import run_ulps
from tests.support.transports import nfs_url
from tests.support.trees import MIB


def test_rdma_devices_are_up(linux):
    for link in RDMA_LINKS:
        assert "state ACTIVE" in linux.run(f"rdma link show {link.guest_device}/1")


@pytest.mark.parametrize(
    ("named", "used", "complaint"),
    [
        (SIW, [TCP], "nothing went over iwarp"),
        (SIW, [SIW, TCP], "tcp traffic beside iwarp"),
        (TCP, [SIW], "iwarp traffic beside tcp"),
        (RXE, [replace(RXE, device="tcp")], "nothing went over roce"),
        (RXE_JUMBO, [RXE], "nothing went over roce"),
        (replace(RXE, mtu=9000), [RXE], "odd traffic beside roce"),
    ],
    ids=["tcp-for-siw", "tcp-beside-siw", "siw-for-tcp", "tcp-for-rxe", "link", "mtu"],
)
def test_traffic_of_another_kind_is_noticed(linux, named, used, complaint):
    linux.take_role("nfs-server")
    linux.run(f"truncate -s {MIB // 8} /scratch/export/zeros")
    traffic = Traffic(named)
    for link in used:
        run_ulps("cat", nfs_url(link.device, link.guest, "/scratch/export/zeros"))
    with pytest.raises(AssertionError, match=complaint):
        traffic.check()


def test_failure_in_the_middle_of_a_script_is_raised(linux):
    with pytest.raises(GuestError) as raised:
        linux.run("echo before; (exit 3) | cat; echo after")
    assert (raised.value.status, raised.value.output) == (3, "before\n")


def test_script_that_hangs_is_ended(linux):
    with pytest.raises(GuestError, match="exited 124"):
        linux.run("sleep 100", timeout=1)


@pytest.mark.parametrize("record", ["<3>an error", "<6>siw: got TERMINATE"])
def test_kernel_complaint_is_noticed(linux, record):
    linux.run(f"echo '{record}' > /dev/kmsg")
    [complaint] = linux.take_kernel_errors()
    assert complaint.endswith(record[3:])

"""The judge itself: a harness that noticed nothing would pass every other test."""

import pytest

from tests.interop.linux import GuestError


def test_rdma_device_is_up(linux, link):
    assert "state ACTIVE" in linux.run(f"rdma link show {link.guest_device}/1")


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

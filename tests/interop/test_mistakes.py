"""What a user is told when ulps cannot reach Linux over RDMA."""

import socket

import pytest

from tests.interop.links import RXE, SIW
from tests.interop.traffic import ROCE_PORT
from tests.support.commands import Server, run_ulps
from tests.support.transports import nfs_url

EXPORT = "/scratch/export"  # as guest/nfs-server.sh sets it
SECONDS = 20  # a mistake must not be retried as an outage is, for minutes


def complaint(*arguments):
    done = run_ulps(*arguments, check=False, timeout=SECONDS)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    return line


@pytest.fixture(autouse=True)
def nfs_server(linux):
    linux.take_role("nfs-server")


@pytest.fixture
def busy_port(linux):
    with socket.socket(type=socket.SOCK_DGRAM) as other_program:
        other_program.bind((RXE.host, ROCE_PORT))
        yield other_program


@pytest.mark.parametrize(("ours", "theirs"), [(SIW, RXE), (RXE, SIW)], ids=str)
def test_wrong_fabric_suggests_the_right_device(ours, theirs):
    assert f"device={theirs.device}" in complaint("ls", nfs_url(ours.device, theirs.guest, EXPORT))


def test_client_explains_a_busy_port(busy_port):
    url = nfs_url(RXE.device, RXE.guest, EXPORT)
    assert f"UDP {RXE.host}:{ROCE_PORT} is in use" in complaint("ls", url)
    busy_port.close()
    run_ulps("ls", url)


def test_server_warns_of_a_busy_port(busy_port, export):
    with Server(export, "--allow", RXE.guest, "--device", RXE.device, host=RXE.host) as server:
        assert f"UDP {RXE.host}:{ROCE_PORT} is in use" in server.log

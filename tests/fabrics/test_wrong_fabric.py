"""A client of one fabric, at a server of the other."""

import pytest

from tests.support.commands import Server, run_ulps
from tests.support.targets import Target

SECONDS = 15  # Less than any timeout of a client, so that waiting one out fails.


@pytest.mark.parametrize("protocol", ["nfs", "iser"])
@pytest.mark.parametrize(
    ("served", "used", "cause"),
    [
        (["iwarp", "tcp"], "roce", "connection refused"),
        (["roce"], "iwarp", "connection refused"),
        (["tcp", "roce"], "iwarp", "this port serves only tcp, roce"),
    ],
    ids=["iwarp-server", "roce-server", "tcp-and-roce-server"],
)
def test_one_line_suggests_the_right_device(export, protocol, served, used, cause):
    if protocol == "nfs":
        server = Server(export, devices=served)
    else:
        server = Target(export / "image", "--size", "1M", devices=served)
    with server:
        done = run_ulps("ls", server.url(used), check=False, timeout=SECONDS)
    [line] = done.stderr.splitlines()
    [right] = set(served) - {"tcp"}
    assert done.returncode == 1
    assert cause in line
    assert f"use device={right}" in line

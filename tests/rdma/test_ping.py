"""The `ping` command."""

import socket

import pytest

from tests.rdma.pinging import ping_server
from tests.support.commands import PATIENCE, end, run_ulps


@pytest.mark.parametrize(("host", "size"), [("127.0.0.1", 1), ("[::1]", 1_000_003)])
def test_both_ends(host, size):
    with ping_server(f"{host}:0") as (server, address):
        lines = run_ulps("ping", address, "--count", 3, "--size", size).stdout.splitlines()
        assert server.wait(PATIENCE) == 0
        assert server.stdout.read().startswith(f"3 answered for {host}:")
    assert [line.split(" in ")[0] for line in lines[:3]] == [
        f"ping {number}: {size} bytes verified" for number in range(3)
    ]
    assert lines[3].startswith("3 sent over iwarp")


def complaint(*arguments):
    done = run_ulps("ping", *arguments, check=False)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    return line


def test_busy_port_is_one_line_and_sigterm_is_no_failure():
    with ping_server("127.0.0.1:0") as (server, address):
        assert "pick another" in complaint("--listen", address)
        assert end(server) == 0


def test_refused_connection_is_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        line = complaint(f"127.0.0.1:{unheard.getsockname()[1]}")
    assert "connection refused; check that the server is running" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a HOST"),
        (["::1"], "[IPV6]:PORT"),
        (["127.0.0.1:65536"], "HOST:PORT"),
        (["127.0.0.1", "--device", "nope"], "use one of: "),
    ],
)
def test_bad_arguments_are_one_line(arguments, words):
    assert words in complaint(*arguments)

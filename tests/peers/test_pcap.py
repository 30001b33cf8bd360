"""Wireshark reads what `--pcap` and `rdma.capture` write, with no preferences."""

import json
import os
import signal
import socket
import stat
from pathlib import Path

import pytest
import trio

import rdma
from rdma.nurseries import open_background_nursery
from rdma.perf.client import measure
from rdma.perf.server import serve_trials
from rdma.sockets import address_of, connect_tcp, listen_tcp
from tests.commands.running import complaint
from tests.mount.mounts import detach
from tests.support import CHECKOUT
from tests.support.commands import ULPS, Server, run, run_ulps
from tests.support.requirements import require_programs
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS

DATA = bytes(range(256)) * 1200
NFS_READ, NFS_WRITE = "6", "7"
LAYERS = {"iwarp": "iwarp_mpa", "roce": "infiniband", "tcp": "tcp"}
HANDSHAKES = {
    "iwarp": ["iwarp_mpa.req", "iwarp_mpa.rep"],
    "roce": ["infiniband.cm.req", "infiniband.cm.rep", "infiniband.cm.rtu.localcommid"],
    "tcp": ["tcp.connection.syn", "tcp.connection.synack", "tcp.connection.fin"],
}
FAULTS = "_ws.malformed || _ws.expert.severity == error || tcp.analysis.flags"
CHECKSUMS = [f"-o{layer}.check_checksum:TRUE" for layer in ("ip", "tcp", "udp")]


@pytest.fixture(autouse=True)
def _tshark():
    require_programs("tshark")


@pytest.fixture
def plain_ports(network):
    """Wireshark would take a random port that some protocol has registered for that protocol."""
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("50000 54000")


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/data").write_bytes(DATA)
    return tmp_path / "export"


def tshark(path, *options):
    return run("tshark", "-n", "-2", "-r", path, *options).stdout


def decode(path, *fields, options=()):
    """The values of each field, from a capture in which nothing is wrong."""
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert tshark(path, *options, *CHECKSUMS, "-Y", FAULTS) == ""
    output = tshark(path, *options, "-Tjson", *(f"-e{field}" for field in fields))
    frames = [frame["_source"]["layers"] for frame in json.loads(output)]
    assert frames
    return {field: [value for each in frames for value in each.get(field, [])] for field in fields}


def good_crcs(path, *options):
    details = tshark(path, *options, "-V", "-O", "iwarp_mpa")
    assert "Bad CRC32" not in details
    return details.count("Good CRC32")


@pytest.mark.parametrize(
    ("transport", "host"), [("iwarp", "127.0.0.1"), ("roce", "::1"), ("tcp", "::1")]
)
def test_nfs_from_both_ends(plain_ports, export, tmp_path, transport, host):
    captures = [tmp_path / "client.pcap", tmp_path / "server.pcap"]
    options = ["--device", transport, "--no-root-squash", "--pcap", captures[1]]
    with Server(export, *options, host=host) as server:
        urls = [server.url(transport, name, version=3) for name in ("data", "copy")]
        run_ulps("cp", *urls, "--pcap", captures[0])
    assert (export / "copy").read_bytes() == DATA
    for path in captures:
        found = decode(
            path, "frame.protocols", "nfs.procedure_v3", "nfs.count3", *HANDSHAKES[transport]
        )
        assert all(found.values())
        assert set(found["nfs.procedure_v3"]) >= {NFS_READ, NFS_WRITE}
        assert str(len(DATA)) in found["nfs.count3"]
        layers = {"ipv6" if ":" in host else "ip", LAYERS[transport], "nfs"}
        assert any(layers <= set(stack.split(":")) for stack in found["frame.protocols"])
        assert (tshark(path, "-Y", "rpcordma") != "") == (transport != "tcp")
        if transport == "iwarp":
            assert good_crcs(path) > 10


@pytest.mark.parametrize(
    ("transport", "layer", "options"),
    [
        ("tcp", "tcp", []),
        ("roce", "iser", []),
        ("iwarp", "iser_iwarp", [f"-Xlua_script:{CHECKOUT}/docs/iser-iwarp.lua"]),
    ],
)
def test_disks_from_both_ends(plain_ports, export, tmp_path, transport, layer, options):
    captures = [tmp_path / "client.pcap", tmp_path / "server.pcap"]
    target = Target(export / "data", "--device", transport, "--pcap", captures[1])
    target.port = 3260
    with target:
        done = run_ulps("--pcap", captures[0], "cat", target.url(transport), text=False)
    assert done.stdout == DATA
    for path in captures:
        found = decode(path, "frame.protocols", "iscsi.opcode", "iscsi.keyvalue", options=options)
        assert any(f":{layer}:iscsi" in stack for stack in found["frame.protocols"])
        assert f"TargetName={target.iqn}" in found["iscsi.keyvalue"]
        # SCSI command, login and logout, and the responses to the last two (RFC 7143, 11.2.1.2)
        assert {int(code, 0) for code in found["iscsi.opcode"]} >= {0x01, 0x03, 0x06, 0x23, 0x26}


def test_background_mount_keeps_a_relative_path(plain_ports, export, tmp_path):
    (tmp_path / "mounted").mkdir()
    with Server(export, "--no-root-squash") as server:
        try:
            run_ulps("mount", server.url("iwarp+4.2"), "mounted", "--pcap", "m.pcap", cwd=tmp_path)
            assert run("cat", tmp_path / "mounted/data", text=False).stdout == DATA
            (tmp_path / "m.pcap").rename(tmp_path / "kept.pcap")
            found = decode(tmp_path / "kept.pcap", "nfs.opcode")
        finally:
            detach(tmp_path / "mounted")
    assert "25" in found["nfs.opcode"]  # READ


def test_capture_is_whole_after_an_error_and_after_sigkill(plain_ports, export, tmp_path):
    captures = [tmp_path / "client.pcap", tmp_path / "server.pcap"]
    with Server(export, "--pcap", captures[1]) as server:
        complaint(
            run_ulps("cat", server.url("tcp+3", "absent"), "--pcap", captures[0], check=False)
        )
        assert server.stop(signal.SIGKILL) == -signal.SIGKILL
    for path in captures:
        assert "2" in decode(path, "nfs.status")["nfs.status"]  # NFS3ERR_NOENT


async def send_three(device_name, **options):
    async with (
        rdma.open_device(device_name, **options) as device,
        open_background_nursery() as nursery,
    ):
        listener = await rdma.listen(device, "127.0.0.1", 0)
        nursery.start_soon(serve_trials, listener)
        await measure(device, *listener.address, "send", size=1000, depth=1, count=3)


@pytest.mark.parametrize("markers", [False, True])
def test_api_shows_traffic_within_the_process_once(tmp_path, markers):
    path = tmp_path / "own.pcap"
    with rdma.capture(path):
        trio.run(lambda: send_three("iwarp", markers=markers, peer_to_peer=False))
    # This network's random ports may be registered to other protocols.
    assert good_crcs(path, "-otcp.try_heuristic_first:TRUE") == 6


async def test_api_records_only_its_block(tmp_path):
    path = tmp_path / "own.pcap"
    path.touch(0o644)
    await send_three("roce")
    with rdma.capture(path):
        await send_three("roce")
    await send_three("roce")
    # Wireshark's test for RPC-over-RDMA reads past the end of a one-byte Send.
    found = decode(path, HANDSHAKES["roce"][-1], options=["--disable-protocol", "rpcordma"])
    assert len(found[HANDSHAKES["roce"][-1]]) == 1


async def test_sockets_are_plain_outside_the_block(tmp_path):
    with listen_tcp(rdma.Address("127.0.0.1", 0)) as listening:
        address = address_of(listening.getsockname())
        with rdma.capture(tmp_path / "own.pcap"), await connect_tcp(address) as inside:
            assert type(inside) is not socket.socket
        with await connect_tcp(address) as outside:
            assert type(outside) is socket.socket


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_full_disk_ends_only_the_capture(export, tmp_path, transport):
    path = tmp_path / "short.pcap"
    with Server(export, "--device", transport) as server:
        command = [ULPS, "cat", server.url(transport, "data"), "--pcap", path]
        done = run("prlimit", "--fsize=100000", *command, text=False)
    assert done.stdout == DATA
    [line] = done.stderr.decode().splitlines()
    assert line.endswith("ends here: File too large; the traffic goes on")
    assert len(tshark(path).splitlines()) > 10  # it fails on a file cut inside a packet


def test_earlier_capture_is_replaced_and_no_other_file(export, tmp_path):
    with rdma.capture(tmp_path / "again.pcap"):
        trio.run(send_three, "iwarp")
    with rdma.capture(tmp_path / "again.pcap"):
        pass
    assert tshark(tmp_path / "again.pcap") == ""
    line = complaint(run_ulps("ls", "nfs://127.0.0.1:0/", "--pcap", export / "data", check=False))
    assert "is not an earlier capture; choose another file" in line
    assert (export / "data").read_bytes() == DATA


def test_capture_in_progress_is_left_alone(tmp_path):
    path = tmp_path / "busy.pcap"
    with rdma.capture(path):
        trio.run(send_three, "iwarp")
        recorded = path.read_bytes()
        with pytest.raises(OSError, match="another program is using it"), rdma.capture(path):
            pass
    assert path.read_bytes() == recorded


def test_file_of_another_user_is_refused(tmp_path, monkeypatch):
    (tmp_path / "theirs").touch()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"), rdma.capture(tmp_path / "theirs"):
        pass


@pytest.mark.parametrize("words", [["--no-such-option"], ["--pcap", "b"]])
def test_wrong_usage_makes_no_capture(tmp_path, words):
    done = run_ulps("--pcap", "a", "ls", "nfs://127.0.0.1:0/", *words, cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["absent/file", ".", "unread", "null", ""])
def test_bad_path_is_one_line(tmp_path, name):
    os.mkfifo(tmp_path / "unread")
    (tmp_path / "null").symlink_to(os.devnull)
    done = run_ulps("ls", "nfs://127.0.0.1:0/", "--pcap", name, cwd=tmp_path, check=False)
    assert f"cannot capture to {name!r}: " in complaint(done)

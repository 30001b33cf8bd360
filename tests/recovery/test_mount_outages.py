"""Mounts of files and of disks, while their server is away."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.mount.mounts import mount_table_entry, mounted, opened, paused
from tests.recovery.crashes import crashed
from tests.support.commands import PATIENCE, ULPS, Server, background, end, wait_until
from tests.support.requirements import require_fuse
from tests.support.targets import Target

DATA = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def fuse():
    require_fuse()


@pytest.fixture(params=["files", "disk"])
def source(request, export):
    """A server and a URL, whose mount shows `DATA` as the file `disk`."""
    (export / "disk").write_bytes(DATA)
    is_disk = request.param == "disk"
    with Target(export / "disk") if is_disk else Server(export, "--no-root-squash") as server:
        yield server, server.url("iwarp")


@contextmanager
def shell(script, path):
    """Has the file open as descriptor 3, and runs `script` once it is given a line."""
    command = ["sh", "-c", f'exec 3<>"$0"; echo; read _; {script}', path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    try:
        assert process.stdout.readline() == b"\n"
        yield process
    finally:
        process.kill()
        process.stdin.close()
        process.stdout.close()


def run_until_blocked(process):
    process.stdin.write(b"\n")
    wchan = Path(f"/proc/{process.pid}/wchan")
    waits = ("request_wait_answer", "fuse")
    wait_until(lambda: any(word in wchan.read_text() for word in waits), "the caller to wait")


def test_hard_mount_frees_the_killed_resumes_the_rest_and_stops(source, tmp_path):
    server, url = source
    with mounted(url, tmp_path / "mnt", "soft", "hard", "timeo=20") as mount:
        path = mount.path / "disk"
        # Direct, as a cached read would keep its pages locked against the writer.
        with (
            shell("exec dd iflag=direct bs=64k status=none <&3", path) as patient,
            shell("exec dd iflag=direct bs=4096 status=none <&3", path) as reader,
            shell("exec dd if=/dev/zero bs=1 count=1 conv=fsync status=none >&3", path) as writer,
        ):
            with crashed(server):
                for process in (patient, reader, writer):
                    run_until_blocked(process)
                for process, how in ((reader, signal.SIGTERM), (writer, signal.SIGKILL)):
                    process.send_signal(how)
                    assert process.wait(PATIENCE) == -how
                assert patient.poll() is None
            assert patient.stdout.readall() == DATA
            assert patient.wait(PATIENCE) == 0
        assert path.read_bytes() == DATA  # whose first byte is the zero that was written

        with shell("exec dd iflag=direct bs=4096 status=none <&3", path) as reader:
            server.kill()
            run_until_blocked(reader)
            end(mount.process)
            assert reader.wait(PATIENCE) == 1
        assert mount_table_entry(mount.path) is None
        assert os.listdir(mount.path) == []


def test_soft_mount_fails_a_read_and_recovers(source, tmp_path):
    server, url = source
    with (
        mounted(url, tmp_path / "mnt", "soft", "timeo=10", "retrans=1") as mount,
        opened(mount.path / "disk", os.O_RDONLY | os.O_DIRECT) as file,
    ):
        with paused(server), pytest.raises(TimeoutError):
            os.read(file, 10)
        assert os.read(file, 10) == DATA[:10]


def test_ctrl_c_ends_a_wait_for_a_name(server, tmp_path):
    with mounted(server.url("tcp"), tmp_path / "mnt") as mount:
        with paused(server), shell(f"exec mkdir {mount.path}/d", os.devnull) as caller:
            run_until_blocked(caller)
            caller.send_signal(signal.SIGINT)
            assert caller.wait(PATIENCE) == -signal.SIGINT
        (mount.path / "d").mkdir()


@pytest.mark.parametrize(
    ("url", "options", "how"),
    [
        ("nfs://{}/", ["--foreground"], signal.SIGINT),
        ("nfs+rdma://{}/?device=iwarp", [], signal.SIGHUP),
        ("iscsi://{}/iqn.2026-12.test:disk/0", [], signal.SIGTERM),
    ],
)
def test_interrupted_mount_leaves_nothing(tmp_path, url, options, how):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = url.format(f"127.0.0.1:{silent.getsockname()[1]}")
        with (
            background(ULPS, "mount", url, tmp_path, *options) as caller,
            silent.accept()[0] as connection,
            suppress(ConnectionResetError),
        ):
            assert end(caller, how) != 0
            connection.settimeout(10)
            while connection.recv(4096):  # until the mount's process has gone
                pass
    assert mount_table_entry(tmp_path) is None

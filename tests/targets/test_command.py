"""`ulps serve`, in a process of its own."""

import signal
import socket
import subprocess

import pytest
import trio

from tests.support.commands import ULPS, Server, background, run, run_ulps
from tests.support.namespaces import ip, private_network
from tests.support.requirements import require_programs, require_root
from tests.support.users import ORDINARY_UID
from ulps.nfs.errors import Status
from ulps.nfs.model import NewAttributes
from ulps.rpc.credentials import Credentials

from .helpers import ME, connect, create, mode_of, put, refused, walk, write


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
async def test_signal_stops_it_quietly_with_clients_connected(export, how, transport):
    with Server(export, "--no-root-squash") as server:
        assert server.urls == [
            f"nfs+rdma://{server.address}/",
            f"nfs+rdma://{server.address}/?device=roce",
            f"nfs://{server.address}/",
        ]
        async with connect(server.address, transport) as client:
            await write(client, (await create(client, b"file")).handle, b"uncommitted")
            assert await trio.to_thread.run_sync(server.stop, how) == 0
        assert server.log == ""
    assert (export / "file").read_bytes() == b"uncommitted"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{export}/missing", ["missing", "No such file", "existing directory"]),
        ("{export} --listen 127.0.0.1:{busy}", ["in use", "pick another"]),
        ("{export} --listen 127.0.0.1:65536", ["HOST:PORT"]),
        ("{export} --listen ::1", ["[::1]:2049"]),
        ("{export} --allow 10.0.0.0/33", ["10.0.0.0/33", "such as"]),
        ("{export} --allow 10.0.0.7/8", ["10.0.0.0/8 for the network"]),
        ("{export} --device floppy", ["floppy", "iwarp", "tcp"]),
        ("{export} --state-dir {export}/state", ["inside the export", "--state-dir"]),
    ],
)
def test_failure_is_one_line_with_a_remedy(export, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        places = {"export": export, "busy": busy.getsockname()[1]}
        arguments = [word.format(**places) for word in arguments.split()]
        done = run_ulps("serve", *arguments, "--listen", "127.0.0.1:0", check=False)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert all(word in line for word in words), line


@pytest.fixture
def own_network():
    require_root()
    require_programs("ip")
    with private_network():
        yield


def urls_of(*arguments):
    with background(ULPS, "serve", *arguments, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line == "ready\n":
                return
            yield line.strip()


def test_default_is_loopback_on_both_usual_ports(export, own_network):
    assert list(urls_of(export)) == [
        "nfs+rdma://127.0.0.1:20049/",
        "nfs+rdma://127.0.0.1:2049/",
        "nfs://127.0.0.1:2049/",
        "nfs://127.0.0.1:20049/",
    ]


def test_wildcard_needs_a_rule_and_prints_the_addresses_that_work(export, own_network):
    ip("address", "add", "192.0.2.1/32", "dev", "lo")
    done = run_ulps("serve", export, "--listen", "0.0.0.0:7000", check=False)
    assert done.returncode == 1
    assert "--allow" in done.stderr
    put(export / "file", mode=0o644)
    with Server(export, "--allow", "192.0.2.0/24", host="0.0.0.0") as server:
        assert server.address == f"192.0.2.1:{server.port}"
        assert [run_ulps("ls", url).stdout.split() for url in server.urls] == [["file"]] * 3


async def test_ordinary_users_server_keeps_handles_across_renames_and_restarts(export, transport):
    put(export / "parent/directory/file", b"old")
    with Server(export, ordinary_user=True) as server:
        async with connect(server.address, transport) as client:
            directory = await walk(client, "parent/directory")
            file = await walk(client, "parent/directory/file")
            await client.rename(ME, client.root, b"parent", client.root, b"renamed")
            await trio.to_thread.run_sync(server.kill)
            (export / "renamed").rename(export / "again")
            await trio.to_thread.run_sync(server.start)
            await write(client, file, b"new")
            assert (await client.lookup(ME, directory, b"file")).handle == file
            path = export / "again/directory/file"
            assert path.read_bytes() == b"new"
            path.unlink()
            put(path, b"another", 0o666)
            with refused(Status.STALE):
                await write(client, file, b"bad")
    assert path.read_bytes() == b"another"


@pytest.mark.parametrize("mode", [0o444, 0])
async def test_ordinary_users_server_writes_its_own_read_only_files(export, mode):
    anybody = Credentials(4321, 4321)
    with Server(export, ordinary_user=True) as server:
        async with connect(server.address) as client:
            file, made = await create(client, b"object", anybody, mode=mode)
            assert made.uid == ORDINARY_UID
            await write(client, file, b"first", anybody)
            await trio.to_thread.run_sync(server.restart)  # So that it must open the file again.
            await client.setattr(anybody, file, NewAttributes(mtime_ns=1))
            await client.commit(anybody, file)
            written = await write(client, file, b" second!", anybody, offset=5)
            await client.setattr(anybody, file, NewAttributes(size=12))
            assert await client.read(anybody, file, 0, 99) == (b"first second", True)
            with refused(Status.PERM):
                await client.setattr(ME, file, NewAttributes(uid=0))
    assert written.change.after.mode == mode_of(export / "object") == mode


async def test_ordinary_users_server_can_undo_closing_its_export(export):
    with Server(export, ordinary_user=True) as server:
        async with connect(server.address) as client:
            for mode in (0, 0o755):
                await client.setattr(ME, client.root, NewAttributes(mode=mode))
                assert mode_of(export) == mode


def test_root_that_cannot_squash_refuses_to_serve(export):
    require_root()
    require_programs("setpriv")
    command = ["setpriv", "--bounding-set=-setuid", ULPS, "serve", export]
    done = run(*command, "--listen", "127.0.0.1:0", check=False)
    assert done.returncode == 1
    assert "CAP_SETUID" in done.stderr


async def test_root_of_a_user_namespace_acts_as_itself(export):
    require_root()
    require_programs("unshare")
    with Server(export, ulps=("unshare", "--map-root-user", ULPS)) as server:
        async with connect(server.address) as client:
            assert (await create(client, b"file", Credentials(5, 5))).attributes.uid == 0


async def test_more_files_than_descriptors(anywhere):
    require_programs("prlimit")
    with Server(anywhere, "--no-root-squash", ulps=("prlimit", "--nofile=64", ULPS)) as server:
        async with connect(server.address, "iwarp") as client:
            files = [(await create(client, b"%d" % n)).handle for n in range(200)]

            async def use(file):
                await write(client, file, file)
                assert await client.read(ME, file, 0, 99) == (file, True)

            async with trio.open_nursery() as nursery:
                for file in files:
                    nursery.start_soon(use, file)
        assert server.log == ""

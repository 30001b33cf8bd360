"""SIGHUP, and the daemon's life."""

import errno
import os
import socket

import pytest

import ulps
from tests.daemon.tables import MEMORY, A, B, export, image, target
from tests.support.commands import run_ulps
from tests.support.namespaces import private_network
from tests.support.requirements import require_root
from tests.support.transports import RDMA_TRANSPORTS, TRANSPORTS, disk_url, nfs_url
from ulps.targets.disks.image import open_image


def fails_with(number):
    return pytest.raises(OSError, match=rf"Errno {number}\b")


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@pytest.fixture(autouse=True)
def _directories(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)


def test_check_leaves_a_running_daemon_alone_and_sigterm_stops_it(start_daemon):
    daemon = start_daemon(target(A, image("a", "number = 7")) + export("one"))
    assert [url.split("/", 3)[3] for url in daemon.urls] == [
        path + query for path in (f"{A}/7", "one") for query in ("", "?device=roce", "")
    ]
    assert run_ulps("daemon", "--config", daemon.path, "--check").stdout == "ok\n"
    assert "in use" in run_ulps("daemon", "--config", daemon.path, check=False).stderr
    assert daemon.stop() == 0
    assert daemon.notification() == {"STOPPING": "1"}


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_connections_outlive_changes_and_even_their_listener(start_daemon, transport):
    daemon = start_daemon(target(A) + export("one"))
    async with (
        ulps.open_disk(daemon.disk(transport, A), timeout=5) as disk,
        ulps.open_filesystem(daemon.export(transport, "one"), timeout=5) as files,
    ):
        await disk.pwrite(b"kept", 0)
        tables = target(A, MEMORY, image("a")) + target(B) + export("one") + export("two")
        # With the old addresses closed, a client that was dropped could not come back.
        moved = {"iscsi": f'listen = "127.0.0.2:{daemon.port}"', "nfs": 'listen = "127.0.0.2:0"'}
        assert daemon.reload(tables, **moved) == "reloaded"
        assert not listens(daemon.port)
        assert await disk.pread(4, 0) == b"kept"
        await files.write_bytes("new", b"data")
    for name, lun in ((A, 1), (B, 0)):
        async with ulps.open_disk(
            disk_url(transport, f"127.0.0.2:{daemon.port}", name, lun)
        ) as new:
            assert new.size == 1 << 20


async def test_a_grown_image_is_served_and_a_shrunk_one_refused(start_daemon, tmp_path):
    tables = target(A, image("a"))
    daemon = start_daemon(tables)
    async with ulps.open_disk(daemon.disk("tcp", A)) as disk:
        os.truncate(tmp_path / "a", 2 << 20)
        assert daemon.reload(tables) == "reloaded"
        await disk.pread(512, 0)  # Meets the unit attention.
        assert disk.size == 2 << 20
    os.truncate(tmp_path / "a", 1 << 20)
    assert "cannot shrink" in daemon.reload(tables)
    (tmp_path / "a").unlink()
    assert "no longer the file that is served" in daemon.reload(tables)


def test_a_lun_is_not_swapped_under_its_initiators(start_daemon):
    daemon = start_daemon(target(A, image("a"), image("b")))
    assert "LUN 0 would become another disk" in daemon.reload(target(A, image("b")))
    assert "block_size cannot change" in daemon.reload(target(A, image("a", "block_size = 4096")))
    assert daemon.reload(target(A, image("b", "number = 1"))) == "reloaded"
    assert daemon.reload(target(A, image("b"))) == "reloaded"


async def test_a_session_ends_when_the_rules_no_longer_admit_it(start_daemon):
    daemon = start_daemon(target(A))
    async with ulps.open_disk(daemon.disk("iwarp", A), timeout=2) as disk:
        assert daemon.reload(target(A, keys=f'initiators = "{B}"')) == "reloaded"
        with pytest.raises(OSError, match="access is denied"):
            await disk.pread(512, 0)


async def test_a_lun_becomes_writable_then_read_only_then_free(start_daemon, tmp_path):
    read_only, writable = target(A, image("a", "read_only = true")), target(A, image("a"))
    daemon = start_daemon(read_only)
    other_reader = open_image(tmp_path / "a", read_only=True)
    assert "in use" in daemon.reload(writable)
    await other_reader.aclose()
    with fails_with(errno.EBUSY):
        open_image(tmp_path / "a")
    assert daemon.reload(writable) == "reloaded"
    async with ulps.open_disk(daemon.disk("tcp", A)) as disk:
        await disk.pwrite(b"yes", 0)
        assert daemon.reload(read_only) == "reloaded"
        with fails_with(errno.EROFS):
            await disk.pwrite(b"no!", 0)
    assert daemon.reload(target(B)) == "reloaded"
    await open_image(tmp_path / "a").aclose()
    assert (tmp_path / "a").read_bytes()[:3] == b"yes"


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_narrowed_rules_reach_live_nfs_connections(start_daemon, transport):
    daemon = start_daemon(export("one") + export("two"))
    async with ulps.open_filesystem(daemon.export(transport, "one")) as files:
        await files.write_bytes("a", b"data")
        for tables, number in (
            (export("one", 'allow = "127.0.0.1"\nread_only = true', ""), errno.EROFS),
            (export("one", 'allow = "192.0.2.0/24"'), errno.EACCES),
            (export("two"), errno.ESTALE),
        ):
            assert daemon.reload(tables) == "reloaded"
            with fails_with(number):
                await files.mkdir("refused")
        assert daemon.reload(export("one")) == "reloaded"
        assert await files.read_bytes("a") == b"data"


async def test_a_failed_reload_changes_nothing(start_daemon, tmp_path):
    daemon = start_daemon(target(A, image("a")) + export("one"))
    assert "kept the old configuration" in daemon.reload("not toml")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status = daemon.reload(
            target(B, image("b")) + export("two"),
            iscsi=f'listen = "127.0.0.2:{daemon.port}"',
            nfs=f'listen = "127.0.0.1:{taken.getsockname()[1]}"',
        )
    assert "nfs.listen: " in status
    assert status in daemon.log
    await open_image(tmp_path / "b").aclose()
    socket.create_server(("127.0.0.2", daemon.port)).close()
    async with ulps.open_disk(daemon.disk("iwarp", A), timeout=5) as disk:
        await disk.pwrite(b"still", 0)
    async with ulps.open_filesystem(daemon.export("iwarp", "one")) as files:
        assert await files.listdir() == []


@pytest.mark.parametrize("transport", RDMA_TRANSPORTS)
async def test_a_transport_is_added_on_the_same_port(start_daemon, transport):
    daemon = start_daemon(export("one"), nfs='listen = "127.0.0.1:0"\ndevice = "tcp"')
    assert daemon.reload(export("one")) == "reloaded"
    async with ulps.open_filesystem(nfs_url(transport, daemon.address, "one")) as files:
        assert await files.listdir() == []


def test_a_listener_widens_on_its_port_or_comes_back(start_daemon):
    require_root()
    tables = target(A, keys='allow = "127.0.0.0/8"') + export("one")
    narrow, wide = 'listen = "127.0.0.1"', 'listen = "0.0.0.0"'
    with private_network(), socket.create_server(("127.0.0.1", 2049)):
        daemon = start_daemon(tables, iscsi=narrow)
        assert "nfs.listen: " in daemon.reload(tables, iscsi=wide, nfs=narrow)
        assert (listens(3260), listens(3260, "127.0.0.2")) == (True, False)
        assert A in run_ulps("discover", "127.0.0.1").stdout
        assert daemon.reload(tables, iscsi=wide) == "reloaded"
        assert A in run_ulps("discover", "127.0.0.2").stdout


@pytest.mark.parametrize("before", ["read_only = true", ""])
async def test_a_fenced_initiator_stays_fenced_when_a_lun_changes(start_daemon, before):
    register, reserve = (bytes.fromhex(f"5f{what}0000 00000018 00") for what in ("0000", "0101"))
    key, nothing = (7).to_bytes(8), bytes(8)
    daemon = start_daemon(target(A, image("a", before)))
    url = daemon.disk("tcp", A)
    async with ulps.open_disk(url) as holder, ulps.open_disk(url) as fenced:
        await holder.command(register, nothing + key + nothing)
        await holder.command(reserve, key + nothing + nothing)
        assert daemon.reload(target(A, image("a", "block_size = 512"))) == "reloaded"
        with pytest.raises(OSError, match="has reserved the disk"):
            await fenced.command(bytes.fromhex("0a0000000100"), bytes(512))
        await holder.pwrite(b"mine", 0)
        assert await fenced.pread(4, 0) == b"mine"


async def test_no_write_lands_on_a_disk_that_took_our_lun_in_a_live_session(start_daemon, tmp_path):
    daemon = start_daemon(target(A, image("a")))
    async with ulps.open_disk(daemon.disk("tcp", A)) as disk:
        assert daemon.reload(target(A, image("b", "number = 1"))) == "reloaded"
        assert daemon.reload(target(A, image("b"))) == "reloaded"
        for _ in range(2):
            with fails_with(errno.ESTALE):
                await disk.command(bytes.fromhex("0a0000000100"), b"x" * 512)
    assert (tmp_path / "b").read_bytes()[:512] == bytes(512)

"""Several users on one mount."""

import os
import stat
from contextlib import contextmanager

import pytest

from tests.mount.mounts import mounted, opened
from tests.support.commands import Server
from tests.support.requirements import require_root
from tests.support.routes import rdma_routes
from tests.support.users import NOBODY

ALICE, BOB, STAFF = 1001, 1002, 2000

pytestmark = rdma_routes


@pytest.fixture(autouse=True)
def root():
    require_root()


@contextmanager
def acting_as(uid, *groups):
    before = os.getgroups()
    os.setgroups(groups)
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(before)


@pytest.fixture
def shared(export, mount_point, monkeypatch, route):
    """The working directory is a mount for all users, of an export that squashes root."""
    export.chmod(0o1777)
    with Server(export) as server, mounted(server.url(route), mount_point, "allow_other"):
        monkeypatch.chdir(mount_point)
        yield
        monkeypatch.undo()


def put(path, mode, uid, gid):
    path.write_text("secret")
    os.chown(path, uid, gid)
    path.chmod(mode)


def read(name):
    with open(name) as file:
        return file.read()


def test_calls_carry_the_callers_identity(shared, export):
    put(export / "staff", 0o660, BOB, STAFF)
    with acting_as(ALICE):
        os.mkdir("mine")
        with pytest.raises(PermissionError):
            read("staff")
    assert (export / "mine").stat()[4:6] == (ALICE, ALICE)
    with acting_as(ALICE, STAFF):
        f = os.open("staff", os.O_RDWR)
        os.utime("staff")
        with pytest.raises(PermissionError):
            os.utime("staff", (1, 1))
    with acting_as(NOBODY):  # the descriptor keeps its opener's rights
        assert os.read(f, 10) == b"secret"
        os.write(f, b" plan")
        os.close(f)
    assert (export / "staff").read_text() == "secret plan"


@pytest.mark.parametrize("other", [BOB, 0], ids=["user", "squashed root"])
def test_caches_show_nothing_that_the_server_denies(shared, export, other):
    (export / "private/inner").mkdir(parents=True)
    os.chown(export / "private", ALICE, ALICE)
    (export / "private").chmod(0o700)
    put(export / "private/inner/open", 0o644, ALICE, ALICE)
    put(export / "closed", 0o600, ALICE, ALICE)
    for look, name in [
        (os.listdir, "private"),
        (os.stat, "private/inner"),
        (read, "private/inner/open"),
        (read, "closed"),
    ]:
        with acting_as(ALICE):
            assert look(name)
        with acting_as(other), pytest.raises(PermissionError):
            look(name)


def test_fifo_keeps_its_mode(shared):
    with acting_as(ALICE):
        os.mkfifo("fifo", 0o600)
    with acting_as(BOB), pytest.raises(PermissionError):
        os.open("fifo", os.O_RDWR)


def test_directory_that_may_be_read_but_not_searched(shared, export):
    (export / "d").mkdir(0o744)
    (export / "d/f").touch()
    with acting_as(ALICE):
        assert os.listdir("d") == ["f"]
        with pytest.raises(PermissionError):
            os.stat("d/f")


def test_write_by_another_user_clears_set_id(shared, export):
    put(export / "tool", 0o4777, ALICE, ALICE)
    with acting_as(BOB), opened("tool", os.O_WRONLY) as f:
        os.write(f, b"S")
    assert stat.S_IMODE(os.stat("tool").st_mode) == 0o777
    assert (export / "tool").read_text() == "Secret"


@pytest.mark.parametrize("ordinary_server", [True, False])
def test_read_only_file_is_written_through_its_descriptor(
    export, mount_point, monkeypatch, ordinary_server, route
):
    export.chmod(0o777)
    with (
        Server(export, ordinary_user=ordinary_server) as server,
        mounted(server.url(route), mount_point, "allow_other"),
        monkeypatch.context() as patch,
    ):
        patch.chdir(mount_point)
        with acting_as(NOBODY):
            with opened("object", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o444) as f:
                os.write(f, b"packed twice")
                os.ftruncate(f, 6)
            with pytest.raises(PermissionError):
                os.open("object", os.O_WRONLY)
    assert (export / "object").read_text() == "packed"
    assert stat.S_IMODE((export / "object").stat().st_mode) == 0o444

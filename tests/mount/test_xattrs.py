"""Extended attributes through a mount."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.api.servers import raises_errno
from tests.mount.mounts import mounted, opened, paused
from tests.support.routes import only_version


def test_user_attributes_reach_the_server_on_version_4_2_only(views):
    ours, theirs = views.first / "f", views.second / "f"
    ours.touch()
    if views.version != "4.2":
        with raises_errno(errno.EOPNOTSUPP):
            os.setxattr(ours, "user.colour", b"red")
        return
    os.setxattr(ours, "user.colour", b"red")
    os.setxattr(ours, "user.empty", b"")
    assert os.getxattr(views.local / "f", "user.colour") == b"red"
    assert sorted(os.listxattr(theirs)) == ["user.colour", "user.empty"]
    with pytest.raises(FileExistsError):
        os.setxattr(theirs, "user.colour", b"blue", os.XATTR_CREATE)
    os.setxattr(theirs, "user.colour", b"green", os.XATTR_REPLACE)
    assert os.getxattr(ours, "user.colour") == b"green"
    shutil.copy2(ours, views.first / "copy")
    assert os.getxattr(views.local / "copy", "user.empty") == b""
    os.removexattr(theirs, "user.colour")
    for call in (os.getxattr, os.removexattr):
        with raises_errno(errno.ENODATA):
            call(ours, "user.colour")


def test_other_namespaces_need_no_server(server, mount_point, route):
    with (
        mounted(server.url(route), mount_point, "timeout=5"),
        opened(mount_point / "f", os.O_WRONLY | os.O_CREAT) as f,
        paused(server),
    ):
        for name in ("security.capability", "security.selinux", "system.posix_acl_access"):
            # Once it knows that a mount has no attributes, the kernel says that ACLs are absent.
            with pytest.raises(OSError, match=r"not supported|No data"):
                os.getxattr(f, name)
        assert os.write(f, b"not held up") == 11


def reads_by(process):
    """The mount reads each of the kernel's requests with one system call."""
    return int(Path(f"/proc/{process.pid}/io").read_text().partition("syscr:")[2].split()[0])


@only_version("4.2")
def test_a_write_is_one_request(server, mount_point, route):
    with (
        mounted(server.url(route), mount_point) as mount,
        opened(mount_point / "f", os.O_WRONLY | os.O_CREAT) as f,
        paused(server),
    ):
        before = reads_by(mount.process)
        for _ in range(500):
            os.write(f, b"x")
        assert 500 <= reads_by(mount.process) - before < 750


@pytest.mark.parametrize(("options", "has_them"), [("", True), ("version=4.1", False)])
def test_version_is_negotiated_unless_an_option_pins_it(server, mount_point, options, has_them):
    os.setxattr(server.directory, "user.colour", b"red")
    with mounted(server.url(), mount_point, options):
        if has_them:
            assert os.listxattr(mount_point) == ["user.colour"]
        else:
            with raises_errno(errno.EOPNOTSUPP):
                os.listxattr(mount_point)

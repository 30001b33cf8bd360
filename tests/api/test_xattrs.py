"""Extended attributes behave as they do in `os`."""

import errno
import os

import pytest

import ulps
from tests.api.servers import raises_errno
from tests.support.routes import only_version

STEPS = [
    ("listxattr",),
    ("getxattr", "user.a"),
    ("removexattr", "user.a"),
    ("setxattr", "user.a", b"x", os.XATTR_REPLACE),
    ("setxattr", "user.a", b"\0first", os.XATTR_CREATE),
    ("setxattr", "user.a", b"x", os.XATTR_CREATE),
    ("getxattr", b"user.a"),
    ("setxattr", "user.a", bytearray(range(256)) * 10, os.XATTR_REPLACE),
    ("getxattr", "user.a"),
    ("setxattr", "user.é.user.", b""),
    ("getxattr", "user.é.user."),
    ("setxattr", "user." + "n" * 250, b"longest"),
    ("setxattr", "user." + "n" * 251, b"x"),
    ("setxattr", "", b"x"),
    ("setxattr", "user.a", bytes(65537)),
    ("setxattr", "user.a", b"x", 4),
    ("setxattr", "colour", b"x"),
    ("listxattr",),
    ("removexattr", "user.a"),
    ("listxattr",),
]


def contents(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


@only_version("4.2")
@pytest.mark.parametrize(
    ("name", "follow"), [("f", True), ("d", True), ("link", True), ("link", False)]
)
async def test_calls_match_os(served, tmp_path, name, follow):
    for top in (tmp_path, served.path):
        (top / "f").touch()
        (top / "d").mkdir()
        (top / "link").symlink_to("f")
    async with ulps.open_filesystem(served.url) as fs:
        for call, *arguments in STEPS:
            try:
                expected = getattr(os, call)(tmp_path / name, *arguments, follow_symlinks=follow)
            except OSError as error:
                expected = error.errno
            try:
                actual = await getattr(fs, call)(name, *arguments, follow_symlinks=follow)
            except OSError as error:
                actual = error.errno
            if isinstance(actual, list):
                actual, expected = sorted(actual), sorted(expected)
            assert actual == expected, (call, arguments)
    for kept in "fd":
        assert contents(served.path / kept) == contents(tmp_path / kept)


@pytest.mark.parametrize("route", ["iwarp+3", "roce+4.1"])
async def test_older_versions_say_that_they_have_none(served):
    async with ulps.open_filesystem(served.url) as fs:
        for call in (fs.listxattr(), fs.getxattr(".", "user.a"), fs.setxattr(".", "user.a", b"")):
            with raises_errno(errno.EOPNOTSUPP) as caught:
                await call
            assert "need NFS version 4.2" in caught.value.strerror

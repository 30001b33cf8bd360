"""Shorthand for the calls that a `FileTree` and a `Client` have in common."""

import os
from contextlib import contextmanager
from dataclasses import replace

import pytest

from ulps.nfs.client import Source
from ulps.nfs.connect import open_client
from ulps.nfs.errors import status_of
from ulps.nfs.model import CreateMode, NewAttributes, Stability
from ulps.rpc.credentials import Credentials

ME = Credentials.of_this_process()


@contextmanager
def refused(status):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        yield
    assert status_of(caught.value) == status, caught.value


def connect(address, transport="tcp"):
    host, _, port = address.rpartition(":")
    source = Source(host=host.strip("[]"), port=int(port), path=b"/", device=transport, timeout=30)
    return open_client(replace(source, versions=("3",)))


async def walk(tree, path, who=ME):
    handle = tree.root
    for name in os.fsencode(path).split(b"/"):
        handle = (await tree.lookup(who, handle, name)).handle
    return handle


async def create(tree, name, who=ME, directory=None, **new):
    node, _ = await tree.create(
        who, directory or tree.root, name, CreateMode.GUARDED, NewAttributes(**new)
    )
    return node


async def write(tree, handle, data, who=ME, offset=0, stability=Stability.UNSTABLE):
    return await tree.write(who, handle, offset, memoryview(data), stability)


async def read(tree, handle, who=ME):
    buffer = memoryview(bytearray(4096))
    count, _ = await tree.read(who, handle, 0, buffer)
    return bytes(buffer[:count])


def put(path, data=b"", mode=None, owner=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    if owner is not None:
        os.chown(path, owner.uid, owner.gid)
    if mode is not None:
        path.chmod(mode)
    return path


def mode_of(path):
    return path.lstat().st_mode & 0o7777

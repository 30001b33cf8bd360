"""Starting a server and a mount takes a while, so most tests share them, a directory each."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.mount.mounts import mounted
from tests.support.commands import Server
from tests.support.requirements import require_fuse
from tests.support.routes import ROUTES
from tests.support.transports import version_of


@dataclass
class Views:
    """One directory: as the server has it, and through two mounts."""

    local: Path
    first: Path
    second: Path
    version: str


@pytest.fixture(scope="package", autouse=True)
def fuse():
    require_fuse()


@pytest.fixture(scope="package", params=ROUTES)
def whole_export(request, tmp_path_factory):
    export, first, second = map(tmp_path_factory.mktemp, ["export", "first", "second"])
    with Server(export, "--no-root-squash") as server, ExitStack() as mounts:
        for path in (first, second):
            mounts.enter_context(mounted(server.url(request.param), path))
        yield Views(export, first, second, version_of(request.param))


@pytest.fixture
def views(whole_export):
    local = Path(tempfile.mkdtemp(dir=whole_export.local))
    first, second = whole_export.first / local.name, whole_export.second / local.name
    return Views(local, first, second, whole_export.version)


@pytest.fixture
def here(views):
    """An empty directory on a mount."""
    return views.first


@pytest.fixture
def mount_point(tmp_path):
    path = tmp_path / "mnt"
    path.mkdir()
    return path

"""Several programs on one host, though only one of them can own RoCE's standard port."""

import random

import pytest

from tests.mount.mounts import mounted
from tests.support.commands import ULPS, Server, run, run_ulps
from tests.support.namespaces import linked_networks
from tests.support.requirements import require_fuse, require_programs, require_root
from tests.support.targets import Target

NEAR, FAR = "192.0.2.1", "192.0.2.2"


@pytest.mark.parametrize("host", ["127.0.0.1", NEAR])
def test_server_target_mount_and_commands_run_at_once_over_roce(export, tmp_path, host):
    require_root()
    require_fuse()
    require_programs("ip", "nsenter")
    data = random.Random(1).randbytes(1 << 20)
    image, mount_point = tmp_path / "image", tmp_path / "mnt"
    options = "--device", "roce", "--allow", "127.0.0.0/8", "--allow", "192.0.2.0/24"
    with (
        linked_networks(NEAR, FAR) as afar,
        Server(export, "--no-root-squash", *options, host=host) as server,
        Target(image, "--size", len(data), *options, host=host) as target,
        mounted(*server.urls, mount_point),
    ):
        (mount_point / "file").write_bytes(data)
        assert run_ulps("ls", *server.urls).stdout == "file\n"
        run_ulps("cp", mount_point / "file", *target.urls)
        discover = "discover", f"iser://{target.address}?device=roce"
        assert run_ulps(*discover).stdout.split() == target.urls
        if host == NEAR:  # The target does not own the standard port.
            assert run(*afar, ULPS, *discover).stdout.split() == target.urls
    assert image.read_bytes() == (export / "file").read_bytes() == data

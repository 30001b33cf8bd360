"""One boot of Linux for each pytest process, and a look at its log and link after every test."""

from pathlib import Path

import pytest

from tests.interop.kernel import cached_kernel
from tests.interop.links import RDMA_LINKS, TCP
from tests.interop.machine import boot
from tests.interop.traffic import Traffic
from tests.support.requirements import require_programs, require_root
from tests.support.trees import KIB, MIB, make_tree

TIMEOUT = 900  # the first test also pays for building and booting the guest
# Few, as the guest is slow. Steps of 3 still meet every padded length near Linux's inline limit.
SIZES = [*range(5), *range(KIB - 300, KIB + 8, 31), *range(4 * KIB - 300, 4 * KIB + 8, 3)]
SIZES += [64 * KIB + 1, MIB, MIB + 1, 3 * MIB + 3]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture(scope="session")
def linux(tmp_path_factory):
    """The guest. From here on, this process and its children live in the guest's network."""
    require_root()
    require_programs("qemu-system-x86_64", "busybox", "cpio", "modprobe", "ip", "rdma", "nft")
    with boot(cached_kernel(), tmp_path_factory.mktemp("guest")) as guest:
        yield guest


@pytest.fixture(autouse=True)
def clean_kernel_log(linux):
    yield
    if errors := linux.take_kernel_errors():
        pytest.fail("\n".join(["the guest's kernel logged:", *errors]), pytrace=False)


@pytest.fixture(params=[*RDMA_LINKS, TCP], ids=str)
def link(request):
    """Each link: `.host`, `.guest`, `.host6`, `.guest6`, and our `.device` on it."""
    return request.param


@pytest.fixture(autouse=True)
def traffic(request, linux):
    """A test that takes `link` fails unless that link's device carried its traffic."""
    if "link" not in request.fixturenames:
        yield None
        return
    counting = Traffic(request.getfixturevalue("link"))
    yield counting
    counting.check()


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """A tree of awkward files on the host."""
    return make_tree(tmp_path_factory.mktemp("tree"), SIZES, long_names=100)


@pytest.fixture(scope="session")
def guest_tree(linux, tree):
    """The path of its copy in the guest."""
    linux.run(f"cp -r {tree} /scratch/tree")
    return "/scratch/tree"

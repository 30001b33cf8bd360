"""Our initiator against tgt, over TCP."""

import random
import sys

import pytest

from tests.support.commands import run
from tests.support.requirements import require_programs
from tests.support.tgt import NAME, PROGRAMS, TUNING, tgt

MIB = 1 << 20
SIZE = 8 * MIB
DIGESTS = {"HeaderDigest": "CRC32C", "DataDigest": "CRC32C"}

# In a process of its own, to keep trio out of the private network.
PROGRAM = """
import random, sys, trio, ulps
from ulps.iscsi.discovery import discover, list_luns

async def main(url):
    {}

try:
    trio.run(main, sys.argv[1])
except OSError as error:
    print(error.strerror)
"""
THERE_AND_BACK = """async with ulps.open_disk(url) as disk, trio.open_nursery() as nursery:
        data = random.Random(1).randbytes(disk.size - 2)
        await disk.pwrite(data, 1)
        for at in range(0, disk.size - 4096, 40960):
            nursery.start_soon(disk.pwrite, data[at : at + 100], 1 + at)
        print(disk.block_size, await disk.pread(len(data), 1) == data)
"""


def output_of(body, url):
    return run(sys.executable, "-c", PROGRAM.format(body), url).stdout.strip()


@pytest.fixture
def image(network, tmp_path):
    require_programs(*PROGRAMS)
    path = tmp_path / "image"
    path.write_bytes(b"." * SIZE)
    return path


@pytest.mark.parametrize(
    ("settings", "block_size"),
    [({}, 512), (TUNING, 4096), (DIGESTS | {"ImmediateData": "No", "InitialR2T": "No"}, 512)],
    ids=["default", "tuned", "digests"],
)
def test_data_goes_there_and_back(image, tmp_path, settings, block_size):
    query = "?header_digest=crc32c&data_digest=crc32c" if "DataDigest" in settings else ""
    with tgt(image, tmp_path, settings=settings, block_size=block_size) as peer:
        assert output_of(THERE_AND_BACK, peer.url + query) == f"{block_size} True"
    assert image.read_bytes() == b"." + random.Random(1).randbytes(SIZE - 2) + b"."


def test_targets_and_luns_are_found(image, tmp_path):
    body = "print(*(await discover(url))[0], await list_luns(url))"
    with tgt(image, tmp_path) as peer:
        assert output_of(body, peer.url) == f"{NAME} ['127.0.0.1:3260'] [0, 1]"
        assert "not a disk" in output_of(THERE_AND_BACK, peer.url[:-1] + "0")
        assert "no such LUN" in output_of(THERE_AND_BACK, peer.url[:-1] + "5")


def test_discard_punches_a_hole(image, tmp_path):
    body = "async with ulps.open_disk(url) as disk: await disk.discard(1, disk.size - 2)"
    with tgt(image, tmp_path) as peer:
        peer.admin("update", "logicalunit", "--tid", 1, "--lun", 1, "-P", "thin_provisioning=1")
        assert output_of(body, peer.url) == ""
    assert image.read_bytes() == b"." + bytes(SIZE - 2) + b"."
    assert image.stat().st_blocks * 512 < MIB


def test_chap_one_way_and_mutual(image, tmp_path):
    with tgt(image, tmp_path) as peer:
        for user, secret, *direction in ("me", "secret-of-ours"), ("you", "theirs", "--outgoing"):
            peer.admin("new", "account", "--user", user, "--password", secret)
            peer.admin("bind", "account", "--tid", 1, "--user", user, *direction)
        one_way = f"{peer.url}?user=me&secret=secret-of-ours"
        mutual = f"{one_way}&target_user=you&target_secret=theirs"
        assert output_of(THERE_AND_BACK, one_way) == output_of(THERE_AND_BACK, mutual) == "512 True"
        assert "check the CHAP user and secret" in output_of(THERE_AND_BACK, one_way + "x")
        assert "mutual authentication failed" in output_of(THERE_AND_BACK, mutual + "x")

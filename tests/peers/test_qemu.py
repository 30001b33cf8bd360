"""qemu-img, through libiscsi, against our target."""

import random

import pytest

from tests.support.commands import run
from tests.support.requirements import require_programs
from tests.support.targets import Target
from tests.support.trees import MIB

SIZE = 12 * MIB
DIFFERENT = 1  # the exit status of `qemu-img compare`


@pytest.mark.parametrize("block_size", [512, 4096])
def test_convert_both_ways_and_compare(tmp_path, block_size):
    require_programs("qemu-img")
    generator = random.Random(block_size)
    data = generator.randbytes(3 * MIB + 512) + bytes(8 * MIB) + generator.randbytes(MIB - 512)
    source, image, packed, back = (tmp_path / name for name in ("raw", "lun", "qcow2", "back"))
    source.write_bytes(data)
    image.write_bytes(b"\xa5" * SIZE)  # the source's zeros must replace this
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", source, packed)
    with Target(image, "--block-size", block_size) as target:
        url = target.url("tcp")
        compare = "qemu-img", "compare", "-f", "qcow2", "-F", "raw", packed, url
        assert run(*compare, check=False).returncode == DIFFERENT
        run("qemu-img", "convert", "-n", "-f", "qcow2", "-O", "raw", packed, url)
        run(*compare)
        run("qemu-img", "convert", "-f", "raw", "-O", "raw", url, back)
    assert image.read_bytes() == data
    assert back.read_bytes() == data

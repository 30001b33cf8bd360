"""libiscsi's conformance suite against `ulps target`. docs/scsi.md explains what it skips."""

from fnmatch import fnmatch

import pytest

from tests.support.libiscsi import list_tests, run_suite
from tests.support.targets import Target

MIN_PASSES = 190
MAY_SKIP = (
    # The medium is not removable.
    "NoMedia.*",
    "PreventAllow.*",
    "StartStopUnit.*",
    # The commands are not offered.
    "Sanitize.*",
    "WriteAtomic16.*",
    # A physical block is one logical block.
    "*.UnmapUnaligned",
    "*.InvalidDataOutSize",
    # These have tests of their own below.
    "MultipathIO.*",
    "ReadOnly.*",
)


def faults(results, may_skip=()):
    return {
        name: result
        for name, result in results.items()
        if result.verdict == "failed"
        or (result.verdict == "skipped" and not any(fnmatch(name, skip) for skip in may_skip))
    }


@pytest.mark.timeout(400)
def test_a_default_lun_fails_nothing_and_skips_only_what_it_lacks(tmp_path):
    results = {}
    with Target(tmp_path / "disk", "--size", "64M") as target:
        for suite in list_tests():
            results |= run_suite(suite, target.url("tcp"))
    assert faults(results, MAY_SKIP) == {}
    assert sum(result.verdict == "passed" for result in results.values()) >= MIN_PASSES


def test_two_paths_to_one_lun(tmp_path):
    with Target(tmp_path / "disk", "--size", "64M") as target:
        assert faults(run_suite("MultipathIO", target.url("tcp"), target.url("tcp"))) == {}


def test_a_read_only_lun(tmp_path):
    image = tmp_path / "disk"
    image.write_bytes(content := b"\xa5" * (4 << 20))
    with Target(image, "--read-only") as target:
        (result,) = run_suite("ReadOnly", target.url("tcp")).values()
    # It counts as skipped, for a read-only image does not offer UNMAP.
    assert result.verdict != "failed", result.log
    assert "[OK] WRITEVERIFY16 returned CHECK_CONDITION DATA PROTECTION" in result.log
    assert image.read_bytes() == content

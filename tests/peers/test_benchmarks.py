"""The benchmarks still run, check their data and report truly. Their figures are not judged."""

import itertools
import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import client, loads, report
from benchmarks.meter import Meter, Sample
from benchmarks.pattern import BLOCK, MIB, Pattern
from benchmarks.rows import GROUPS, MAIN
from tests.support import CHECKOUT, ganesha, tgt
from tests.support.commands import run
from tests.support.requirements import require_fuse, require_programs, require_root
from tests.support.targets import Target

PEERS = ["qemu-img", "iscsi-perf", "iperf3", "sshfs", "socat"]
# These take seconds at any size, and differ from other rows only in their arguments.
COSTLY = r"veth-(mount|rdma)|ext4-iser|iscsi-perf-read|clients-.*-100"
PAGE = "above\n<!-- benchmarks: main -->\n<!-- end -->\nbelow\n"


@pytest.mark.timeout(300)
def test_every_kind_of_row_is_reported():
    require_root()
    require_fuse()
    require_programs(*ganesha.PROGRAMS, *tgt.PROGRAMS, *PEERS)
    names = [name for rows in GROUPS.values() for name in rows if not re.match(COSTLY, name)]
    command = [sys.executable, "-m", "benchmarks", "--rounds", 1, "--size", 2, *names]
    output = run(*command, cwd=CHECKOUT, timeout=290).stdout
    assert report.NAME.findall(output) == names


def line_of(name, ours, theirs):
    runs = [[Sample(figure, figure / 100) for figure in side] for side in (ours, theirs)]
    return report.row_line("main", name, dict(zip(MAIN[name].trials, runs, strict=True)))


def test_a_line_holds_medians_spread_ratio_marks_and_cpu():
    assert line_of("iser-read", [900, 100, 300], [400, 2000, 200]) == (
        "| `iser-read` | iSER 1 MiB read, depth 8 | MB/s | 300 (100-900) | tgt 400 (200-2,000) "
        "| 0.75 **short** | 1.0 | 1.5 | 3.00, 4.00 s/GiB |"
    )


def test_rows_that_were_not_run_keep_their_line_and_their_bar(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    kept, old, new = (
        line_of("nfs-read", [1], [4]),
        *(line_of("iser-read", [n], [2]) for n in (1, 7)),
    )
    report.write_docs(page, "main", "first", {"iser-read": old, "nfs-read": kept})
    report.write_docs(page, "main", "second", {"iser-read": new})
    text = page.read_text("utf-8")
    assert text.startswith("above\n")
    assert text.endswith(f"{new}\n{kept}\n\n<!-- end -->\nbelow\n")
    assert old not in text
    words = set(ElementTree.parse(tmp_path / report.CHART).getroot().itertext())
    assert {"3.50", "0.25 short"} <= words


@pytest.mark.parametrize("group", GROUPS)
def test_the_documentation_has_a_place_for_each_group(group):
    before, _, _ = report.split_at_region((CHECKOUT / "docs/performance.md").read_text(), group)
    assert before.endswith(f"{group} -->\n")


def test_one_lost_write_is_noticed(tmp_path):
    site = SimpleNamespace(sink=tmp_path / "sink", size=MIB, serials=itertools.count())
    with (
        pytest.raises(AssertionError, match=f"written at offset {MIB - BLOCK}"),
        loads.subject(site, Pattern(BLOCK, 1, MIB // BLOCK, write=True)) as (path, fill),
    ):
        path.write_bytes(bytes([fill]) * (MIB - BLOCK) + bytes(BLOCK))


def test_one_wrong_byte_in_a_sampled_read_is_noticed(tmp_path):
    served, expected = tmp_path / "served", tmp_path / "expected"
    served.write_bytes(bytes(MIB - 1) + b"!")
    expected.write_bytes(bytes(MIB))
    pattern = {"size": MIB, "depth": 1, "per_mib": 1}
    with Target(served) as target, pytest.raises(AssertionError, match="read at offset 0"):
        client.run_pattern(Meter([]), pattern, target.url(), None, expected, 0)

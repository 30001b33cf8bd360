"""The manual's table of limits says what the source does."""

import importlib
import re

from tests.support import CHECKOUT

ROW = re.compile(r'\| .+ \| \[([\d,]+) ?(\w*)\]\(\.\./(\S+)\.py "(\w+)"\) \| .+ \|')
UNITS = {"": 1, "s": 1, "bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
NOTHING_BUT_LIMITS = [
    "targets/dispatching",
    "ulps/iscsi/target/task_set",
    "ulps/nfs/v4/server/limits",
    "ulps/rpc/budget",
    "ulps/rpc/duplicates",
    "ulps/rpc/service",
]
"""Every `MAX_` constant that these define needs a row."""


def documented():
    lines = (CHECKOUT / "docs/limits.md").read_text().partition("\n## ")[0].splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.startswith("| **")][1:]
    assert [row for row in rows if not ROW.fullmatch(row)] == []
    return [ROW.fullmatch(row).groups() for row in rows]


def test_each_value_is_that_of_its_constant():
    for number, unit, path, name in documented():
        module = re.sub("^targets", "ulps.targets", path.replace("/", "."))
        value = getattr(importlib.import_module(module), name)
        assert int(number.replace(",", "")) * UNITS[unit] == value, (path, name)


def test_no_limit_of_the_servers_is_left_out():
    defined = {
        (path, name)
        for path in NOTHING_BUT_LIMITS
        for line in re.findall(r"(?m)^[A-Z_, =]+ = ", (CHECKOUT / f"{path}.py").read_text())
        for name in re.findall(r"\bMAX_\w+", line)
    }
    assert defined - {(path, name) for *_, path, name in documented()} == set()

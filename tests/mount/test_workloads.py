"""Real programs on a mount."""

import pytest

from tests.support import workloads
from tests.support.requirements import require_programs


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_passes_and_leaves_nothing(views, name):
    require_programs(*workloads.PROGRAMS)
    workloads.run_workload(name, views.first)
    assert list(views.local.iterdir()) == []


def test_sqlite_through_two_mounts_in_turn(views):
    first, second = views.first / "rows.db", views.second / "rows.db"
    workloads.query(first, "CREATE TABLE rows (data)")
    for database in (second, first, second, first):
        workloads.insert_rows([database], 10)
    assert workloads.query(second, "SELECT count(*) FROM rows; PRAGMA integrity_check") == [
        "40",
        "ok",
    ]

"""Results as Markdown tables, and their places in the documentation."""

import os
import platform
import re
from pathlib import Path
from statistics import median

from benchmarks import chart
from benchmarks.rows import GROUPS, MAIN

CHART = "performance.svg"
NAME = re.compile(r"\| `([\w-]+)` \|")


def table_line(cells):
    return f"| {' | '.join(cells)} |"


def columns(group):
    marks = ["Must reach", "Goal"] if GROUPS[group] is MAIN else []
    return ["Row", "Workload", "Unit", "ulps", "Beside", "Ratio", *marks, "CPU: ulps, beside"]


def heading(group):
    names = columns(group)
    return [table_line(names), "|---" * 3 + "|--:" * (len(names) - 3) + "|"]


def caption(mebibytes, rounds):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rmem_max = Path("/proc/sys/net/core/rmem_max")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}, "
        + (f"`rmem_max` {rmem_max.read_text().strip()}, " if rmem_max.exists() else "")
        + f"files of {mebibytes} MiB. Medians of {rounds} (lowest-highest)."
    )


def spread(samples):
    figures = [sample.figure for sample in samples]
    extremes = f" ({min(figures):,.0f}-{max(figures):,.0f})" if len(figures) > 1 else ""
    return f"{median(figures):,.0f}{extremes}"


def cpu_cell(row, samples):
    if samples[row.ours][0].cpu is None:
        return ""
    form, unit = (".2f", "s/GiB") if row.unit == "MB/s" else (",.0f", "µs/op")
    costs = (median(sample.cpu for sample in samples[trial]) for trial in row.trials)
    return f"{', '.join(format(cost, form) for cost in costs)} {unit}"


def row_line(group, name, samples):
    """`samples` holds a list for each trial."""
    row = GROUPS[group][name]
    cells = {"Row": f"`{name}`", "Workload": row.title, "Unit": row.unit}
    cells |= {"ulps": spread(samples[row.ours]), "CPU: ulps, beside": cpu_cell(row, samples)}
    if row.beside:
        ours, theirs = (median(each.figure for each in samples[trial]) for trial in row.trials)
        ratio = round(ours / theirs, 2)
        cells["Beside"] = f"{row.beside.label} {spread(samples[row.beside])}"
        cells["Ratio"] = f"{ratio:.2f}"
        if row.must_reach:
            cells |= {"Must reach": str(row.must_reach), "Goal": str(row.goal)}
            cells["Ratio"] += " **short**" * (ratio < row.must_reach)
    return table_line(cells.get(column, "") for column in columns(group))


def split_at_region(text, group):
    """What comes before a group's region, what is in it, and what comes after."""
    start, end = f"<!-- benchmarks: {group} -->\n", "<!-- end -->\n"
    before, _, rest = text.partition(start)
    region, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page lacks the lines {start.strip()} and {end.strip()}; add them")
    return before + start, region, end + after


def bars(lines):
    column = columns("main").index("Ratio") + 1
    for name, line in lines.items():
        if (row := MAIN[name]).must_reach:
            ratio = float(line.split("|")[column].split()[0])
            title = row.title.replace("`", "")
            yield chart.Bar(title, row.beside.label, ratio, row.must_reach, row.goal)


def write_docs(page, group, description, new_lines):
    """Put `new_lines`, by row name, into the group's table. Other rows keep their lines."""
    before, region, after = split_at_region(page.read_text("utf-8"), group)
    known = {found[1]: line for line in region.splitlines() if (found := NAME.match(line))}
    known |= new_lines
    lines = {name: known[name] for name in GROUPS[group] if name in known}
    content = [description, "", *heading(group), *lines.values()]
    if GROUPS[group] is MAIN and (drawn := list(bars(lines))):
        page.with_name(CHART).write_text(chart.draw(drawn), "utf-8")
        content[:0] = [f"![Our speed as a multiple of each peer's]({CHART})", ""]
    page.write_text(before + "\n".join(["", *content, "", ""]) + after, "utf-8")

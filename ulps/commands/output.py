"""The shapes in which commands print what they find."""

import json
from collections.abc import Mapping

import click

from ..terminal import printable


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_rows(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows)) + len(": ")
    for label, value in rows.items():
        click.echo(f"{label + ':':<{width}}{printable(str(value))}")

"""Output for people and for programs."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click

from watcher.cli.flags import together
from watcher.model.logs import printable

output_flag = together(
    click.option(
        "-o", "--output", type=click.Choice(["table", "json"]), default="table", help="Default: table."
    )
)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def age(since: float | None) -> str:
    if since is None:
        return "-"
    elapsed = max(0, int(time.time() - since))
    size, unit = next(
        ((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "m")) if elapsed >= 2 * s), (1, "s")
    )
    return f"{elapsed // size}{unit}"


def timestamp(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

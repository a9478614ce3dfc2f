"""Results as Markdown, padded so that it also reads well on a terminal."""

from tests.bench.results import Table


def markdown(table):
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    rows = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    return "\n".join([f"### {table.title}", "", *rows, ""])


def verdicts(results):
    rows = [check.cells() for result in results for check in result.checks]
    return Table("Targets", ["Measure", "Figure", "Target", "Result"], rows)

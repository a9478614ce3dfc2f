"""`watcher journal status|reset|reshard`."""

import re
from dataclasses import replace
from typing import Any

import click
import msgspec

from watcher.cli.flags import flag, together
from watcher.cli.tables import age, output_flag, print_json, print_table, timestamp
from watcher.journal.admin import Admin, Summary
from watcher.model.errors import ConfigError, suggestion
from watcher.model.shards import check_count
from watcher.supervision.sharding import check_journal

_TRIGGER = re.compile(r"[^/]+/[^/]+/[^/]+/[-0-9a-f]{36}")

journal_flags = together(
    flag("--journal", required=True, metavar="PATH|URL", help="The journal that the watcher uses."),
    output_flag,
)


def check_name(admin: Admin, name: str | None) -> None:
    names = admin.names()
    if name is not None and name not in names:
        # As when a rule's destination is called `oncall`, and its watcher `rules/to/oncall`.
        longer = [each for each in names if name in re.split(r"[/.]", each)]
        cure = f" Did you mean {longer[0]}?" if len(longer) == 1 else suggestion(name, names)
        cure = cure or " See `watcher journal status`."
        raise ConfigError(f"the journal has no watcher named {name}.{cure}")


@click.group("journal")
def command() -> None:
    """Look into a journal, make a watcher start afresh, or give it shards.

    \b
    Example:
      watcher journal status --journal state.db
    """


@command.command()
@journal_flags
def status(journal: str, output: str) -> None:
    """Show each watcher in the journal, and what it has left to do.

    \b
    Example:
      watcher journal status --journal state.db
    """
    with Admin(journal) as admin:
        summaries = admin.summaries()
    if output == "json":
        print_json([_plain(summary) for summary in summaries])
        return
    header = ("NAME", "RUNNING", "KIND", "NAMESPACES", "OBJECTS", "PENDING", "OLDEST", "DEAD LETTERS")
    if any(summary.shards for summary in summaries):
        print_table((*header, "SHARDS"), [(*_row(summary), summary.shards or "-") for summary in summaries])
    else:
        print_table(header, [_row(summary) for summary in summaries])


@command.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Every watcher in the journal.")
@journal_flags
def reset(names: tuple[str, ...], everything: bool, journal: str, output: str) -> None:
    """Remove a stopped watcher's position, known objects, backlog and dead letters.

    \b
    Example:
      watcher journal reset handlers.pod_logger.PodLogger --journal state.db
    """
    with Admin(journal) as admin:
        if bool(names) == everything:
            raise ConfigError(
                f"name the watchers to reset, or pass --all. There are: {', '.join(admin.names())}."
            )
        for name in names:
            check_name(admin, name)
        chosen = [summary for summary in admin.summaries() if everything or summary.name in names]
        if running := [summary.name for summary in chosen if summary.running]:
            raise ConfigError(f"{', '.join(running)} is in use, so nothing was reset. Stop it first.")
        for summary in chosen:
            admin.reset(summary.name)
            if output == "table":
                click.echo(
                    f"reset {summary.name}: removed {summary.objects} known objects, "
                    f"{summary.pending} pending events and {summary.dead_letters} dead letters"
                )
    if output == "json":
        print_json([_plain(summary) for summary in chosen])


@command.command()
@click.argument("name")
@click.argument("count", type=int)
@journal_flags
def reshard(name: str, count: int, journal: str, output: str) -> None:
    """Split a stopped watcher into COUNT shards, or its shards into more. It keeps all that it has.

    \b
    Example:
      watcher journal reshard feed 16 --journal postgresql://watcher@db/watcher
    """
    check_count(count)
    check_journal(journal, name)
    with Admin(journal) as admin:
        check_name(admin, name)
        (summary,) = (summary for summary in admin.summaries() if summary.name == name)
        if _is_never_split(summary):
            raise ConfigError(
                f"{name} is a trigger or a destination, which runs whole on one replica and has no shards.\n"
                "Start with --shards, and reshard the names that the start asks for."
            )
        if summary.running:
            raise ConfigError(f"{name} is in use, so nothing was changed. Stop all of its replicas first.")
        before = admin.reshard(name, count)
    if output == "json":
        print_json([_plain(replace(summary, shards=count))])
    else:
        click.echo(
            f"{name} had {before or 'no'} shards, and now has {count}. Start it with --shards {count}."
        )


def _is_never_split(summary: Summary) -> bool:
    is_destination = summary.progress is not None and summary.progress.subject.kind == "Notification"
    return not summary.shards and (is_destination or bool(_TRIGGER.fullmatch(summary.name)))


def _row(summary: Summary) -> tuple[object, ...]:
    subject = summary.progress.subject if summary.progress else None
    watched = (subject.kind, ",".join(subject.namespaces) or "(all)") if subject else ("-", "-")
    counts = (summary.objects, summary.pending, age(summary.oldest_pending), summary.dead_letters)
    return (summary.name, "yes" if summary.running else "no", *watched, *counts)


def _plain(summary: Summary) -> dict[str, Any]:
    progress = summary.progress
    return {
        "name": summary.name,
        "running": summary.running,
        **(msgspec.to_builtins(progress.subject) if progress else {}),
        "positions": progress.positions if progress else {},
        "objects": summary.objects,
        "pending": summary.pending,
        "oldest_pending": timestamp(summary.oldest_pending),
        "dead_letters": summary.dead_letters,
        **({"shards": summary.shards} if summary.shards else {}),
    }

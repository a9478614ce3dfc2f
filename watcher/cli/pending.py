"""`watcher pending list|show|retry|skip`."""

import time
from collections.abc import Sequence
from typing import Any

import click

from watcher.cli.flags import together
from watcher.cli.journals import Journals, journal_flags, opened
from watcher.cli.tables import SHORT_ID, object_fields, print_event, print_json, print_table, span, timestamp
from watcher.journal.admin.admin import Pending
from watcher.journal.waiting import PendingAction
from watcher.model.errors import ConfigError, WatcherError
from watcher.model.events import split_resource

# A name such as "db" must not pick another object, whose ID happens to start so.
_SHORTEST_ID = 6
_RESULTS = {
    "queued": "queued: its watcher sees to it within seconds",
    "running": "queued: it waits for the call that is under way; if that hangs, restart the watcher",
    "stopped": "waiting: its watcher is stopped, and tries it at the start",
    "skipped": "skipped: it is a dead letter now",
    "gone": "gone: it is no longer pending",
}

_flags = together(click.option("--name", metavar="WATCHER", help="Only this watcher's."), journal_flags)
_choice = together(
    click.argument("ids", nargs=-1, metavar="[ID]..."),
    click.option("--all", "everything", is_flag=True, help="The first event of every object in the list."),
    _flags,
)


@click.group("pending")
def command() -> None:
    """Objects whose events are not done yet.

    An ID is that of an object's first event. Its first six characters will do, and so will the object's
    NAME or NAMESPACE/NAME.

    \b
    Examples:
      watcher pending list
      watcher pending retry default/web
    """


@command.command("list")
@_flags
def list_(name: str | None, journal: str | None, output: str) -> None:
    """List waiting objects, the longest waiting first.

    \b
    Example:
      watcher pending list
    """
    with opened(journal) as journals:
        chosen = _choose(journals, name, (), True)
    if output == "json":
        print_json([_plain(pending) for pending in chosen])
    elif chosen:
        header = ("ID", "WATCHER", "CHANGE", "OBJECT", "EVENTS", "AGE", "ATTEMPTS", "NEXT TRY", "LAST ERROR")
        print_table(header, [*map(_row, chosen)])
    else:
        click.echo("nothing is pending", err=True)


@command.command()
@click.argument("id")
@_flags
def show(id: str, name: str | None, journal: str | None, output: str) -> None:
    """Show one with its object. A Secret's values are hidden.

    \b
    Example:
      watcher pending show default/web
    """
    with opened(journal) as journals:
        (pending,) = _choose(journals, name, (id,), False)
        bodies = journals.holder_of([pending]).bodies(pending)
    print_event(_plain(pending), *bodies, output)


@command.command()
@_choice
def retry(ids: tuple[str, ...], everything: bool, name: str | None, journal: str | None, output: str) -> None:
    """Try them now: within seconds if their watcher runs, else when it starts.

    \b
    Examples:
      watcher pending retry default/web
      watcher pending retry --all
    """
    with opened(journal) as journals:
        chosen = _choose(journals, name, ids, everything)
        journals.holder_of(chosen).ask(
            [pending for pending in chosen if pending.watcher_runs], PendingAction.RETRY
        )
    _report([(each, _queued(each) if each.watcher_runs else "stopped") for each in chosen], output)


@command.command()
@_choice
def skip(ids: tuple[str, ...], everything: bool, name: str | None, journal: str | None, output: str) -> None:
    """Make dead letters of them, so that their objects' later events go on.

    \b
    Example:
      watcher pending skip default/web
    """
    with opened(journal) as journals:
        chosen = _choose(journals, name, ids, everything)
        journals.holder_of(chosen).ask(
            [pending for pending in chosen if pending.watcher_runs], PendingAction.SKIP
        )
        skipped: set[str] = set()
        for watcher in sorted({pending.watcher for pending in chosen if not pending.watcher_runs}):
            skipped |= journals.holder_of(chosen).skip(watcher, {pending.waiting.id for pending in chosen})
    results = [
        _queued(each) if each.watcher_runs else "skipped" if each.waiting.id in skipped else "gone"
        for each in chosen
    ]
    _report(list(zip(chosen, results, strict=True)), output)
    if gone := results.count("gone"):
        raise WatcherError(
            f"did not skip {gone} of {len(chosen)} events, because they were no longer pending.\n"
            "See `watcher pending list` for what waits now."
        )


def _queued(pending: Pending) -> str:
    return "running" if pending.waiting.running else "queued"


def _choose(journals: Journals, name: str | None, ids: Sequence[str], everything: bool) -> list[Pending]:
    if bool(ids) == everything:
        raise ConfigError("give either IDs from `watcher pending list`, or --all.")
    waiting = journals.pending(name)
    chosen = {id(_find(journals, waiting, word)) for word in ids}
    return [pending for pending in waiting if everything or id(pending) in chosen]


def _find(journals: Journals, waiting: Sequence[Pending], word: str) -> Pending:
    matches = [each for each in waiting if word == each.waiting.key] or [
        each
        for each in waiting
        if word in (split_resource(each.waiting.key)[1], each.waiting.name)
        or (len(word) >= _SHORTEST_ID and each.waiting.id.startswith(word))
    ]
    if not matches:
        raise ConfigError(f"no waiting object has the ID or name {word!r}. See `watcher pending list`.")
    journals.holder_of(matches)
    if len(matches) > 1:
        raise ConfigError(
            f"{len(matches)} waiting objects match {word!r}. Give a whole ID from `watcher pending list`."
        )
    return matches[0]


def _report(results: Sequence[tuple[Pending, str]], output: str) -> None:
    if output == "json":
        print_json(
            [{**_plain(each), "result": _RESULTS[result].partition(":")[0]} for each, result in results]
        )
    elif results:
        rows = [(*_row(each)[:4], _RESULTS[result]) for each, result in results]
        print_table(("ID", "WATCHER", "CHANGE", "OBJECT", "RESULT"), rows)
    else:
        click.echo("nothing is pending", err=True)


def _next_try(pending: Pending) -> str:
    waiting = pending.waiting
    if waiting.running:
        return "running, skip queued" if pending.asked is PendingAction.SKIP else "running"
    if pending.asked is PendingAction.SKIP:
        return "skipping"
    if not pending.watcher_runs:
        return "at the start"
    return f"in {span(waiting.next_try + 0.5)}" if waiting.next_try and not pending.asked else "in its turn"


def _row(pending: Pending) -> tuple[object, ...]:
    waiting = pending.waiting
    about = (waiting.id[:SHORT_ID], pending.watcher, waiting.type, waiting.key, waiting.events)
    return (*about, span(waiting.age), waiting.attempts, _next_try(pending), (waiting.error or "-")[:100])


def _plain(pending: Pending) -> dict[str, Any]:
    waiting = pending.waiting
    return {
        "id": waiting.id,
        "watcher": pending.watcher,
        "type": str(waiting.type),
        **object_fields(waiting.key),
        "uid": waiting.uid,
        "resource_version": waiting.resource_version,
        "origin": waiting.origin,
        "events": waiting.events,
        "time": timestamp(pending.first.arrived),
        "age": round(waiting.age, 3),
        "attempts": waiting.attempts,
        "running": waiting.running,
        "next_try": None if waiting.next_try is None else timestamp(time.time() + waiting.next_try),
        "error": waiting.error,
        "skipping": pending.asked is PendingAction.SKIP,
    }

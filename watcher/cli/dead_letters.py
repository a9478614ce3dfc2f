"""`watcher dead-letters list|show|replay|drop`."""

from collections.abc import Collection, Sequence
from typing import Any

import click

from watcher.cli.flags import together
from watcher.cli.journals import Journals, journal_flags, opened
from watcher.cli.tables import SHORT_ID, age, object_fields, print_event, print_json, print_table, timestamp
from watcher.journal.sql.letters import StoredLetter
from watcher.model.errors import ConfigError, WatcherError
from watcher.model.events import split_key, split_resource
from watcher.triggers.plan import is_trigger, key_in

_OUTDATED = "skipped: the object has changed since; --force replays it anyway"
_NO_TRIGGER = "skipped: its trigger has been deleted"

_flags = together(click.option("--name", metavar="WATCHER", help="Only this watcher's."), journal_flags)
_choice = together(
    click.argument("ids", nargs=-1, metavar="[ID]..."),
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
    _flags,
)


@click.group("dead-letters")
def command() -> None:
    """Events that could not be handled.

    The start of an ID will do, and so will the NAME or NAMESPACE/NAME of an object that has one dead letter.

    \b
    Examples:
      watcher dead-letters list
      watcher dead-letters replay 5f0c2a9d
    """


@command.command("list")
@_flags
def list_(name: str | None, journal: str | None, output: str) -> None:
    """List dead letters, oldest first.

    \b
    Example:
      watcher dead-letters list
    """
    with opened(journal) as journals:
        letters, deleted = _choose(journals, name, (), True), _deleted_triggers(journals)
    if output == "json":
        print_json([_plain(stored) for stored in letters])
    elif letters:
        rows = [_row(stored, deleted) for stored in letters]
        print_table(("ID", "WATCHER", "CHANGE", "OBJECT", "AGE", "STATE", "REASON"), rows)
    else:
        click.echo("no dead letters", err=True)


@command.command()
@click.argument("id")
@_flags
def show(id: str, name: str | None, journal: str | None, output: str) -> None:
    """Show one with its object. A Secret's values are hidden.

    \b
    Example:
      watcher dead-letters show 5f0c2a9d
    """
    with opened(journal) as journals:
        (found,) = _choose(journals, name, (id,), False)
        stored = next(iter(journals.holder_of([found]).letters(found.watcher, found.letter.id)), found)
    print_event(_plain(stored), stored.letter.body, stored.letter.old, output)


@command.command()
@_choice
@click.option("--force", is_flag=True, help="Also where a newer event was handled or is pending.")
def replay(
    ids: tuple[str, ...], everything: bool, name: str | None, journal: str | None, output: str, force: bool
) -> None:
    """Deliver them again: within seconds if their watcher runs, else when it starts.

    Exits 1 if any is skipped.

    \b
    Examples:
      watcher dead-letters replay 5f0c2a9d
      watcher dead-letters replay --all
    """
    with opened(journal) as journals:
        letters, deleted = _choose(journals, name, ids, everything), _deleted_triggers(journals)
        results = [(stored, _result(stored, deleted, force)) for stored in letters]
        journals.holder_of(letters).replay(
            [stored for stored, result in results if result == "queued" and not stored.forced], force
        )
    _report(results, output)
    problems = []
    if count := sum(result == _OUTDATED for _, result in results):
        problems.append(
            f"skipped {count} of {len(letters)} dead letters, because their objects have changed since.\n"
            "Add --force to deliver them out of order, or remove them with `watcher dead-letters drop`."
        )
    if keys := [key_in(stored.watcher) for stored, result in results if result == _NO_TRIGGER]:
        problems.append(
            f"skipped {len(keys)} of {len(letters)} dead letters, because their trigger has been deleted.\n"
            f"Create {', '.join(sorted(set(keys)))} again and then replay them, "
            "or remove them with `watcher dead-letters drop`."
        )
    if problems:
        raise WatcherError("\nAlso ".join(problems))


def _result(stored: StoredLetter, deleted: Collection[str], force: bool) -> str:
    if stored.watcher in deleted:
        return _NO_TRIGGER
    return _OUTDATED if stored.outdated and not (force or stored.forced) else "queued"


def _deleted_triggers(journals: Journals) -> set[str]:
    return {summary.name for summary in journals.summaries() if summary.retired and is_trigger(summary.name)}


@command.command()
@_choice
def drop(ids: tuple[str, ...], everything: bool, name: str | None, journal: str | None, output: str) -> None:
    """Remove them for good.

    \b
    Example:
      watcher dead-letters drop 5f0c2a9d
    """
    with opened(journal) as journals:
        letters = _choose(journals, name, ids, everything)
        journals.holder_of(letters).drop(letters)
    _report([(stored, "dropped") for stored in letters], output)


def _choose(journals: Journals, name: str | None, ids: Sequence[str], everything: bool) -> list[StoredLetter]:
    if bool(ids) == everything:
        raise ConfigError("give either IDs from `watcher dead-letters list`, or --all.")
    letters = journals.letters(name)
    chosen = {id(_find(journals, letters, word)) for word in ids}
    return [stored for stored in letters if everything or id(stored) in chosen]


def _find(journals: Journals, letters: Sequence[StoredLetter], word: str) -> StoredLetter:
    def is_named(key: str) -> bool:
        return word in (key, split_resource(key)[1], split_key(key)[1])

    matches = [each for each in letters if word and (each.letter.id.startswith(word) or is_named(each.key))]
    journals.holder_of(matches)
    if len(matches) != 1:
        many = f"{len(matches)} dead letters have an ID that starts"
        raise ConfigError(
            f"{many if matches else 'no dead letter has the ID'} {word!r}, or an object of that name. "
            "Give IDs from `watcher dead-letters list`."
        )
    return matches[0]


def _report(results: Sequence[tuple[StoredLetter, str]], output: str) -> None:
    if output == "json":
        print_json([{**_plain(stored), "result": result.partition(":")[0]} for stored, result in results])
    elif results:
        print_table(("ID", "WATCHER", "CHANGE", "OBJECT", "RESULT"), [(*_row(f)[:4], r) for f, r in results])
    else:
        click.echo("no dead letters", err=True)


def _row(stored: StoredLetter, deleted: Collection[str] = ()) -> tuple[str, ...]:
    letter = stored.letter
    state = "replaying" if stored.replaying else "outdated" if stored.outdated else "current"
    return (
        letter.id[:SHORT_ID],
        stored.watcher,
        letter.type,
        stored.key,
        age(letter.time),
        "no trigger" if stored.watcher in deleted else state,
        letter.reason[:100],
    )


def _plain(stored: StoredLetter) -> dict[str, Any]:
    letter = stored.letter
    return {
        "id": letter.id,
        "watcher": stored.watcher,
        "type": letter.type,
        **object_fields(stored.key),
        "uid": letter.uid,
        "resource_version": letter.version,
        "origin": letter.origin,
        "attempts": letter.attempts,
        "time": timestamp(letter.time),
        "reason": letter.reason,
        "outdated": stored.outdated,
        "replaying": stored.replaying,
    }

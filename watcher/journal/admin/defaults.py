"""The journals that the `watcher` command keeps when it is given none: one for each cluster, name and scope.

Each is an ordinary SQLite journal. A file beside it says whose it is, so that finding one opens no other.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from watcher.journal.admin.admin import Admin
from watcher.journal.records import Subject
from watcher.journal.sql.keys import in_a_pod
from watcher.model.errors import ConfigError, JournalUnavailable
from watcher.model.text import describe
from watcher.runtime.logs import logger

_OWNER = "-owner"


class Owner(Struct, frozen=True):
    """A watcher, a rules file or a `serve`, on one cluster and with one scope."""

    name: str
    subject: Subject
    resource_version: str | None = None
    """Where it was told to begin."""

    def is_on_cluster_of(self, other: "Owner") -> bool:
        """Whatever the address, since a tunnel's or a test cluster's changes."""
        ours, theirs = self.subject, other.subject
        is_same_uid = bool(ours.identity.uid) and ours.identity.uid == theirs.identity.uid
        return is_same_uid or ours.is_at(theirs.server, theirs.identity)


class JournalFile(Struct, frozen=True):
    path: str
    owner: Owner
    last_used: float
    """Unix time."""


def state_directory() -> str:
    import platformdirs

    return platformdirs.user_state_dir("k8s-watcher")


def prepare_directory(directory: str) -> None:
    """Raise ConfigError unless journals can be kept there."""
    with _writing(directory):
        if not os.path.isabs(directory):
            raise OSError(0, "it is no absolute path")
        os.makedirs(directory, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        if in_a_pod() and os.stat(directory).st_dev == os.stat("/").st_dev:
            logger(directory=directory).warning(
                "the journal is not on a volume, so it ends with this container. `watcher manifests` adds one"
            )


def default_journals(directory: str) -> list[JournalFile]:
    """Return them all, the last used first."""
    found = []
    for file in Path(directory).glob(f"*.db{_OWNER}"):
        path = str(file).removesuffix(_OWNER)
        try:
            owner = msgspec.json.decode(file.read_bytes(), type=Owner)
            # Each commit touches the -lock file.
            times = [each.stat().st_mtime for each in (file, Path(f"{path}-lock")) if each.exists()]
        except (OSError, ValueError) as error:
            if file.exists():
                logger(file=str(file)).warning("cannot tell whose a journal is", error=describe(error))
            continue
        found.append(JournalFile(path, owner, max(times, default=0.0)))
    return sorted(found, key=lambda each: each.last_used, reverse=True)


def choose(directory: str, owner: Owner, adopt: bool) -> JournalFile:
    """Return the owner's journal, which may be new, or with `adopt` another scope's. `keep` it once started.

    Raise ConfigError if a new one would leave unfinished events behind.
    """
    everyone = default_journals(directory)
    kin = [each for each in everyone if each.owner.name == owner.name and each.owner.is_on_cluster_of(owner)]
    same_scope = [each for each in kin if not each.owner.subject.differences(owner.subject)]
    exact = [each for each in same_scope if each.owner.resource_version == owner.resource_version]
    for each in exact or (() if owner.resource_version else same_scope):
        return JournalFile(
            each.path, msgspec.structs.replace(each.owner, subject=owner.subject), each.last_used
        )
    stopped = list(_stopped(kin))
    unfinished = [(each, pending) for each, pending in stopped if pending]
    if len(unfinished) > adopt:
        raise _left_behind(owner, unfinished)
    if adopt and stopped:
        return JournalFile((unfinished or stopped)[0][0].path, owner, 0.0)
    _warn_of_other_names(everyone, owner)
    keep(new := JournalFile(_new_path(directory, owner, everyone), owner, 0.0))
    return new


def keep(journal: JournalFile) -> None:
    """Record whose the journal is."""
    directory = os.path.dirname(journal.path)
    with _writing(directory), tempfile.NamedTemporaryFile(dir=directory, delete=False) as new:
        try:
            new.write(msgspec.json.encode(journal.owner))
            new.flush()
            os.fsync(new.fileno())
            os.replace(new.name, journal.path + _OWNER)
        except OSError:
            os.unlink(new.name)
            raise


def remove_if_unused(path: str, even_with_rows: bool = False) -> None:
    """Delete a default journal's files, unless a watcher has it open. Any other journal stays."""
    if not os.path.exists(path + _OWNER):
        return
    if os.path.exists(path):
        with Admin(path) as admin:
            if admin.has_users() or (admin.names() and not even_with_rows):
                return
    for suffix in ("-lock", "-wal", "-shm", "", _OWNER):
        Path(path + suffix).unlink(missing_ok=True)


def _stopped(journals: list[JournalFile]) -> Iterator[tuple[JournalFile, int]]:
    """Yield those that have been used and are not running, each with its number of pending events."""
    for each in (each for each in journals if os.path.exists(each.path) and os.path.getsize(each.path)):
        try:
            with Admin(each.path) as admin:
                started = [s for s in admin.summaries() if s.progress and s.progress.started]
                is_stopped = not admin.has_users()
        except (ConfigError, JournalUnavailable) as error:
            logger(journal=each.path).warning(
                "cannot tell whether an earlier journal has unfinished events", error=describe(error)
            )
            continue
        if started and is_stopped:
            yield each, sum(summary.pending for summary in started)


def _warn_of_other_names(everyone: list[JournalFile], owner: Owner) -> None:
    """The class may have been renamed. Or it is another watcher, so this cannot be a refusal."""
    alike = [each for each in everyone if not each.owner.subject.differences(owner.subject)]
    for each, pending in _stopped([each for each in alike if each.owner.name != owner.name]):
        if pending:
            logger(watcher=owner.name).warning(
                "starting afresh, while a stopped watcher of the same scope has unfinished events. If that "
                "was this watcher, set its name to go on from there",
                name=each.owner.name,
                pending=pending,
            )


def _left_behind(owner: Owner, unfinished: list[tuple[JournalFile, int]]) -> ConfigError:
    (journal, pending), several = unfinished[0], len(unfinished) > 1
    changes = journal.owner.subject.describe_differences(owner.subject) or "another resource_version"
    path = shlex.quote(journal.path)
    take_over = f"--journal {path} --set adopt_journal=true" if several else "--set adopt_journal=true"
    return ConfigError(
        f"{owner.name} has {pending} unfinished events in the journal {journal.path}, which was written for "
        f"{changes}. A fresh start would leave them behind.\n"
        f"Finish them with the earlier options, take that journal over with {take_over}, discard it with "
        f"`watcher journal reset --all --journal {path}`, or run beside it with --journal :memory:."
    )


def _new_path(directory: str, owner: Owner, others: list[JournalFile]) -> str:
    """Two copies that start at once get one path, and so the second is refused."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", owner.name).strip("-")[-60:] or "watcher"
    # A journal that was adopted keeps the path that its first owner gave it.
    taken = {each.path for each in others}
    digests = (hashlib.sha256(msgspec.json.encode((owner, n))).hexdigest()[:10] for n in itertools.count())
    paths = (os.path.join(directory, f"{stem}-{digest}.db") for digest in digests)
    return next(path for path in paths if path not in taken)


@contextlib.contextmanager
def _writing(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot keep a journal in {directory}: {error.strerror}.\n"
            "Pass --journal with a path on a lasting disk or a postgresql:// URL, or set XDG_STATE_HOME to a "
            "directory that this user can write to. With --journal :memory:, a restart loses changes."
        ) from None

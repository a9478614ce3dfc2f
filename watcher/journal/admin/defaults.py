"""The journals that the `watcher` command keeps when it is given none: one for each `Owner`.

Each is an ordinary SQLite journal with two more files. The -owner file says whose it is, so that finding one
opens no other. A process locks the -held file from choosing the journal until it exits, so that no other
takes the journal over or deletes it meanwhile.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shlex
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from watcher.journal.admin.admin import Admin
from watcher.journal.records import Subject
from watcher.journal.sql.keys import in_a_pod
from watcher.journal.sql.sqlite_files import size_of
from watcher.model.errors import ConfigError, JournalUnavailable
from watcher.model.text import describe
from watcher.runtime.logs import logger

_OWNER, _HELD = "-owner", "-held"


class Owner(Struct, frozen=True, omit_defaults=True):
    """A watcher, a rules file or a `serve`, on one cluster and with one scope."""

    name: str
    subject: Subject
    resource_version: str | None = None
    """Where it was told to begin."""
    source: str = ""
    """See `DefaultJournal`, and for the next too."""
    destination: str = ""

    def is_on_cluster_of(self, other: "Owner") -> bool:
        """Whatever the address, since a tunnel's or a test cluster's changes."""
        ours, theirs = self.subject, other.subject
        return ours.identity.proves(theirs.identity) or ours.is_at(theirs.server, theirs.identity)

    def differences(self, other: "Owner") -> list[str]:
        """Return why `other` cannot simply resume this owner's journal."""
        found = self.subject.differences(other.subject)
        found += (name for name in ("source", "destination") if getattr(self, name) != getattr(other, name))
        # Without the option it goes on from where the run with the option stopped.
        is_sent_elsewhere = other.resource_version not in (None, self.resource_version)
        return [*found, "resource_version"] if is_sent_elsewhere else found

    def describe_differences(self, other: "Owner") -> str:
        ours = (
            f"{name} {getattr(self, name) or '(none)'}, not {getattr(other, name) or '(none)'}"
            for name in self.differences(other)
            if name in self.__struct_fields__
        )
        return ", ".join(filter(None, (self.subject.describe_differences(other.subject), *ours)))


class JournalFile(Struct, frozen=True):
    path: str
    owner: Owner
    last_used: float = 0.0
    """Unix time."""


class _Stopped(Struct, frozen=True):
    """A journal that a watcher has started on, and that none has now."""

    path: str
    owner: Owner
    pending: int = 0
    dead_letters: int = 0
    error: str = ""
    """Why it cannot be read."""


_choosing = threading.Lock()
_chosen: dict[tuple[str, Owner], JournalFile] = {}
"""The watchers of a rules file must agree, even before the -owner file says so."""
_held: dict[str, int] = {}
"""By a journal's path, the descriptor of its -held file. Closing a second one would drop the lock."""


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

    Raise ConfigError if it is in use, or if a new one would leave unfinished events behind.
    """
    with _choosing:
        while (directory, owner) not in _chosen:
            try:
                if journal := _choose(directory, owner, adopt):
                    _chosen[directory, owner] = journal
            finally:
                for path in _held.keys() - {each.path for each in _chosen.values()}:
                    os.close(_held.pop(path))
        return _chosen[directory, owner]


def keep(journal: JournalFile) -> None:
    """Record whose the journal is. If that is known already, a full disk does not matter."""
    file, text = Path(journal.path + _OWNER), msgspec.json.encode(journal.owner)
    with contextlib.suppress(OSError):
        if file.read_bytes() == text:
            return os.utime(file)
    with _writing(str(file.parent)), tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as new:
        try:
            new.write(text)
            new.flush()
            os.fsync(new.fileno())
            os.replace(new.name, file)
        except OSError:
            os.unlink(new.name)
            raise


def remove_if_unused(path: str, even_with_rows: bool = False) -> None:
    """Delete a default journal's files, unless a watcher has it. Any other journal stays."""
    if not os.path.exists(path + _OWNER) or path in _held or not _hold(path):
        return
    try:
        if size_of(path):
            with Admin(path) as admin:
                if admin.has_users() or (admin.names() and not even_with_rows):
                    return
        for suffix in ("-lock", "-wal", "-shm", "", _OWNER, _HELD):
            Path(path + suffix).unlink(missing_ok=True)
    finally:
        os.close(_held.pop(path))


def _choose(directory: str, owner: Owner, adopt: bool) -> JournalFile | None:
    """Return None if another process has changed the journals meanwhile."""
    everyone = default_journals(directory)
    kin = [each for each in everyone if each.owner.name == owner.name and each.owner.is_on_cluster_of(owner)]
    own = [each for each in kin if not each.owner.differences(owner)]
    own.sort(key=lambda each: each.owner.resource_version != owner.resource_version)
    others = list(_stopped(each for each in kin if each not in own))
    is_running_here = bool(own) and own[0].path in _held
    if own and not _claim(own[0]):
        return None
    # One whose start never succeeded has no position, so using it would be a fresh start.
    if own and (not others or is_running_here or _look_into(own[0])):
        _warn_of_backlogs(owner, others, adopt)
        return JournalFile(own[0].path, replace(own[0].owner, subject=owner.subject))
    if (earlier := _to_take_over(owner, others, adopt)) is None:
        new = JournalFile(own[0].path if own else _new_path(directory, owner, everyone), owner)
        _claim(new)
        keep(new)
        _warn_of_fresh_start(new, others)
        _warn_of_lookalikes(owner, [each for each in everyone if each not in kin])
        return new
    if not _claim(JournalFile(earlier.path, earlier.owner)):
        return None
    for never_started in own[:1]:
        os.close(_held.pop(never_started.path))
        remove_if_unused(never_started.path, even_with_rows=True)
    logger(watcher=owner.name).info("taking over a journal", **_about(earlier, owner))
    _warn_of_backlogs(owner, [each for each in others if each is not earlier], adopt=False)
    return JournalFile(earlier.path, owner)


def _to_take_over(owner: Owner, others: Sequence[_Stopped], adopt: bool) -> _Stopped | None:
    """Return the journal to go on from, or None for a fresh start. Raise ConfigError rather than guess."""
    moved = [each for each in others if each.owner.differences(owner) == ["server"]]
    if moved:
        return max(moved, key=lambda each: each.pending > 0)
    for each in others:
        if each.error:
            raise ConfigError(
                f"{owner.name} may have unfinished events in an earlier journal, but {each.error}\n"
                "To run beside it, pass --journal :memory:."
            )
    unfinished = [each for each in others if each.pending]
    if not adopt and unfinished:
        raise _left_behind(owner, unfinished)
    candidates = (unfinished or others) if adopt else []
    if len(candidates) > 1:
        raise ConfigError(
            f"{owner.name} has {len(candidates)} stopped journals that it could take over:"
            f"{_listed(candidates, owner)}\nRun with one of these flags from now on, or discard the others "
            "with `watcher journal reset --all --journal PATH`."
        )
    return candidates[0] if candidates else None


def _left_behind(owner: Owner, unfinished: Sequence[_Stopped]) -> ConfigError:
    first, path = unfinished[0], shlex.quote(unfinished[0].path)
    several = f"\nThere are several, so add one of:{_listed(unfinished, owner)}" if unfinished[1:] else ""
    return ConfigError(
        f"{owner.name} has {first.pending} unfinished events in the journal {first.path}, which was written "
        f"for {first.owner.describe_differences(owner)}. A fresh start would leave them behind.\n"
        "Finish them with the earlier options, take that journal over with --set adopt_journal=true, "
        f"discard it with `watcher journal reset --all --journal {path}`, or run beside it with "
        f"--journal :memory:.{several}"
    )


def _listed(journals: Sequence[_Stopped], owner: Owner) -> str:
    return "".join(
        f"\n  --journal {shlex.quote(each.path)}  ({each.pending} unfinished events; "
        f"written for {each.owner.describe_differences(owner)})"
        for each in journals
    )


def _about(journal: _Stopped, owner: Owner) -> dict[str, object]:
    counts = {"pending": journal.pending, "dead_letters": journal.dead_letters}
    found = {"error": journal.error} if journal.error else counts
    return {"journal": journal.path, "written_for": journal.owner.describe_differences(owner), **found}


def _warn_of_backlogs(owner: Owner, others: Iterable[_Stopped], adopt: bool) -> None:
    for each in others:
        if each.pending or each.dead_letters or each.error:
            logger(watcher=owner.name).warning(
                ("adopt_journal takes nothing over, since this run has a journal already. " if adopt else "")
                + "another journal of this watcher has events that this run will not deliver. "
                "A run with its options does; `watcher journal reset` discards them",
                **_about(each, owner),
            )


def _warn_of_fresh_start(new: JournalFile, others: Iterable[_Stopped]) -> None:
    for each in others:
        logger(watcher=new.owner.name).warning(
            "starting afresh, beside a stopped journal of this watcher. To go on from there, stop, run the "
            "command, and start with --set adopt_journal=true",
            command=f"watcher journal reset --all --journal {shlex.quote(new.path)}",
            **_about(each, new.owner),
        )


def _warn_of_lookalikes(owner: Owner, strangers: Iterable[JournalFile]) -> None:
    """The class may have been renamed, or the cluster may be unrecognised. So this cannot be a refusal."""

    def may_be_ours(other: Owner) -> bool:
        differences = set(other.subject.differences(owner.subject))
        if other.name != owner.name:
            return not differences
        is_another_cluster = other.subject.identity.uid and owner.subject.identity.uid
        return differences <= {"server", "identity"} and not is_another_cluster

    for each in _stopped(each for each in strangers if may_be_ours(each.owner)):
        if each.pending:
            logger(watcher=owner.name).warning(
                "starting afresh, while a stopped watcher of the same scope has unfinished events. If that "
                "was this watcher, go on from there with its name and --journal",
                name=each.owner.name,
                server=each.owner.subject.server,
                journal=each.path,
                pending=each.pending,
            )


def _stopped(journals: Iterable[JournalFile]) -> Iterator[_Stopped]:
    for each in journals:
        if each.path not in _held and not _is_held_elsewhere(each.path) and (found := _look_into(each)):
            yield found


def _look_into(journal: JournalFile) -> _Stopped | None:
    """Return None if no watcher has started on it, or if one has it through --journal."""
    if not size_of(journal.path):
        return None
    try:
        with Admin(journal.path) as admin:
            summaries = [] if admin.has_users() else admin.summaries()
    except (ConfigError, JournalUnavailable) as error:
        return _Stopped(journal.path, journal.owner, error=str(error)) if size_of(journal.path) else None
    started = [each for each in summaries if each.progress and each.progress.started]
    pending, letters = sum(each.pending for each in started), sum(each.dead_letters for each in summaries)
    # A rules file's destinations start before anything is asked of the cluster.
    has_watched = any(each.progress and each.progress.subject.kind != "Notification" for each in started)
    return (
        _Stopped(journal.path, journal.owner, pending, letters) if has_watched or pending or letters else None
    )


def _claim(journal: JournalFile) -> bool:
    """Hold it, or raise ConfigError. Return whether it still has that owner."""
    with _writing(os.path.dirname(journal.path)):
        if not (journal.path in _held or _hold(journal.path)):
            raise ConfigError(
                f"the journal of {journal.owner.name}, {journal.path}, is in use by another watcher.\n"
                "Stop that one, give this one another name, or run beside it with --journal :memory:."
            )
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(Path(journal.path + _OWNER).read_bytes(), type=Owner) == journal.owner
    return False


def _hold(path: str) -> bool:
    while True:
        descriptor = os.open(path + _HELD, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return False
        # Its last holder may have deleted it since it was opened.
        if os.fstat(descriptor).st_nlink:
            _held[path] = descriptor
            return True
        os.close(descriptor)


def _is_held_elsewhere(path: str) -> bool:
    try:
        with open(path + _HELD, "r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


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

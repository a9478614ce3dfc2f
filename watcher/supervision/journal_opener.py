"""Finding and opening the journal of one run, and closing it."""

import contextlib
from collections.abc import Callable, Collection

from msgspec.structs import replace

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import info_of
from watcher.journal.admin import defaults
from watcher.journal.admin.names import Starter, settle_names, take_own_name, without_other_clusters
from watcher.journal.journal import Journal
from watcher.journal.records import Saved, Subject
from watcher.journal.sql.store import SqlStore
from watcher.journal.store import MemoryStore, Store
from watcher.model.errors import Interrupted, JournalBusy, JournalUnavailable
from watcher.runtime.logs import logger
from watcher.runtime.tasks import Tasks
from watcher.sources.source import StartAttempts
from watcher.supervision.run_policy import RunPolicy


class JournalOpener:
    """It belongs to the run's task. `wake()` is called when the store has a replay or a fault to tell of."""

    def __init__(self, spec: ChildSpec, policy: RunPolicy, tasks: Tasks, wake: Callable[[], None]) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._policy = policy
        self._tasks = tasks
        self._wake = wake
        self._info = info_of(spec.cluster)
        self._attempts = StartAttempts(spec.name, tasks)
        self._store: Store | None = None
        self._default: defaults.JournalFile | None = None

    @property
    def error(self) -> str | None:
        return self._attempts.error or (self._store.error if self._store else None)

    def open(self, subject: Subject) -> Journal:
        return self._attempts(
            lambda: self._open_journal(subject), lambda e: isinstance(e, JournalUnavailable)
        )

    def close(self, snapshot: Callable[[], Saved]) -> None:
        if isinstance(self._store, MemoryStore) and self._spec._memory:
            self._store.saved = snapshot()
        if self._store:
            self._store.close()

    def _open_journal(self, subject: Subject) -> Journal:
        settings, policy, clock = self._settings, self._policy, self._tasks.clock
        if self._tasks.stopping.is_set() or not policy.may_run():
            raise Interrupted("the watcher is stopping")
        try:
            with contextlib.ExitStack() as undo:
                store: Store = self._spec._memory or MemoryStore()
                if location := self._locate(subject):
                    store = SqlStore(
                        location,
                        settings.name,
                        policy.leased,
                        self._tasks.stopping,
                        self._wake,
                        clock,
                        policy.shards,
                        policy.may_run,
                    )
                undo.callback(store.close)
                if self._default:
                    take_own_name(self._default.path, self._spec._base_name, settings.name)
                elif location:
                    us = [Starter(settings.name, self._info.context, subject.server)]
                    settle_names(location, self._spec._base_name, us, settings.adopt_journal, held=True)
                journal = Journal(store, settings, subject, clock, policy.shards)
                if isinstance(store, SqlStore) and not journal.started and not settings.adopt_journal:
                    self._warn_of(store.unused_names(policy.siblings))
                undo.pop_all()
        except JournalUnavailable as error:
            is_impatient = policy.start_is_awaited and settings.start_timeout is not None
            if is_impatient and not isinstance(error, JournalBusy):
                raise error.at_start() from None
            raise
        self._store = store
        return journal

    def _locate(self, subject: Subject) -> str | None:
        settings = self._settings
        if (default := settings.default_journal) is None:
            return settings.journal
        name = default.name or self._spec._base_name
        subject = replace(subject, **default.scope)
        owner = defaults.Owner(name, subject, settings.resource_version, default.source, default.destination)
        self._default = defaults.choose(default.directory, owner, default.adopt)
        return self._default.path

    def start_has_succeeded(self) -> None:
        # A destination starts even if the cluster then refuses the rules' new scope.
        if self._default and not self._settings.outbox:
            defaults.keep(self._default)

    def _warn_of(self, unused: Collection[str]) -> None:
        siblings = {self._settings.name, *self._policy.siblings}
        if unused := without_other_clusters(unused, siblings, self._info.context):
            logger(watcher=self._settings.name).warning(
                "starting afresh, in a journal that holds unused names. If this watcher was one of them, "
                "set its name to go on from there; `watcher journal reset` removes one",
                unused=sorted(unused)[:20],
            )

"""What feeds one watcher: its kind's resource, its journal, and a reader for each namespace."""

import contextlib
import threading
from collections.abc import Callable, Collection
from typing import TypeVar

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import site_of
from watcher.cluster.session import Session
from watcher.journal.journal import Journal
from watcher.journal.names import Starter, settle_names, without_other_clusters
from watcher.journal.records import Saved, Subject
from watcher.journal.sql_store import SqlStore
from watcher.journal.store import MemoryStore, Store
from watcher.model.backoff import retrying
from watcher.model.clock import Clock
from watcher.model.errors import ConfigError, Interrupted, JournalUnavailable, UnknownKind, WatcherError
from watcher.model.events import split_key
from watcher.model.logs import describe, logger
from watcher.model.observations import Resource
from watcher.model.settings import ALL_NAMESPACES
from watcher.stream.machine import first_state
from watcher.stream.reader import Reader
from watcher.stream.source import Source
from watcher.supervision.run_policy import RunPolicy

T = TypeVar("T")

_CATCH_UP_POLL = 0.02
_CATCH_UP_POLLS = 50


class Streams:
    """`open` and `close` belong to one thread. The rest is safe from any."""

    def __init__(
        self,
        spec: ChildSpec,
        policy: RunPolicy,
        clock: Clock,
        stop: threading.Event,
        wake: Callable[[], None],
    ) -> None:
        self.readers: list[Reader] = []
        self._spec = spec
        self._clock = clock
        self._settings = spec.settings
        self._site = site_of(spec.cluster)
        self._policy = policy
        self._wake = wake
        self._stop = stop
        self._sessions: list[Session] = []
        self._store: Store | None = None
        self._opening_error: str | None = None

    @property
    def error(self) -> str | None:
        errors = [self._opening_error, self._store.error if self._store else None]
        return next(filter(None, errors + [reader.error for reader in self.readers]), None)

    def abort(self) -> None:
        self._stop.set()
        for session in self._sessions:
            session.abort()

    def open(self) -> tuple[Journal, str]:
        """Make the readers, and return the journal and the kind's name. Raise Interrupted after `abort`."""
        settings = self._settings
        resource = self._retry(self._discover, self._may_pass)
        scopes = settings.namespaces if resource.namespaced else (ALL_NAMESPACES,)
        selectors = (settings.label_selector, settings.field_selector)
        subject = Subject(
            self._site.credentials.server, str(resource), scopes, *selectors, settings.metadata_only
        )
        journal = self._retry(
            lambda: self._open_journal(subject), lambda e: isinstance(e, JournalUnavailable)
        )
        self._journal = journal
        exact = None if journal.started else settings.resource_version
        for namespace in scopes:
            source = Source(self._site, settings, resource, namespace)
            self._own(source.session)
            state = first_state(None if settings.latest_only else journal.position(namespace), exact)
            self.readers.append(Reader(settings.name, source, state, self._stop, self._clock))
        return journal, resource.kind

    def close(self, snapshot: Callable[[], Saved]) -> None:
        if isinstance(self._store, MemoryStore) and self._spec._memory:
            self._store.saved = snapshot()
        if self._store:
            self._store.close()

    # What a revisit asks: see `Freshness`.

    def is_failing(self, key: str) -> bool:
        return self._reader_of(key).error is not None

    def has_had_a_gap(self, key: str, since: float) -> bool:
        return self._reader_of(key).resumed_at > since

    def confirm(self, key: str) -> bool:
        namespace, name = split_key(key)
        try:
            present = self._reader_of(key).source.version_of(name, namespace)
        except WatcherError:
            return False
        # An object that changes all the time is never quite the server's, so the stream may catch up.
        for _ in range(_CATCH_UP_POLLS):
            if present is None or (known := self._journal.version(key)) is None:
                break
            if known == present or (known.isdigit() and present.isdigit() and int(known) > int(present)):
                return True
            if self._stop.wait(_CATCH_UP_POLL):
                break
        return False

    def _reader_of(self, key: str) -> Reader:
        namespace = split_key(key)[0]
        return next(
            (reader for reader in self.readers if reader.source.namespace == namespace), self.readers[0]
        )

    def _own(self, session: Session) -> Session:
        self._sessions = [*self._sessions, session]
        if self._stop.is_set():
            session.abort()
        return session

    def _retry(self, call: Callable[[], T], passing: Callable[[BaseException], bool]) -> T:
        def report(error: BaseException, delay: float) -> None:
            self._opening_error = describe(error)
            log = logger(watcher=self._settings.name)
            log.warning("cannot start yet", error=self._opening_error, retry_in=round(delay, 1))

        def should_retry(error: BaseException) -> bool:
            return isinstance(error, Exception) and not isinstance(error, Interrupted) and passing(error)

        result = retrying(self._stop, should_retry, report, longest=5)(call)
        self._opening_error = None
        return result

    def _may_pass(self, error: BaseException) -> bool:
        # A start with no limit waits for its CRD, which may be installed at the same time.
        is_awaited = isinstance(error, UnknownKind) and self._settings.start_timeout is None
        return is_awaited or not (self._policy.strict and isinstance(error, ConfigError))

    def _discover(self) -> Resource:
        settings, session = self._settings, Session(self._site.credentials)
        self._sessions = []
        with contextlib.closing(self._own(session)):
            resource = self._site.resource(session, settings.kind, settings.api_version, fresh=True)
        if not {"list", "watch"} <= set(resource.verbs):
            raise ConfigError(
                f"{resource} cannot be watched: the server offers only {', '.join(resource.verbs)}.\n"
                "See kubectl api-resources --verbs=list,watch."
            )
        return resource

    def _open_journal(self, subject: Subject) -> Journal:
        settings, policy, clock = self._settings, self._policy, self._clock
        if self._stop.is_set() or not policy.may_run():
            raise Interrupted("the watcher is stopping")
        try:
            with contextlib.ExitStack() as undo:
                store: Store = self._spec._memory or MemoryStore()
                if settings.journal:
                    store = SqlStore(
                        settings.journal, settings.name, policy.leased, self._stop, self._wake, clock
                    )
                undo.callback(store.close)
                if settings.journal:
                    us = [Starter(settings.name, self._site.context, subject.server)]
                    settle_names(
                        settings.journal, self._spec._base_name, us, settings.adopt_journal, held=True
                    )
                journal = Journal(store, settings, subject, clock)
                if isinstance(store, SqlStore) and not journal.started and not settings.adopt_journal:
                    self._warn_of(store.unused_names(policy.siblings))
                undo.pop_all()
        except JournalUnavailable as error:
            if policy.start_is_awaited and settings.start_timeout is not None:
                raise error.at_start() from None
            raise
        self._store = store
        return journal

    def _warn_of(self, unused: Collection[str]) -> None:
        siblings = {self._settings.name, *self._policy.siblings}
        if unused := without_other_clusters(unused, siblings, self._site.context):
            logger(watcher=self._settings.name).warning(
                "starting afresh, in a journal that holds unused names. If this watcher was one of them, "
                "set its name to go on from there; `watcher journal reset` removes one",
                unused=sorted(unused)[:20],
            )

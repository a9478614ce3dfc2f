"""What feeds one watcher: its kinds, its journal, and a stream for each kind and namespace."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import info_of
from watcher.cluster.http.session import Session
from watcher.delivery.dispatcher import Dispatcher
from watcher.journal.admin import defaults
from watcher.journal.admin.names import Starter, settle_names, take_own_name, without_other_clusters
from watcher.journal.journal import Journal
from watcher.journal.records import Saved, Subject
from watcher.journal.sql.store import SqlStore
from watcher.journal.store import MemoryStore, Store
from watcher.model.coverage import namespace_of
from watcher.model.errors import (
    ConfigError,
    Interrupted,
    JournalBusy,
    JournalUnavailable,
    UnknownKind,
    WatcherError,
)
from watcher.model.events import split_key, split_resource, with_resource
from watcher.model.identity import ClusterIdentity
from watcher.model.observations import Resource
from watcher.model.resources import NO_KINDS, CompleteKinds, kind_name
from watcher.model.settings import ALL_NAMESPACES
from watcher.model.text import describe
from watcher.runtime.backoff import retrying
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger
from watcher.sources import matching as kinds
from watcher.sources.kind_watch import Follower
from watcher.sources.namespace_watch import NamespaceWatch, warn_of_idle_patterns
from watcher.sources.stream import Intake, Stream
from watcher.supervision.run_policy import RunPolicy
from watcher.supervision.status import KindStatus
from watcher.watch.reader import Idle, Reader

T = TypeVar("T")

_CATCH_UP_POLL = 0.02
_CATCH_UP_POLLS = 50
# The start goes on without the matched kinds that are still silent this long after all others.
_MATCH_PATIENCE = 3.0


class Streams:
    """`open`, `begin` and `close` belong to one thread. The rest is safe from any."""

    def __init__(
        self,
        spec: ChildSpec,
        policy: RunPolicy,
        clock: Clock,
        stop: threading.Event,
        wake: Callable[[], None],
        carry: Callable[[Iterator[Idle]], None],
    ) -> None:
        self.jobs: list[tuple[str, Callable[[], None]]] = []
        """What waits for a thread, and the role of each. `wake` is called for a new one."""
        self._spec = spec
        self._clock = clock
        self._settings = spec.settings
        self._info = info_of(spec.cluster)
        self._policy = policy
        self._wake = wake
        self._carry = carry
        self._stop = stop
        self._sessions: list[Session] = []
        self._discovery: Session | None = None
        """Kept for the first stream. A TLS handshake would leave 25 KB with that reader's thread."""
        self._store: Store | None = None
        self._default: defaults.JournalFile | None = None
        self._opening_error: str | None = None
        self._named: dict[str, Resource] = {}
        self._matched: list[Resource] = []
        self._follower: Follower | None = None
        self._namespaces: NamespaceWatch | None = None

    @property
    def readers(self) -> list[Reader]:
        return [stream.reader for stream in self._streams] + self._namespace_readers

    @property
    def awaited(self) -> list[Reader] | None:
        """The readers that the start must wait for, or None before there are any streams."""
        if self._follower is None and self._namespaces is None:
            return None
        named = [s.reader for s in self._streams if s.named and not (s.opened or s.finished)]
        return named + [reader for reader in self._namespace_readers if not reader.opened]

    @property
    def error(self) -> str | None:
        """Why changes are not being read. Matched kinds count only if all of them fail."""
        errors = [self._opening_error, self._store.error if self._store else None]
        errors += (reader.error for reader in self._namespace_readers)
        if follower := self._follower:
            streams = self._streams
            errors += (stream.error for stream in streams if stream.named)
            errors += (follower.absent.get(str(resource)) for resource in self._named.values())
            if all(stream.error for stream in streams):
                errors += (streams[0].error if streams else follower.error, *follower.absent.values())
        return next(filter(None, errors), None)

    @property
    def partial_error(self) -> str | None:
        """What is wrong with some of the kinds."""
        failing = [f"{kind}: {status.error}" for kind, status in self.kinds().items() if status.error]
        if len(failing) > 1:
            return f"{len(failing)} kinds are failing, such as {failing[0]}"
        return failing[0] if failing else self._follower.error if self._follower else None

    @property
    def reconnects(self) -> int:
        ended = self._follower.ended_reconnects if self._follower else 0
        return (
            ended
            + sum(s.reconnects for s in self._streams)
            + sum(r.reconnects for r in self._namespace_readers)
        )

    @property
    def repairs(self) -> int:
        ended = self._follower.ended_repairs if self._follower else 0
        return ended + sum(s.repairs for s in self._streams) + sum(r.repairs for r in self._namespace_readers)

    def kinds(self) -> dict[str, KindStatus]:
        if self._follower is None:
            return {}
        errors: dict[str, str | None] = dict(self._follower.absent)
        for stream in self._streams:
            errors[str(stream.resource)] = errors.get(str(stream.resource)) or stream.error
        objects = self._journal.objects_by_resource()
        return {kind: KindStatus(objects.get(kind, 0), errors[kind]) for kind in sorted(errors)}

    def complete_kinds(self) -> CompleteKinds:
        streams, shards = self._streams, self._policy.shards
        if shards and len(shards.held) < shards.count:
            return NO_KINDS
        return CompleteKinds((s.resource for s in streams), (s.resource for s in streams if not s.opened))

    @property
    def _streams(self) -> list[Stream]:
        return list(self._follower.streams.values()) if self._follower else []

    @property
    def _namespace_readers(self) -> list[Reader]:
        return [self._namespaces.reader] if self._namespaces else []

    def abort(self) -> None:
        self._stop.set()
        for session in self._sessions:
            session.abort()
        if self._follower:
            self._follower.abort()

    def open(self) -> tuple[Journal, str]:
        """Return the journal, and the name of its bare kind. Raise Interrupted after `abort`."""
        settings = self._settings
        if not settings.outbox:
            self._named, self._matched = self._retry(self._discover, self._may_pass)
        resources = list(self._named.values())
        scopes = settings.namespace_filter.terms if settings.namespace_filter else settings.namespaces
        self._is_namespaced = bool(settings.kinds.patterns) or any(r.namespaced for r in resources)
        subject = Subject(
            self._info.credentials.server,
            settings.kind if settings.outbox else kinds.canonical(settings.kinds, resources),
            scopes if self._is_namespaced else (ALL_NAMESPACES,),
            settings.label_selector,
            settings.field_selector,
            settings.metadata_only,
            self._retry(self._identify, self._may_pass) if settings.journal else ClusterIdentity(),
        )
        journal = self._retry(
            lambda: self._open_journal(subject), lambda e: isinstance(e, JournalUnavailable)
        )
        self._journal = journal
        discovered = {str(resource): resource for resource in (*self._matched, *resources)}
        return journal, kind_name(journal.bare_kind, discovered)

    def watch_namespaces(self) -> None:
        """Start the watch that a selector needs. `begin` must wait until it is no longer `awaited`."""
        settings, scope = self._settings, self._settings.namespace_filter
        if scope and scope.selector and self._is_namespaced:
            held = filter(scope.allows_name, set(map(namespace_of, self._journal.keys())))
            self._namespaces = NamespaceWatch(
                self._info, settings, scope, held, self._stop, self._clock, self._scope_changed, self._wake
            )
            self._own(self._namespaces.reader.source.session)
            self.jobs.append(("namespaces", partial(self._namespaces.run, self._policy.strict)))
        elif scope and self._is_namespaced:
            session = self._own(Session(self._info.credentials))
            self.jobs.append(("namespaces", partial(warn_of_idle_patterns, self._info, session, settings)))

    def begin(self, dispatcher: Dispatcher) -> None:
        if self._settings.outbox:
            return
        if self._namespaces:
            self._namespaces.warn_if_empty()
        intake = Intake(self._info, self._journal, dispatcher, self._clock, self._namespaces, self._wake)
        self._follower = Follower(intake, self._settings, self._named, self._stop, self._start)
        self._began = self._clock.now()
        self._follower.begin(self._matched)
        if self._stop.is_set():
            self._follower.abort()
        elif self._follower.is_needed:
            self.jobs.append(("kinds", self._follower.run))

    def matches_awaited_until(self) -> float | None:
        """Return until when the start should wait for matched kinds, or None if it need not."""
        streams = self._streams
        if all(stream.named or stream.opened or stream.has_failed or stream.finished for stream in streams):
            return None
        listing = [stream.reader.heard or 0 for stream in streams if not stream.opened]
        opened = [stream.reader.resumed_at for stream in streams if stream.reader.opened]
        until = max([self._began, *listing, *opened]) + _MATCH_PATIENCE
        return until if until > self._clock.now() else None

    def _start(self, stream: Stream) -> None:
        strict = self._policy.strict and stream.named and not (self._follower and self._follower.has_begun)

        if discovery := self._discovery:
            stream.reader.source.session.take_connections(discovery)
            self._discovery = None

        def read() -> Iterator[Idle]:
            yield from stream.run(strict, tells_idle=self._policy.parking is not None)
            if self._follower:
                self._follower.wake()

        self.jobs.append((f"reader {stream.id.replace('//', ' ')}".strip(), partial(self._carry, read())))
        self._wake()

    def _scope_changed(self, namespace: str) -> None:
        for stream in self._streams:
            stream.scope_changed(namespace)

    def close(self, snapshot: Callable[[], Saved]) -> None:
        if self._discovery:
            self._discovery.close()
        # A reader that never got its thread may have taken that connection.
        for stream in self._streams:
            stream.reader.source.session.close()
        if isinstance(self._store, MemoryStore) and self._spec._memory:
            self._store.saved = snapshot()
        if self._store:
            self._store.close()

    def covers(self, namespace: str) -> bool:
        """Whether a namespace is in the scope now."""
        if self._namespaces:
            return self._namespaces.membership.is_inside(namespace)
        if scope := self._settings.namespace_filter:
            return scope.allows_name(namespace)
        return self._settings.has_all_namespaces or namespace in self._settings.namespaces

    def has_taken_in(self, namespace: str) -> bool:
        return self.covers(namespace) and all(stream.has_taken_in(namespace) for stream in self._streams)

    # What a revisit asks: see `Freshness`.

    def is_failing(self, key: str) -> bool:
        stream = self._stream_of(key)
        return stream is None or stream.error is not None or not stream.reader.opened

    def has_had_a_gap(self, key: str, since: float) -> bool:
        stream = self._stream_of(key)
        return stream is None or stream.reader.resumed_at > since

    def confirm(self, key: str) -> bool:
        namespace, name = split_key(key)
        if (stream := self._stream_of(key)) is None:
            return False
        try:
            present = stream.reader.source.version_of(name, namespace)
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

    def _stream_of(self, key: str) -> Stream | None:
        streams = self._follower.streams if self._follower else {}
        everywhere = with_resource(split_resource(key)[0], ALL_NAMESPACES)
        return streams.get(everywhere + namespace_of(key)) or streams.get(everywhere)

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

    def _discover(self) -> tuple[dict[str, Resource], list[Resource]]:
        """Return the named kinds, and those that the patterns match."""
        settings, scope, session = self._settings, self._settings.kinds, Session(self._info.credentials)
        self._sessions = []
        with contextlib.closing(self._own(session)):
            named = {
                name: self._info.resource(session, name, settings.api_version, fresh=True)
                for name in scope.names
            }
            catalog = self._info.catalog(session, fresh=True) if scope.patterns else None
            self._discovery = self._discovery or Session(self._info.credentials)
            self._discovery.take_connections(session)
        self._sessions = []
        for resource in named.values():
            kinds.check_watchable(resource)
        if catalog is None:
            return named, []
        matched, log = kinds.matched_kinds(settings, catalog), logger(watcher=settings.name)
        for pattern in kinds.idle_patterns(scope, matched):
            log.warning("no kind matches yet; waiting for one", kind=pattern)
        for exclusion in kinds.idle_exclusions(scope, catalog):
            log.warning("an exclusion matches no kind; check its spelling", kind=exclusion)
        return named, matched

    def _identify(self) -> ClusterIdentity:
        self._discovery = self._discovery or Session(self._info.credentials)
        self._sessions = []
        identity = self._info.identity(self._own(self._discovery))
        self._sessions = []
        return identity

    def _open_journal(self, subject: Subject) -> Journal:
        settings, policy, clock = self._settings, self._policy, self._clock
        if self._stop.is_set() or not policy.may_run():
            raise Interrupted("the watcher is stopping")
        try:
            with contextlib.ExitStack() as undo:
                store: Store = self._spec._memory or MemoryStore()
                if location := self._locate(subject):
                    store = SqlStore(
                        location,
                        settings.name,
                        policy.leased,
                        self._stop,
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

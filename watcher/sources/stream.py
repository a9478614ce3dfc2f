"""One stream: a kind in one namespace or in all, read into the journal on a thread of its own."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from msgspec import Struct

from watcher.cluster import advice
from watcher.cluster.http.session import Session
from watcher.cluster.info import ClusterInfo
from watcher.delivery.dispatcher import Dispatcher
from watcher.journal.journal import Journal
from watcher.journal.records import Entry
from watcher.journal.shard_positions import ShardPositions, Unlisted, in_order
from watcher.model.coverage import Coverage, namespace_of
from watcher.model.errors import ApiError, ConfigError, Interrupted, UnknownKind, Unreachable, Unreadable
from watcher.model.events import with_resource
from watcher.model.observations import Listed, Observation, Relisting, Resource, Rewound, StreamItem, Watched
from watcher.model.settings import ALL_NAMESPACES, Settings
from watcher.model.shards import Shards
from watcher.model.text import describe
from watcher.runtime.backoff import retrying
from watcher.runtime.bell import Flag
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger
from watcher.sources.namespace_watch import NamespaceWatch
from watcher.watch.list_watch import ListWatch, in_the_future, position_lost
from watcher.watch.machine import first_state
from watcher.watch.reader import Idle, Reader

# Up to so many namespaces are listed one by one, and more in one list of the whole cluster.
_LISTS_BY_NAMESPACE = 5
_NAMES_CACHED = 4096
# How often the position is committed while all changes are other replicas'.
_POSITION_INTERVAL = 1.0


class Intake(Struct, frozen=True):
    """What all streams of one watcher use."""

    info: ClusterInfo
    journal: Journal
    dispatcher: Dispatcher
    clock: Clock
    namespaces: NamespaceWatch | None
    wake: Callable[[], None]
    """Has the run look at the streams again."""


class _KindSource(ListWatch):
    def __init__(self, stream: "Stream", info: ClusterInfo, settings: Settings) -> None:
        super().__init__(info, settings, stream.resource, stream.namespace)
        self._stream = stream

    def check(self, position: str) -> None:
        super().check(self._stream.highest_position(position))

    def rediscover(self) -> None:
        with contextlib.suppress(UnknownKind):
            super().rediscover()
        stream = self._stream
        stream.resource = self._resource
        # If only the version that was asked for has gone, the stream stays, and shows the error.
        if stream.follows and str(stream.resource) not in map(
            str, self._info.catalog(self.session).resources
        ):
            stream.end()

    def explain(self, error: Exception) -> Exception:
        status, resource = getattr(error, "status", None), self._resource
        self._stream.failed(throttled=status == 429)
        if isinstance(error, ApiError) and status == 403 and self._stream.is_filtered:
            cure = "A pattern or selector watches all namespaces. List the namespaces' names"
            where, verbs = " in all namespaces", ["list", "watch"]
            return advice.forbidden(error, resource.group, resource.plural, where, verbs, cure)
        return super().explain(error)


class Stream:
    """`run` belongs to one thread at a time, and the rest is safe from any.

    When a namespace enters or leaves, the watch is closed, the journal is brought in line with the scope at
    the committed position, and a new watch goes on from there. So no list can race the watch.

    `settings` name this kind alone. If `follows`, the stream ends when the server no longer has the kind.
    """

    def __init__(
        self,
        intake: Intake,
        settings: Settings,
        resource: Resource,
        namespace: str,
        named: bool,
        follows: bool,
    ) -> None:
        journal, scope = intake.journal, settings.namespace_filter if resource.namespaced else None
        self.resource = resource
        self.namespace = namespace
        self.named = named
        self.follows = follows
        self.is_filtered = scope is not None
        self.finished = False
        self.has_failed = False
        """Whether a request has failed, other than by being asked to come again in a moment."""
        self._prefix = journal.prefix(str(resource))
        self.id = with_resource(self._prefix, namespace)
        self._intake = intake
        self._journal = journal
        self._shards = journal.shard_positions
        self._settings = settings
        self._namespaces = intake.namespaces if scope else None
        self._is_inside: Callable[[str], bool] = lambda name: True
        if self._namespaces:
            self._is_inside = self._namespaces.membership.is_inside
        elif scope:
            self._is_inside = lru_cache(_NAMES_CACHED)(scope.allows_name)
        self._coverage = Coverage(self._is_inside, journal.uid)
        if scope:
            self._coverage.held = set(map(namespace_of, journal.keys_of(self.id)))
        # Labels may have changed while we were down.
        self._unswept = self._namespaces is not None or journal.is_unswept(self.id)
        self._changes_seen = -1
        self._position_due = 0.0
        self._ended = Flag()
        self._is_watching = False
        self._error: str | None = None
        self._was_opened = False
        self._earlier_reconnects = self._earlier_repairs = 0
        self._renew(journal.position(self.id))

    @property
    def opened(self) -> bool:
        return self._was_opened or self.reader.opened

    @property
    def error(self) -> str | None:
        return self.reader.error or (None if self.reader.opened else self._error)

    @property
    def reconnects(self) -> int:
        return self._earlier_reconnects + self.reader.reconnects

    @property
    def repairs(self) -> int:
        return self._earlier_repairs + self.reader.repairs

    def highest_position(self, position: str) -> str:
        """Return the position that the server must have reached. A shard may be ahead of the watch."""
        return max([position, *self._shards.by_position(self.id)], key=in_order) if self._shards else position

    def run(self, strict: bool, tells_idle: bool) -> Iterator[Idle]:
        """Read until it has ended. If `strict`, raise what a person must fix before the first watch.

        If `tells_idle`, a plain stream yields when it has nothing to read, and any thread may resume it.
        """

        def should_retry(error: BaseException) -> bool:
            if isinstance(error, ConfigError):
                return self.opened or not strict
            return isinstance(error, ApiError | Unreachable | Unreadable)

        with contextlib.suppress(Interrupted):
            if self._prefix or self.is_filtered or self._unswept or self._shards:
                while not self._ended.is_set():
                    retrying(self._ended, should_retry, self._report)(self._read, strict)
            elif tells_idle:
                yield from self._read_until_idle(strict)
            else:
                self._read_all(strict)
        # Not after an error: the start waits for no finished stream, and could succeed before it is told.
        self.finished = True

    def end(self) -> None:
        self._ended.set()
        self._interrupt()

    def has_taken_in(self, namespace: str) -> bool:
        """Whether the journal has the objects of a namespace that may have entered just now."""
        return self._is_watching and not self._coverage.is_stale(namespace)

    def scope_changed(self, namespace: str) -> None:
        if self._is_watching and self._coverage.is_stale(namespace):
            self._interrupt()

    def failed(self, throttled: bool) -> None:
        if not throttled and not self.has_failed:
            self.has_failed = True
            self._intake.wake()

    def _interrupt(self) -> None:
        stop, session = self._current
        stop.set()
        session.abort()

    def _renew(self, position: str | None) -> None:
        intake, stop = self._intake, Flag()
        source = _KindSource(self, intake.info, self._settings)
        exact = None if self._journal.started else self._settings.resource_version
        self._current = (stop, source.session)
        state, kind = first_state(position, exact), str(self.resource) if self.follows else None
        self.reader = Reader(self._settings.name, source, state, stop, intake.clock, kind)
        if self._ended.is_set():
            self._interrupt()

    def _replace_reader(self, position: str | None) -> None:
        self._was_opened, self._error = self.opened, self.error
        reconnects, repairs, old = self.reconnects, self.repairs, self.reader
        self._renew(position)
        self._earlier_reconnects, self._earlier_repairs = reconnects, repairs
        old.source.session.close()

    def _read_all(self, strict: bool) -> None:
        dispatcher = self._intake.dispatcher
        # A durable journal can keep a commit waiting, and an invoker's idle worker has no thread.
        is_wanted = not (self._journal.store.durable or self._settings.stateless)
        with (
            dispatcher.shared_watch.place(is_wanted) as is_shared,
            contextlib.closing(self.reader.items(strict, is_shared)) as items,
        ):
            dispatcher.consume(dispatcher.shared_watch.share(items))

    def _read_until_idle(self, strict: bool) -> Iterator[Idle]:
        with contextlib.closing(self.reader.items(strict, tells_idle=True)) as items:
            for item in items:
                if isinstance(item, Idle):
                    yield item
                else:
                    self._intake.dispatcher.consume([item])
                # Or a page of a list would stay in memory while the next is read.
                del item

    def _read(self, strict: bool) -> None:
        """Read until the scope changes."""
        position, source = self._journal.position(self.id), self.reader.source
        try:
            if self._shards and (unlisted := self._shards.next_unlisted(self.id)):
                with self._rediscovering():
                    self._list_alone(unlisted)
                return
            if position is not None:
                try:
                    with self._rediscovering():
                        self._sweep(position)
                except ApiError as error:
                    self._relist_after(error)
                    position = None
            self._is_watching = position is not None
            if not (self._is_watching and self._is_stale()):
                with contextlib.closing(self.reader.batches(strict and not self.opened)) as items:
                    self._intake.dispatcher.consume(self._admitted(items))
        except Interrupted:
            if not self._current[0].is_set():
                raise
        except ApiError as error:
            raise source.explain(error) from None
        finally:
            self._is_watching = False
            self._replace_reader(self._journal.position(self.id))

    @contextlib.contextmanager
    def _rediscovering(self) -> Iterator[None]:
        """For requests that are not the reader's. The kind may be gone, or have another version now."""
        try:
            yield
        except ApiError as error:
            if error.status == 404:
                self.reader.source.rediscover()
            raise

    def _list_alone(self, unlisted: Unlisted) -> None:
        source, token = self.reader.source, None
        if exact := self._settings.resource_version if unlisted.origin == "initial" else None:
            source.check_start(exact)
        while True:
            page, first = source.page(token, exact), token is None
            self.reader.heard, token = self._intake.clock.now(), page.token
            ours = _of(unlisted.shards, page.observations)
            self._prepare(ours)
            listed = (self.id, self._admit(ours, True), first, None if token else page.version)
            self._intake.dispatcher.commit_with(partial(self._journal.listed, *listed, unlisted))
            if not token:
                return

    def _give_up_lowest(self) -> list[Entry]:
        assert self._shards
        self._shards.give_up_lowest(self.id)
        return []

    def _relist_after(self, error: ApiError) -> None:
        """Raise the error unless it says that the position is lost."""
        if not position_lost(error):
            raise error
        if in_the_future(error):
            self._intake.dispatcher.consume([Rewound()])
        self._earlier_repairs += 1
        self._log("cannot list at the stream's position; listing again to deliver the difference")
        self._replace_reader(None)

    def _admitted(self, items: Iterable[StreamItem]) -> Iterator[StreamItem]:
        """Yield the items as the journal takes them. End when the scope has changed."""
        for item in items:
            if isinstance(item, Listed):
                if item.first and self._shards and len(self._shards.by_position(self.id)) > 1:
                    # A list would hide the changes that the shards ahead can still be shown one by one.
                    self._intake.dispatcher.commit_with(self._give_up_lowest)
                    return
                if item.first:
                    self._is_watching = False
                    self._coverage.forget()
                item.observations[:] = _of(self._journal.shards, item.observations)
                self._prepare(item.observations)
                yield Listed(self.id, self._admit(item.observations, True), item.first, item.version)
                if item.version is not None:
                    self._unswept, self._is_watching, self._changes_seen = False, True, -1
            elif isinstance(item, Watched):
                if self._shards and item.observations and not self._keep_ours(self._shards, item):
                    continue
                self._prepare(item.observations)
                if self._is_stale():
                    return
                admitted = self._admit(item.observations, False)
                yield Watched(self.id, admitted, item.position)
                self._leave(self._coverage.have_caught_up(admitted))
            else:
                yield item
            if self._is_watching and self._is_stale():
                return
            # Or a page of a list would stay in memory while the next is read.
            del item

    def _keep_ours(self, shards: ShardPositions, batch: Watched) -> bool:
        """Drop other replicas' changes. Return whether what is left is worth a commit."""
        batch.observations[:] = shards.news(self.id, batch.observations)
        now = self._intake.clock.now()
        if is_worth_it := bool(batch.observations) or now >= self._position_due:
            self._position_due = now + _POSITION_INTERVAL
        return is_worth_it

    def _prepare(self, observations: list[Observation]) -> None:
        for seen in observations if self._prefix else ():
            seen.key = with_resource(self._prefix, seen.key)
        if self._namespaces:
            self._namespaces.look_up({namespace_of(seen.key) for seen in observations}, self.reader.source)

    def _admit(self, observations: list[Observation], listed: bool) -> list[Observation]:
        if not self.is_filtered:
            return observations
        admitted = self._coverage.admit(observations, listed)
        if not listed and not self._namespaces:
            # A name never changes sides, so there is nothing to come back to.
            self._coverage.held.clear()
            self._coverage.skipped.clear()
        return admitted

    def _is_stale(self) -> bool:
        changes = self._namespaces.changes if self._namespaces else 0
        if changes == self._changes_seen:
            return False
        if self._namespaces:
            self._coverage.prune(self._namespaces.membership.is_remembered)
        if self._coverage.entering() or self._coverage.exiting():
            return True
        self._changes_seen = changes
        return False

    # Entries and exits.

    def _sweep(self, position: str) -> None:
        coverage = self._coverage
        if self._unswept and self.resource.namespaced:
            self.reader.source.check(position)
            self._enter(position, [self.namespace])
        elif entering := coverage.entering():
            coverage.entered(entering)
            try:
                self._enter(position, _cheapest(entering))
            except BaseException:
                coverage.skipped |= entering
                raise
        if exiting := coverage.exiting():
            self._exit(exiting)
        if self._unswept:
            self._intake.dispatcher.commit_with(partial(self._journal.swept, self.id))
            self._unswept = False

    def _enter(self, position: str, namespaces: list[str]) -> None:
        """Emit the objects that were there at the position, and that the journal lacks."""
        dispatcher = self._intake.dispatcher
        if dispatcher.delivering:
            dispatcher.consume([Relisting()])
        for at, shards in self._shards.by_position(self.id).items() if self._shards else [(position, None)]:
            for page in self._pages(self._settings, namespaces, at):
                self._prepare(ours := _of(shards, page))
                admitted = self._coverage.admit(ours, False) if self.is_filtered else ours
                dispatcher.commit_with(partial(self._journal.entered, admitted))

    def _exit(self, namespaces: set[str]) -> None:
        """Let the objects that still exist leave, each after its last change. The watch shows the rest go."""
        journal, unchanged = self._journal, []
        for page in self._pages(replace(self._settings, metadata_only=True), _cheapest(namespaces), None):
            for seen in page:
                key = with_resource(self._prefix, seen.key)
                if namespace_of(key) in namespaces and journal.uid(key) == seen.uid:
                    if journal.version(key) == seen.version:
                        unchanged.append(key)
                    else:
                        self._coverage.leaving[key] = seen.version
        self._leave(unchanged)
        self._coverage.exited(namespaces)

    def _leave(self, keys: list[str]) -> None:
        if keys:
            self._intake.dispatcher.commit_with(partial(self._journal.left, keys))

    def _pages(
        self, settings: Settings, namespaces: Iterable[str], exact: str | None
    ) -> Iterator[list[Observation]]:
        for namespace in namespaces:
            session = self.reader.source.session
            for page in pages(self._intake.info, session, settings, self.resource, namespace, exact):
                self.reader.heard = self._intake.clock.now()
                yield page

    def _report(self, error: BaseException, delay: float) -> None:
        self._error = describe(error)
        self._earlier_reconnects += 1
        self.failed(throttled=getattr(error, "status", None) == 429)
        self._log("the stream failed", error=self._error, retry_in=round(delay, 1))

    def _log(self, warning: str, **fields: object) -> None:
        logger(watcher=self._settings.name).warning(warning, kind=str(self.resource), **fields)


def pages(
    info: ClusterInfo,
    session: Session,
    settings: Settings,
    resource: Resource,
    namespace: str,
    exact: str | None = None,
) -> Iterator[list[Observation]]:
    """Yield a consistent list, or the one at exactly this version."""
    source, token = ListWatch(info, settings, resource, namespace), None
    source.session = session
    while True:
        page = source.page(token, exact)
        if exact and page.version != exact:
            raise ApiError(410, f"the server does not list {resource} at a given resourceVersion")
        yield page.observations
        if not (token := page.token):
            return


def _of(shards: Shards | None, observations: list[Observation]) -> list[Observation]:
    return [seen for seen in observations if shards.has(seen.key)] if shards else observations


def _cheapest(namespaces: set[str]) -> list[str]:
    return sorted(namespaces) if len(namespaces) <= _LISTS_BY_NAMESPACE else [ALL_NAMESPACES]

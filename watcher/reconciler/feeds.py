"""Runs an `Engine` against a real cluster. Each cache is fed by a small watcher of its own."""

import contextlib
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from watcher.behaviour.batch import BatchWatcher
from watcher.behaviour.spec import ChildSpec
from watcher.model.errors import Interrupted
from watcher.model.events import DELETED, Event, split_key
from watcher.model.outcomes import SYNCED
from watcher.reconciler.cache import Declaration, RelatedCache
from watcher.reconciler.engine import Engine
from watcher.reconciler.server import ClusterServer
from watcher.runtime.bell import Bell
from watcher.sources.cluster import Streams
from watcher.supervision.group import WorkerGroup
from watcher.supervision.run import Run
from watcher.supervision.run_policy import RunPolicy


class _Filler(BatchWatcher["_WatchedFeed"]):
    existing = True

    def handle_batch(self, events: list[Event], feed: "_WatchedFeed") -> None:
        try:
            for event in events:
                feed.cache.update(event.obj, event.type is DELETED, event.raw)
        except Exception as error:
            # A cache that went on with a change missing would be wrong without a sign.
            feed.fail(error)

    def handle_info(self, message: Any, feed: "_WatchedFeed") -> None:
        if message is SYNCED:
            feed.is_full = True
            feed.notify()


def cache_spec(
    spec: ChildSpec, name: str, declaration: Declaration, selector: str = "", feed: object = None
) -> ChildSpec:
    """Describe the small watcher that fills one of a watcher's caches."""
    return _Filler.child_spec(
        feed,
        cluster=spec.cluster,
        name=name,
        kind=declaration.kind,
        api_version=declaration.api_version,
        namespace=declaration.options.get("namespace", spec.options["namespace"]),
        label_selector=selector,
        metadata_only=declaration.metadata_only,
        start_timeout=spec.settings.start_timeout,
    )


class _WatchedFeed:
    def __init__(
        self,
        cache: RelatedCache,
        group: WorkerGroup,
        outer: Streams,
        policy: RunPolicy,
        owner: object,
        notify: Callable[[], None],
    ) -> None:
        self.cache = cache
        self.is_full = False
        self.notify = notify
        self._group = group
        own = cache_spec(group.dependencies.spec, cache.name, cache.declaration, cache.selector, self)
        self._outer = outer
        self._follows_labels = bool(own.settings.namespace_filter and own.settings.namespace_filter.selector)
        self._filled: set[str] = set()
        self.run = Run(own, replace(policy, leased=False, caller_loop=None, shards=None), owner, notify)

    def serve(self) -> None:
        if error := self.run.run().error:
            raise error

    def fail(self, error: Exception) -> None:
        if not isinstance(error, Interrupted):
            self._group.fail(error)

    def is_failing(self) -> bool:
        return self.run.group.ended or self.run.stream_error is not None

    def covers(self, namespace: str) -> bool:
        return self.run.streams.covers(namespace)

    def is_filling(self, namespace: str) -> bool:
        if not self._follows_labels:
            return False
        if not self.covers(namespace):
            self._filled.discard(namespace)
            # The watcher's own watch of the namespaces may be ahead of ours.
            return "namespace" not in self.cache.declaration.options and self._outer.covers(namespace)
        if namespace not in self._filled and self.run.streams.has_taken_in(namespace):
            pending = self.run.group.dispatcher.pending()
            if all(entry.origin == "watch" or split_key(entry.key)[0] != namespace for entry in pending):
                self._filled.add(namespace)
        return namespace not in self._filled


class Feeds:
    """See `Extension` in supervision/extension.py."""

    def __init__(
        self,
        group: WorkerGroup,
        streams: Streams,
        policy: RunPolicy,
        owner: object,
        notify: Callable[[], None],
    ) -> None:
        self._group = group
        self._bell = Bell()
        self._engine = Engine(
            group, ClusterServer(group.dependencies.cluster), streams.covers, self._bell.ring
        )
        caches = self._engine.runtime.caches
        self._feeds = {
            name: _WatchedFeed(its, group, streams, policy, owner, notify) for name, its in caches.items()
        }

    @property
    def error(self) -> str | None:
        errors = ((name, feed.run.stream_error) for name, feed in self._feeds.items())
        return next((f"{name}: {error}" for name, error in errors if error), None)

    def start(
        self, start_thread: Callable[[str, Callable[[], None]], object], wait: Callable[[float | None], None]
    ) -> None:
        for name, feed in self._feeds.items():
            start_thread(f"cache {name}", feed.serve)
        while filling := [feed.run for feed in self._feeds.values() if not feed.is_full]:
            if self._group.ended:
                raise Interrupted("the watcher is stopping")
            left = min(filter(None, map(Run.enforce_start_timeout, filling)), default=None)
            wait(None if left is None else self._group.dependencies.clock.now() + left)
        for feed in self._feeds.values():
            self._engine.attach(feed.cache, feed)
        self._engine.begin()
        if self._engine.loop:
            start_thread("janitor", self._clean_up)

    def stop(self) -> None:
        self._bell.ring()
        for feed in self._feeds.values():
            feed.run.group.stop()

    def _clean_up(self) -> None:
        clock = self._group.dependencies.clock
        with contextlib.suppress(Interrupted):
            while not self._group.ended:
                due = self._engine.tick()
                self._bell.wait(None if due is None else due - clock.now())


def has_engine(cls: type) -> bool:
    """Whether a watcher's class is a Reconciler or has a `Related`."""
    return getattr(cls, "_watcher_extension", None) is Feeds

"""The work that belongs to no object in the journal: orphans, stranded finalizers and unconfirmed writes."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Hashable
from functools import partial

from watcher.model.errors import Interrupted, WatcherError
from watcher.model.events import decode
from watcher.model.logs import describe
from watcher.model.settings import ALL_NAMESPACES
from watcher.reconciler import finalizers
from watcher.reconciler.cache import ALL, Item, Query, RelatedCache
from watcher.reconciler.children import is_deleting
from watcher.reconciler.marks import can_refer, split_owner
from watcher.reconciler.runtime import Runtime
from watcher.reconciler.server import key_of

# An owner that exists outside our selectors sends no event when it goes.
LOOK_AGAIN = 300.0
CONFIRM_AFTER = 10.0

Job = Callable[[], float | None]
"""It returns the seconds after which it is to run again, if it is."""


class Janitor:
    """`tick` belongs to one thread, and the rest is safe from any. `notify()` has that thread call `tick`."""

    def __init__(self, runtime: Runtime, notify: Callable[[], None]) -> None:
        self._runtime = runtime
        self._notify = notify
        self._clock = runtime.dependencies.clock
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, tuple[int, Job, int]] = {}
        """For each name, the ticket of its turn, the job, and its failures in a row."""
        self._turns: list[tuple[float, int, Hashable]] = []
        self._tickets = itertools.count()

    def begin(self, finalizer: str | None) -> None:
        """Call it once the journal and the caches are full."""
        runtime, settings = self._runtime, self._runtime.dependencies.spec.settings
        runtime.on_child = self._suspect
        for cache in runtime.owned:
            for item in cache.select(Query(cache, (ALL,))):
                self._suspect(cache, item)
        if runtime.owned:
            self._schedule("confirm", self._confirm_writes, CONFIRM_AFTER)
        namespace_selector = settings.namespace_filter and settings.namespace_filter.selector
        if finalizer and (settings.label_selector or settings.field_selector or namespace_selector):
            for name, resource in runtime.dependencies.journal.resources.copy().items():
                for namespace in settings.namespaces if resource.namespaced else (ALL_NAMESPACES,):
                    self._schedule(
                        (name, namespace), partial(self._release_strays, finalizer, name, namespace)
                    )

    def owner_left(self, owner: str) -> None:
        for cache in self._runtime.owned:
            for item in cache.select(Query(cache, (("owner", owner),))):
                self._suspect(cache, item)

    def tick(self) -> float | None:
        """Do what is due, and return when to be called next. This blocks on the server."""
        dependencies = self._runtime.dependencies
        while dependencies.may_run():
            with self._lock:
                if (due := self._turns[0][0] if self._turns else math.inf) > self._clock.now():
                    return None if due == math.inf else due
                _, ticket, name = heapq.heappop(self._turns)
                if self._jobs.get(name, (None,))[0] != ticket:
                    continue
                _, job, failures = self._jobs.pop(name)
            try:
                again, failures = job(), 0
            except Interrupted:
                raise
            except WatcherError as error:
                again, failures = self._clock.delay(failures + 1), failures + 1
                why = dependencies.redactor.hide(describe(error))
                dependencies.log().warning("cannot clean up yet", error=why, retry_in=round(again, 1))
            if again is not None and name not in self._jobs:
                self._schedule(name, job, again, failures)
            # The next job would most likely fail in the same way.
            if failures:
                return self._clock.now() + self._clock.delay(1)
        return None

    def _schedule(self, name: Hashable, job: Job, after: float = 0.0, failures: int = 0) -> None:
        with self._lock:
            self._jobs[name] = (ticket := next(self._tickets), job, failures)
            heapq.heappush(self._turns, (self._clock.now() + after, ticket, name))
        if not after:
            self._notify()

    def _suspect(self, cache: RelatedCache, item: Item) -> None:
        if self._missing_owner(item):
            self._schedule((cache, item.key), partial(self._delete_if_orphan, cache, item.key))

    def _missing_owner(self, item: Item) -> tuple[str, str] | None:
        """Return the child's owner, if that would be ours and the journal lacks it."""
        owner = split_owner(item.owner or "")
        # The others are the garbage collector's, which also knows of `--cascade=orphan`.
        if owner is None or can_refer(item.key, owner[1]):
            return None
        place = self._runtime.place_of(*owner)
        return None if place is None or place in self._runtime.dependencies.journal else owner

    def _delete_if_orphan(self, cache: RelatedCache, key: str) -> float | None:
        runtime, item = self._runtime, cache.get(key)
        if item is None or (owner := self._missing_owner(item)) is None:
            return None
        child = decode(item.raw)
        if not runtime.marks.may_delete(child) or is_deleting(child):
            return None
        if runtime.server.find(*owner) is not None:
            return LOOK_AGAIN
        runtime.check_may_write()
        # If the child has changed meanwhile, the deletion is refused and the change makes it a suspect again.
        if runtime.server.delete(child):
            runtime.dependencies.log().info(
                "deleted an orphan", kind=child["kind"], child=key, owner=item.owner
            )
        return None

    def _release_strays(self, finalizer: str, resource: str, namespace: str) -> None:
        """An object that left the selectors while we were down may be in no journal."""
        runtime, scope = self._runtime, self._runtime.dependencies.spec.settings.namespace_filter
        for obj in runtime.server.list_metadata(resource, namespace or None):
            if not runtime.is_in_our_shards(key_of(obj)):
                continue
            place, home = runtime.place_of(resource, key_of(obj)), obj["metadata"].get("namespace")
            if place is None:
                # Only a namespace that has lost its labels was ever ours.
                if not (scope and home and scope.allows_name(home) and not runtime.covers(home)):
                    continue
            elif place in runtime.dependencies.journal:
                continue
            # Another watcher may use the same finalizer, for the objects that its own selector picks.
            if finalizers.has_finalizer(obj, finalizer) and any(
                f'v:"{finalizer}"' in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:finalizers", ())
                for entry in runtime.marks.entries(obj)
            ):
                finalizers.release(runtime, resource, obj, finalizer)

    def _confirm_writes(self) -> float:
        runtime, now = self._runtime, self._clock.now()
        for cache in runtime.caches.values():
            for item in () if cache.feed.is_failing() else cache.unconfirmed(now - CONFIRM_AFTER, now):
                resource = cache.resource
                if found := runtime.server.find(
                    str(resource), item.key, resource.api_version, cache.selector
                ):
                    cache.overlay(found, now)
                else:
                    cache.withdraw(item)
        return CONFIRM_AFTER

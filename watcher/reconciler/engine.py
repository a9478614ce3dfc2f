"""`Engine`: a watcher's caches and, for a Reconciler, its loop.

It starts no thread, and all its I/O goes through a `Server`. Whoever runs it does this, in order:

1. Make it before the first `init`.
2. Once the journal is attached, `attach` a `Feed` to each of `runtime.caches`, and call the cache's `update`
   for every object that matches its `selector`, and from then on for every change.
3. `begin`, and then let the lender deliver.
4. `tick` at the time that it last returned, and after each `notify`.
"""

from collections.abc import Callable

from watcher.delivery.intake import Intake
from watcher.model.errors import ConfigError
from watcher.reconciler.cache import Feed, RelatedCache
from watcher.reconciler.loop import ReconcileLoop
from watcher.reconciler.runtime import Runtime
from watcher.reconciler.server import Server
from watcher.sources.source import Delivery


class Engine:
    def __init__(self, delivery: Delivery, server: Server, notify: Callable[[], None]) -> None:
        dependencies = delivery.dependencies
        self.runtime = Runtime(delivery, server)
        self.loop = (
            ReconcileLoop(self.runtime, notify)
            if "reconcile" in dependencies.spec.cls._watcher_hooks
            else None
        )
        self._caches_filled = delivery.caches_filled
        if self.runtime.owned and not self.loop:
            raise ConfigError(
                f"{self.runtime.owned[0].name} is Owned, which only a Reconciler can have. "
                "Subclass Reconciler, or use Related."
            )
        dependencies.engine, dependencies.caches_are_full = self, False

    def attach(self, cache: RelatedCache, feed: Feed) -> None:
        declaration = cache.declaration
        cache.feed = feed
        cache.resource = self.runtime.server.resource(declaration.kind, declaration.api_version)
        if declaration.owned and declaration.metadata_only and str(cache.resource) == "secrets":
            raise ConfigError(f"{cache.name} must see a Secret's values to compare them. Drop metadata_only.")

    def begin(self, intake: Intake) -> None:
        self.runtime.intake = intake
        if self.loop:
            self.loop.begin()
        self._caches_filled()

    def tick(self) -> float | None:
        return self.loop.janitor.tick() if self.loop else None

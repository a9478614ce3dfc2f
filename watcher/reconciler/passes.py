"""One call of `reconcile` or `finalize`: what it reads, writes and wants written."""

import msgspec

from watcher.model.errors import WatcherError
from watcher.reconciler.cache import Query, RelatedCache
from watcher.reconciler.marks import owner_name
from watcher.reconciler.reads import Target
from watcher.reconciler.runtime import Runtime
from watcher.reconciler.server import Object, key_of
from watcher.reconciler.status import WantedStatus


def target_of(obj: Object) -> Target:
    return obj["kind"], key_of(obj)


class Pass:
    """Any task or thread of the hook may use it. `obj` is a copy that the hook never gets."""

    def __init__(self, runtime: Runtime, key: str, obj: Object, is_gone: bool = False) -> None:
        self.runtime = runtime
        self.key = key
        self.obj = obj
        self.is_gone = is_gone
        self.owner = owner_name(runtime.resource_of(key), key_of(obj))
        self.has_ended = False
        self.status = WantedStatus(obj["metadata"].get("generation"))
        self.events: list[tuple[str, str, bool]] = []
        self.kept: set[tuple[str, str | None]] = set()
        """The resource and the key or name of each child that is not to be pruned. None stands for all."""
        self.applied: dict[Target, str] = {}
        """The version of each child as `apply` returned it."""
        self.writes: dict[Target, int] = {}
        self.was_failing: dict[RelatedCache, bool] = {}
        """For each cache that was read, whether it was failing at the first read."""

    def read(self, query: Query) -> None:
        if query.cache not in self.was_failing:
            self.was_failing[query.cache] = query.cache.feed.is_failing()
        if not self.is_gone:
            self.runtime.reads.record(self.key, query)

    def wrote(self, target: Target, intent: object) -> None:
        """Note a write that changed something. Equal intents mean that the write had been undone."""
        self.writes[target] = hash(msgspec.json.encode(intent, enc_hook=repr))

    def check_running(self) -> None:
        if self.has_ended:
            raise WatcherError("the pass has ended. Await or join a task or thread before the hook returns")

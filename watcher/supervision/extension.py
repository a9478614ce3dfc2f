"""What runs beside a watcher's workers if its class asks: `Related` caches, and a reconciler's loop."""

from collections.abc import Callable
from typing import Protocol

from watcher.sources.cluster import Streams
from watcher.supervision.group import WorkerGroup
from watcher.supervision.run_policy import RunPolicy


class Extension(Protocol):
    """The run's thread makes it before the first `init`, and later starts and stops it."""

    @property
    def error(self) -> str | None:
        """Why one of its streams is failing."""

    def start(
        self, start_thread: Callable[[str, Callable[[], None]], object], wait: Callable[[float | None], None]
    ) -> None:
        """Return once events may be delivered. `wait` sleeps until a time, or until `notify` is called."""

    def stop(self) -> None:
        """Have its threads end. The run joins them."""


def extension_for(
    group: WorkerGroup, streams: Streams, policy: RunPolicy, owner: object, notify: Callable[[], None]
) -> Extension | None:
    # Watcher has no default, which would hide that of a mixin listed after it.
    make = getattr(group.dependencies.spec.cls, "_watcher_extension", None)
    return make(group, streams, policy, owner, notify) if make else None

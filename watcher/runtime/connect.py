"""`connect`: the same delivery as a loop, with no class to write."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from watcher.cluster.client import Cluster
from watcher.model.errors import Interrupted, WatcherError
from watcher.model.events import Event, EventType
from watcher.model.logs import describe
from watcher.model.outcomes import Reject, Retry
from watcher.runtime.behaviour import Watcher
from watcher.runtime.ref import WatcherRef
from watcher.runtime.status import Status


class Events:
    """An iterator of events, for one thread. An event is done when the next is asked for."""

    _ref: WatcherRef

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._offered: deque[Event] = deque()
        self._in_hand: Event | None = None
        self._ended = False
        self._failure: Exception | None = None

    @property
    def status(self) -> Status:
        return self._ref.status

    def stop(self) -> None:
        """End the iteration. Safe from any thread."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        with self._changed:
            self._in_hand = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._offered or self._ended)
            if not self._ended:
                self._in_hand = self._offered.popleft()
                return self._in_hand
        self._ref.stop()
        self._ref.wait()
        raise StopIteration

    def _offer(self, event: Event, stopping: threading.Event) -> None:
        def done() -> bool:
            return event is not self._in_hand and event not in self._offered

        with self._changed:
            self._offered.append(event)
            self._changed.notify_all()
            self._changed.wait_for(lambda: done() or stopping.is_set())
            if event is self._in_hand and isinstance(self._failure, Reject):
                raise Reject(self._failure.why)
            if event is self._in_hand and self._failure and not isinstance(self._failure, Retry):
                # A new exception, since raising the caller's own here would add to its traceback.
                raise WatcherError(f"the loop raised {describe(self._failure)}")
            if not done():
                raise Interrupted("the loop has ended")


class _Handover(Watcher[Events]):
    stuck_after = None

    def init(self, events: Events) -> Events:
        self.at_stop(events.stop)
        return events

    def handle_event(self, event_type: EventType, obj: dict[str, Any], events: Events) -> None:
        events._offer(self.event, self.stopping)


# Errors about options begin with the class's name.
_Handover.__name__ = "connect"


@contextlib.contextmanager
def connect(
    kind: str, namespace: str | list[str] | None = None, *, cluster: Cluster | None = None, **options: Any
) -> Iterator[Events]:
    """Watch for as long as the block lasts. It takes a Watcher's options.

    The event in hand counts as done when the block ends, unless it ends with an exception. That counts as
    a crash on the event, or with `Reject` makes it a dead letter.
    """
    events = Events()
    options = {"name": f"connect/{kind}".lower(), **options, "kind": kind, "namespace": namespace}
    with _Handover.start_link(events, cluster=cluster, **options) as events._ref:
        try:
            yield events
        except Exception as error:
            events._failure = error
            raise
        with events._changed:
            events._in_hand = None

"""`connect`: the same delivery as a loop, with no class to write."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from watcher.behaviour.watcher import Watcher
from watcher.cluster.client import Cluster
from watcher.model.errors import Interrupted, WatcherError
from watcher.model.events import Event, EventType
from watcher.model.outcomes import Reject, Retry
from watcher.model.scope import Namespaces
from watcher.model.text import describe
from watcher.runtime.forks import after_fork
from watcher.supervision.aio import off_loop
from watcher.supervision.ref import WatcherRef
from watcher.supervision.status import Status


class Events:
    """An iterator of events, for one thread or one task. An event is done when the next is asked for."""

    _ref: WatcherRef

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._offered: deque[Event] = deque()
        self._in_hand: Event | None = None
        self._ended = False
        self._failure: Exception | None = None
        self._wake_task: Callable[[], object] = lambda: None
        after_fork(self, Events._end_in_fork)

    @property
    def status(self) -> Status:
        """A snapshot of the watch's phase, backlog, errors and counts."""
        return self._ref.status

    def stop(self) -> None:
        """End the iteration. Safe from any thread."""
        with self._changed:
            self._ended = True
            self._notify()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self._ref._tree.refuse_on_loop("next", "Use `async for`")
        with self._changed:
            self._in_hand = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._offered or self._ended)
            if not self._ended:
                self._in_hand = self._offered.popleft()
                return self._in_hand
        self._end()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        loop, offered = asyncio.get_running_loop(), asyncio.Event()
        while True:
            with self._changed:
                self._in_hand = None
                self._changed.notify_all()
                if self._ended:
                    break
                if self._offered:
                    self._in_hand = self._offered.popleft()
                    return self._in_hand
                self._wake_task = lambda: loop.call_soon_threadsafe(offered.set)
            await offered.wait()
            offered.clear()
        await off_loop("watcher stop", self._end)
        raise StopAsyncIteration

    def _end(self) -> None:
        self._ref.stop()
        self._ref.wait()

    def _end_in_fork(self) -> None:
        self._changed, self._ended = threading.Condition(), True

    def _notify(self) -> None:
        self._changed.notify_all()
        # The loop may have closed, and then no task waits.
        with contextlib.suppress(RuntimeError):
            self._wake_task()

    def _left(self, error: BaseException | None) -> None:
        with self._changed:
            if error is None:
                self._in_hand = None
            elif isinstance(error, Exception):
                self._failure = error

    def _offer(self, event: Event, stopping: threading.Event) -> None:
        def done() -> bool:
            return event is not self._in_hand and event not in self._offered

        with self._changed:
            self._offered.append(event)
            self._notify()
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


class Connection:
    """What `connect` returns: a context manager, for `with` or for `async with`."""

    def __init__(self, cluster: Cluster | None, options: dict[str, Any]) -> None:
        self._events = Events()
        self._cluster = cluster
        self._options = options

    def __enter__(self) -> Events:
        self._events._ref = _Handover.start_link(self._events, cluster=self._cluster, **self._options)
        return self._events

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._events._left(error)
        self._events._ref.stop()

    async def __aenter__(self) -> Events:
        self._running = _Handover.start_async(self._events, cluster=self._cluster, **self._options)
        self._events._ref = await self._running.__aenter__()
        return self._events

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._events._left(error)
        await self._running.__aexit__(None, None, None)


def connect(
    kind: str | list[str],
    namespace: str | list[str] | Namespaces | None = None,
    *,
    cluster: Cluster | None = None,
    **options: Any,
) -> Connection:
    """Watch for as long as a `with` or `async with` block lasts. It takes a Watcher's options.

    The event in hand counts as done when the block ends, unless it ends with an exception. That counts as
    a crash on the event, or with `Reject` makes it a dead letter.
    """
    kinds = ",".join(sorted(map(str, kind))) if isinstance(kind, list | tuple | set) else kind
    return Connection(
        cluster, {"name": f"connect/{kinds}".lower(), **options, "kind": kind, "namespace": namespace}
    )

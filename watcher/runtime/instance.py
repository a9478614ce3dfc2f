"""One object of a user's class, from `init` to `terminate`: its state, and the calls to its hooks."""

import threading
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from watcher.journal.records import Entry, Marks
from watcher.model.errors import Interrupted, WatcherError
from watcher.model.events import Event, split_key
from watcher.model.logs import Logger, logger
from watcher.model.outcomes import Continue, NoReply, Reject, Retry, Stop, checked_seconds
from watcher.runtime.loop import Loop
from watcher.runtime.mailbox import Timer

if TYPE_CHECKING:
    from watcher.runtime.worker import Worker

# How long a chain of `Continue` may go on once a stop is asked for. An event's gets longer, since that
# event stays pending if it is cut short.
CHAIN_GRACE = 1.0
EVENT_CHAIN_GRACE = 20.0


class Instance:
    """Belongs to its worker's thread, apart from `send`, `send_after` and `at_stop`."""

    def __init__(self, worker: "Worker") -> None:
        self.host = worker.host
        self.state: Any = None
        self.initialised = False
        """Whether `init` has returned, so that `terminate` is owed."""
        self.synced = False
        self.timeout_at: float | None = None
        self.used: Marks = {}
        self.stopping = threading.Event()
        self.stop_callbacks: list[Callable[[], object]] = []
        self.loop: Loop | None = None
        self._worker = worker
        self._entry: Entry | None = None
        self._log: Logger | None = None

    def init(self) -> Stop[Any] | None:
        spec = self.host.spec
        self.watcher = spec.cls.__new__(spec.cls)
        vars(self.watcher).update(spec.options, _watcher_instance=self, event=None)
        spec.cls.__init__(self.watcher)
        result = self._call(self.watcher.init, spec.arg)
        self.initialised = True
        return self._follow(result)

    def handle_event(self, entry: Entry, event: Event) -> Stop[Any] | None:
        attributes = self.watcher.__dict__
        self._entry, attributes["event"], self._log, self.timeout_at, self.used = entry, event, None, None, {}
        try:
            result = self._call(self.watcher.handle_event, event.type, event.obj, self.state)
            return None if result is None else self._follow(result)
        finally:
            self._entry = attributes["event"] = self._log = None

    def handle_info(self, message: Any) -> Stop[Any] | None:
        return self._follow(self._call(self.watcher.handle_info, message, self.state))

    def terminate(self, reason: Any) -> None:
        try:
            if self.initialised:
                self._call(self.watcher.terminate, reason, self.state)
        finally:
            if self.loop:
                self.loop.close()

    def _call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        result = hook(*arguments)
        if type(result) is CoroutineType:
            self.loop = self.loop or Loop()
            return self.loop.run(result)
        if self.loop:
            self.loop.turn()
        return result

    def _follow(self, result: Any) -> Stop[Any] | None:
        clock, cut_at = self.host.clock, None
        while isinstance(result, Continue):
            self.state = result.state
            if cut_at is None and self.stopping.is_set():
                cut_at = clock.now() + (CHAIN_GRACE if self._entry is None else EVENT_CHAIN_GRACE)
            if not self.host.may_run() or (cut_at is not None and clock.now() > cut_at):
                raise Interrupted("the watcher is stopping")
            result = self._call(self.watcher.handle_continue, result.arg, self.state)
        if isinstance(result, Retry | Reject) or result is Retry or result is Reject:
            # Taken for a state, it would mark the event done.
            raise result
        if isinstance(result, Stop):
            self.state = result.state
            return result
        if isinstance(result, NoReply):
            self.state = result.state
            if result.timeout is not None:
                self.timeout_at = clock.now() + checked_seconds("timeout", result.timeout)
        elif result is not None:
            self.state = result
        return None

    @property
    def log(self) -> Logger:
        log = self._log
        if log is None:
            entry = self._entry
            log = self._log = logger(
                watcher=self.host.name, **(about(entry, self.host.kind) if entry else {})
            )
        return log

    def send(self, message: Any) -> None:
        with self.host.lock:
            self._worker.mailbox.put(message)
            self._worker.wake()

    def send_after(self, seconds: float, message: Any) -> Timer:
        timer = Timer(message)
        with self.host.lock:
            if self._worker.instance is self:
                self._worker.mailbox.put_at(self.host.clock.now() + seconds, timer)
                self._worker.wake()
        return timer

    def at_stop(self, callback: Callable[[], object]) -> None:
        with self.host.lock:
            self.stop_callbacks.append(callback)
            if self.stopping.is_set():
                self.host.ask_to_stop(self)

    def once(self, key: str, within: float | None) -> bool:
        if self._entry is None:
            raise WatcherError("once() is about the object in hand, so it needs an event")
        key, now = str(key).encode(errors="backslashreplace").decode(), self.host.clock.wall()
        free_at = {**self.host.journal.marks(self._entry.uid), **self.used}.get(key, now)
        if free_at is None or free_at > now:
            return False
        self.used[key] = None if within is None else now + within
        return True


def about(entry: Entry, kind: str) -> dict[str, Any]:
    """What a log says of an object."""
    namespace, name = split_key(entry.key)
    return {"kind": kind, **({"namespace": namespace} if namespace else {}), "name": name, "uid": entry.uid}

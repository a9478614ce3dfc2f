"""One worker: picks its next job, runs the hook, and acts on how that went."""

import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from watcher.journal.records import Batch, Entry
from watcher.model.errors import Interrupted
from watcher.model.events import Event, EventType
from watcher.model.fields import any_differs
from watcher.model.outcomes import SYNCED, TIMEOUT, Reject, Retry, Stop, is_clean
from watcher.runtime.incidents import Incidents
from watcher.runtime.instance import Instance
from watcher.runtime.mailbox import Mailbox

if TYPE_CHECKING:
    from watcher.runtime.dispatcher import Dispatcher

Job = Callable[[], None]
Outcome = Stop[Any] | BaseException | None


class Worker:
    """Attributes change under the host's lock. Jobs run without it, on one thread."""

    def __init__(self, host: "Dispatcher", index: int) -> None:
        self.host = host
        self.index = index
        self.mailbox = Mailbox()
        self.instance: Instance | None = None
        self.busy_since: float | None = None
        """When the hook that is running began."""
        self.has_event = False
        self.init_at = 0.0
        self._has_lived = False
        self._failures = 0
        self._round_is_over = True
        self._ring: Callable[[], None] | None = None
        self._incidents = Incidents(host)

    def run(self) -> None:
        """Work on this thread until the watcher has ended."""
        host, bell = self.host, queue.SimpleQueue[None]()
        while True:
            with host.lock:
                self._ring = None
                now = host.clock.now()
                job = self.next_job(now)
                if job is None:
                    if host.ended and self.instance is None:
                        return
                    due, loop = self.next_due(), self.instance and self.instance.loop
                    self._ring = loop.ring if loop else partial(bell.put, None)
                    host.offer_room(all_there_is=True)
            if job is not None:
                self.do(job)
            elif loop:
                self.do(partial(self._idle, None if due is None else due - now))
            else:
                try:
                    bell.get(timeout=None if due is None else max(0.0, due - now))
                except queue.Empty:
                    continue

    def wake(self) -> None:
        if ring := self._ring:
            self._ring = None
            ring()

    def do(self, job: Job) -> None:
        try:
            job()
        except Interrupted:
            # The journal was unusable when the stop came. The event in hand stays pending.
            pass
        except Exception as error:
            self.host.fail(error)

    def next_job(self, now: float) -> Job | None:
        host, instance = self.host, self.instance
        if host.ending:
            return partial(self._terminate, host.ending.reason) if instance else None
        if not host.may_run():
            return None
        if instance is None:
            if now < self.init_at or not self._needed():
                return None
            host.figures.restarts += self._has_lived
            self.instance, self._has_lived = Instance(self), True
            return self._init
        if not instance.synced and host.delivering and not host.backlog.awaits(self.index):
            instance.synced = True
            return partial(self._inform, SYNCED)
        if self._round_is_over:
            self._round_is_over = False
            self.mailbox.begin_round(now)
        if (letter := self.mailbox.take()) is None:
            if entry := host.take(self, now):
                self._round_is_over = True
                return partial(self._deliver, entry)
            while letter is None and self.mailbox.begin_round(now):
                letter = self.mailbox.take()
        if letter is None and instance.timeout_at is not None and instance.timeout_at <= now:
            letter = (TIMEOUT,)
        if letter is None:
            self._round_is_over = True
            return None
        instance.timeout_at = None
        return partial(self._inform, *letter)

    def next_due(self) -> float | None:
        """When there will be a job though nobody calls `wake`. Ask only after `next_job` has found none."""
        if self.host.ending or not self.host.may_run():
            return None
        if self.instance is None:
            return self.init_at if self._needed() else None
        times = (self.instance.timeout_at, self.mailbox.next_due(), self.host.next_due(self))
        return min((due for due in times if due is not None), default=None)

    def _needed(self) -> bool:
        return self.index == 0 or bool(self.mailbox) or self.host.backlog.has_work(self.index)

    def _hook(self, call: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
        clock = self.host.clock
        self.busy_since = began = clock.now()
        try:
            outcome = call(*arguments)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            outcome = error
        finally:
            self.busy_since = None
        return outcome, clock.now() - began

    def _cut_short(self, outcome: Outcome) -> bool:
        return isinstance(outcome, Interrupted) and (self.host.ending is not None or not self.host.may_run())

    def _idle(self, timeout: float | None) -> None:
        assert self.instance and self.instance.loop
        try:
            self.instance.loop.idle(timeout)
        except BaseException as error:
            # One of the instance's tasks has stopped the loop, or cancelled every task in it.
            with self.host.lock:
                self._ring = None
            self._crashed(error, "a task")

    def _init(self) -> None:
        host, instance = self.host, self.instance
        assert instance
        outcome, _ = self._hook(instance.init)
        if isinstance(outcome, BaseException) and not self._cut_short(outcome):
            if host.strict and not host.initialised:
                host.fail(outcome)
                self._terminate(outcome)
            else:
                self._crashed(outcome, "init")
            return
        if isinstance(outcome, Stop):
            host.stop_returned(outcome.reason)
        host.init_returned()

    def _inform(self, message: Any) -> None:
        host, instance = self.host, self.instance
        assert instance
        outcome, seconds = self._hook(instance.handle_info, message)
        with host.lock:
            host.figures.count_call(seconds)
            if message is SYNCED:
                host.sync_handled |= not isinstance(outcome, BaseException)
            elif _succeeded(outcome):
                self._progressed()
        if isinstance(outcome, Stop):
            host.stop_returned(outcome.reason, self.index)
        elif outcome is not None and not self._cut_short(outcome):
            self._crashed(outcome, "handle_info")

    def _deliver(self, entry: Entry) -> None:
        host, instance = self.host, self.instance
        assert instance
        if (event := self._event(entry)) is None:
            return
        suspect = entry.seq in host.suspects
        host.journal.store.begin([entry], lambda count: ())
        entry.attempts += 1
        if suspect:
            # If this event is what killed the process, it will have no chance to count that afterwards.
            entry.crashes += 1
            host.journal.store.update(entry)
            entry.crashes -= 1
            host.journal.store.commit(Batch())
        # The journal may have kept us waiting.
        if host.ending or not host.may_run():
            entry.attempts -= 1
            host.journal.store.postpone(entry)
            return
        outcome, seconds = self._hook(instance.handle_event, entry, event)
        if outcome is None or isinstance(outcome, Stop):
            host.journal.finish(entry, instance.used)
            with host.lock:
                host.figures.count_call(seconds)
                if _succeeded(outcome):
                    self._progressed()
                host.done(self, entry, "handled")
            if outcome is not None:
                host.stop_returned(outcome.reason)
        elif self._cut_short(outcome):
            host.journal.store.postpone(entry)
        else:
            with host.lock:
                host.figures.count_call(seconds)
            self._failed(entry, outcome)
        if suspect:
            host.journal.store.commit(Batch())

    def _event(self, entry: Entry) -> Event | None:
        """Return the event for the hook, or else finish the entry."""
        host = self.host
        settings = host.spec.settings
        if entry.crashes >= settings.max_attempts:
            self._bury(entry, f"the process died, or the hook crashed, on each of {entry.crashes} attempts")
            return None
        event = None
        if entry.type in settings.events or entry.origin == "replay":
            raw, old = host.journal.bodies(entry)
            try:
                event = Event(
                    entry.type, raw, old, entry.id_parts(host.name), entry.attempts + 1, entry.origin
                )
                filtered = settings.fields and entry.type is EventType.MODIFIED and not entry.forced
                if (
                    filtered
                    and event.old is not None
                    and not any_differs(settings.fields, event.old, event.obj)
                ):
                    event = None
            except (RecursionError, ValueError) as error:
                self._bury(entry, f"the object cannot be decoded: {type(error).__name__}")
                return None
        if event is None:
            host.journal.finish(entry)
            with host.lock:
                host.done(self, entry, "filtered")
        return event

    def _failed(self, entry: Entry, error: BaseException) -> None:
        host = self.host
        if isinstance(error, Retry | Reject):
            with host.lock:
                self._progressed()
                again = isinstance(error, Retry) and host.retry(self, entry, error)
            if isinstance(error, Reject):
                self._bury(entry, error.why)
            elif again:
                self._incidents.retry(entry, error)
            else:
                self._bury(entry, f"retry_for has run out{f': {error.why}' if error.why else ''}")
            return
        entry.crashes += 1
        try:
            summary = self._incidents.crash(error, "handle_event", entry)
            if entry.crashes < host.spec.settings.max_attempts:
                host.crashed_on(self, entry, summary)
            else:
                self._bury(entry, summary)
                host.set_back(summary, error, uid=entry.uid)
        finally:
            self._terminate(error)

    def _bury(self, entry: Entry, reason: str) -> None:
        host = self.host
        host.journal.finish(entry, letter=self._incidents.dead_letter(entry, reason))
        with host.lock:
            host.done(self, entry, "dead_letter")

    def _progressed(self) -> None:
        self._failures = 0
        self.host.setbacks.clear()

    def _crashed(self, error: BaseException, hook: str) -> None:
        """Act on a crash that no event will repeat, and so pace the restarts here."""
        self._failures += 1
        with self.host.lock:
            self.init_at = self.host.restart_time(self._failures - (hook != "init"))
        try:
            self.host.set_back(self._incidents.crash(error, hook), error, worker=self.index)
        finally:
            self._terminate(error)

    def _terminate(self, reason: Any) -> None:
        assert self.instance
        outcome, _ = self._hook(self.instance.terminate, reason)
        with self.host.lock:
            self.instance = None
            self.mailbox.end_timers()
            self._round_is_over = True
            self.host.terminated(self)
        if isinstance(outcome, BaseException):
            self._incidents.crash(outcome, "terminate")


def _succeeded(outcome: Outcome) -> bool:
    return outcome is None or (isinstance(outcome, Stop) and is_clean(outcome.reason))

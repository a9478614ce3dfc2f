"""Letting a quiet reader give its thread up. A thread is a quarter of an idle trigger's memory.

A reader is a generator that yields whenever its watch is `Idle`. It is then parked, and one thread waits on
the sockets of all that are. When a socket is readable, or its watch should have ended, a spare thread or a
new one carries the reader on to its next `Idle`. So a reader that waits for anything else holds up no other.
"""

import math
import os
import queue
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from msgspec import Struct

from watcher.model.errors import WatcherError
from watcher.runtime.threads import THREAD_RETRY, start_thread
from watcher.watch.reader import Idle

IS_POSSIBLE = hasattr(select, "epoll")
SPARE_THREAD_LIFETIME = 5.0
# The server sends dozens of bookmarks at once. Their readers take turns on one thread for this long.
_PATIENCE = 0.05


class Parked(Struct):
    steps: Generator[Idle, None, None]
    """It must not raise. An error, even one that is thrown into it, fails its watcher and ends it."""
    lacks_thread: Callable[[WatcherError | None], bool]
    """Takes why no thread can be started, or None once one has been. Returns whether the reader is ending."""
    until: float = 0.0
    """How long it waits: for its socket while it is parked, and then for a thread to come free."""
    has_lacked_thread: bool = False


class Parking:
    """One supervisor's. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: dict[int, Parked] = {}
        """By socket."""
        self._ending: defaultdict[int, set[int]] = defaultdict(set)
        """By second, the sockets whose watches are to end by then. Some have been resumed since."""
        self._due: deque[Parked] = deque()
        self._spare: list[queue.SimpleQueue[Parked | None]] = []
        self._carriers: set[threading.Thread] = set()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def carry(self, reader: Parked) -> None:
        """Run a reader on this thread, until it has been parked or has ended."""
        for idle in reader.steps:
            idle.let_gather()
            if idle.body.socket is not None and self._park(reader, idle.body.socket, idle.until):
                return

    def stop(self) -> None:
        """A reader that is still parked fails, and one that is running keeps its thread."""
        with self._lock:
            self._is_stopped = True
            while self._spare:
                self._spare.pop().put(None)
        if self._thread:
            os.eventfd_write(self._alarm, 1)
            self._thread.join()
            for thread in self._carriers.copy():
                thread.join()
            self._opened.close()

    def _park(self, reader: Parked, socket: int, until: float) -> bool:
        if until <= time.monotonic():
            return False
        with self._lock:
            if self._is_stopped:
                return False
            try:
                self._thread = self._thread or self._start()
                self._sockets.register(socket, select.EPOLLIN)
            except (OSError, WatcherError):
                # With no descriptor or no thread left, the reader keeps the thread that it has.
                return False
            reader.until, self._parked[socket] = until, reader
            self._ending[math.ceil(until)].add(socket)
        return True

    def _start(self) -> threading.Thread:
        with ExitStack() as undo:
            self._sockets = undo.enter_context(select.epoll())
            self._alarm = os.eventfd(0, os.EFD_CLOEXEC)
            undo.callback(os.close, self._alarm)
            self._sockets.register(self._alarm, select.EPOLLIN)
            thread = start_thread("watcher parking", self._run)
            self._opened = undo.pop_all()
        return thread

    def _run(self) -> None:
        failure: BaseException = WatcherError("the supervisor has ended")
        try:
            self._watch_sockets()
        except BaseException as error:
            failure = error
        # Nobody would wake these again.
        with self._lock:
            self._is_stopped = True
            left = [*self._parked.values(), *self._due]
            self._parked.clear()
            self._due.clear()
        for reader in left:
            with suppress(StopIteration):
                reader.steps.throw(failure)

    def _watch_sockets(self) -> None:
        sweep_at = 0.0
        while not self._is_stopped:
            wake_at = min(sweep_at, self._add_threads())
            ready = self._sockets.poll(max(0.0, wake_at - time.monotonic()))
            sockets, now = {socket for socket, _ in ready if socket != self._alarm}, time.monotonic()
            with self._lock:
                if now >= sweep_at:
                    sweep_at = math.floor(now) + 1
                    sockets.update(self._overdue(now))
                for socket in sockets:
                    self._sockets.unregister(socket)
                    reader = self._parked.pop(socket)
                    reader.until = now + _PATIENCE
                    self._due.append(reader)
                if sockets and self._spare:
                    self._spare.pop().put(self._due.popleft())

    def _overdue(self, now: float) -> Iterator[int]:
        for second in [second for second in self._ending if second <= now]:
            for socket in self._ending.pop(second):
                if socket in self._parked and self._parked[socket].until <= now:
                    yield socket

    def _add_threads(self) -> float:
        """Give a thread of its own to each reader that has waited too long. Return when to look again."""
        while True:
            with self._lock:
                if not self._due:
                    return math.inf
                if self._carriers and (until := self._due[0].until) > time.monotonic():
                    return until
                try:
                    self._give_thread(self._due[0])
                    self._due.popleft()
                    continue
                except WatcherError as error:
                    failure = error
            self._tell_of(failure)
            return time.monotonic() + THREAD_RETRY

    def _tell_of(self, error: WatcherError) -> None:
        with self._lock:
            due, self._due = self._due, deque()
        for reader in due:
            reader.has_lacked_thread = True
            if reader.lacks_thread(error):
                # It is ending, so it has nothing more to wait for.
                self.carry(reader)
            else:
                with self._lock:
                    self._due.append(reader)

    def _give_thread(self, reader: Parked) -> None:
        if self._spare:
            self._spare.pop().put(reader)
        else:
            self._carriers.add(start_thread("watcher reader", partial(self._work, reader)))

    def _work(self, reader: Parked | None) -> None:
        inbox = queue.SimpleQueue[Parked | None]()
        while reader:
            if reader.has_lacked_thread:
                reader.has_lacked_thread = False
                reader.lacks_thread(None)
            self.carry(reader)
            reader = self._next(inbox)
        with self._lock:
            self._carriers.remove(threading.current_thread())

    def _next(self, inbox: queue.SimpleQueue[Parked | None]) -> Parked | None:
        with self._lock:
            if self._due or self._is_stopped:
                return self._due.popleft() if self._due else None
            self._spare.append(inbox)
        with suppress(queue.Empty):
            return inbox.get(timeout=SPARE_THREAD_LIFETIME)
        with self._lock:
            if inbox in self._spare:
                self._spare.remove(inbox)
                return None
        return inbox.get()

"""The threads that run the loop's tasks. There are as many as are blocked at once, and a few more."""

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from watcher.model.errors import WatcherError
from watcher.model.text import describe, format_traceback
from watcher.runtime.logs import logger
from watcher.runtime.threads import THREAD_RETRY, start_thread

Job = Callable[[], None]

SPARE_THREAD_LIFETIME = 5.0
# Up to so many threads are started as soon as they are of use.
_FEW = 4
# A server sends dozens of bookmarks at once. Their jobs take turns on the threads that there are for so long.
_PATIENCE = 0.05


class ThreadPool:
    """`submit` and `tend` belong to one thread. Under a limit on threads, jobs wait for those it has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[float, Job]] = deque()
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._threads: set[threading.Thread] = set()
        self._ended: list[threading.Thread] = []
        self._is_stopped = self._has_warned = False
        with self._lock:
            self._start(lambda: None)

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
            else:
                self._waiting.append((time.monotonic() + _PATIENCE, job))

    def tend(self) -> float:
        """Give a thread of its own to each job that has waited too long. Return when to call this again."""
        while self._ended:
            self._ended.pop().join()
        while self._waiting:
            with self._lock:
                if not self._waiting:
                    break
                until, job = self._waiting[0]
                if len(self._threads) >= _FEW and until > time.monotonic():
                    return until
                try:
                    self._start(job)
                    self._waiting.popleft()
                    self._has_warned = False
                    continue
                except WatcherError as error:
                    why = describe(error)
            if not self._has_warned:
                self._has_warned = True
                logger().error("cannot start another thread; work waits for those that there are", error=why)
            return time.monotonic() + THREAD_RETRY
        return math.inf

    def stop(self) -> None:
        with self._lock:
            self._is_stopped, threads = True, [*self._threads, *self._ended]
            while self._idle:
                self._idle.pop().put(None)
        for thread in threads:
            thread.join()

    def _start(self, job: Job) -> None:
        self._threads.add(start_thread("watcher pool", partial(self._work, [job])))

    def _work(self, first: list[Job]) -> None:
        inbox = queue.SimpleQueue[Job | None]()
        job: Job | None = first.pop()
        while job:
            try:
                job()
            except BaseException as error:
                logger().error("a job of the pool has failed", exception=format_traceback(error))
            # Or a watcher that has ended would stay in memory while this thread is idle.
            del job
            job = self._next(inbox)

    def _next(self, inbox: queue.SimpleQueue[Job | None]) -> Job | None:
        with self._lock:
            if self._waiting or self._is_stopped:
                return self._waiting.popleft()[1] if self._waiting else None
            self._idle.append(inbox)
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=SPARE_THREAD_LIFETIME)
        with self._lock:
            if inbox in self._idle and len(self._threads) > 1:
                self._idle.remove(inbox)
                self._threads.remove(thread := threading.current_thread())
                self._ended.append(thread)
                return None
        return inbox.get()

"""The threads on which one run's instances live."""

import math
import threading
from collections.abc import Callable
from functools import partial

from watcher.delivery.worker import Worker
from watcher.model.errors import WatcherError
from watcher.model.text import describe
from watcher.runtime.threads import THREAD_RETRY, start_thread
from watcher.supervision import waits
from watcher.supervision.group import WorkerGroup
from watcher.supervision.watchdog import Watchdog

# How long a worker may go without a thread, as under a limit on processes, before the watcher fails.
THREAD_PATIENCE = 30.0


class WorkerThreads:
    """It belongs to the run's task, which `wake()` has call `tend`."""

    def __init__(self, group: WorkerGroup, owner: object, wake: Callable[[], None]) -> None:
        self.error: str | None = None
        """Why a worker has no thread."""
        self._group = group
        self._owner = owner
        self._wake = wake
        self._watchdog = Watchdog(group.dependencies)
        self._threads: dict[Worker, threading.Thread] = {}
        self._exited: list[Worker] = []
        self._lacking_since = 0.0

    @property
    def are_running(self) -> bool:
        return bool(self._threads)

    def tend(self) -> float:
        """Do what the workers have asked for, and return when to be called again at the latest."""
        self._group.run_callbacks()
        while self._exited:
            self._threads.pop(worker := self._exited.pop()).join()
            self._group.threadless.add(worker.index)
        return min(self._start_workers(), self._watchdog.check(self._threads) or math.inf)

    def finish(self) -> None:
        """Call it once no thread is running. The instance of a stateless invoker outlives its thread."""
        for worker in self._group.workers.copy().values():
            while worker.instance:
                worker.step()
        self._group.run_callbacks()

    def _start_workers(self) -> float:
        group = self._group
        for worker in group.workers.copy().values():
            if worker in self._threads or not worker.bell.rung or group.ended:
                continue
            group.threadless.discard(worker.index)
            name = f"watcher {group.dependencies.spec.name} worker {worker.index}"
            try:
                self._threads[worker] = start_thread(name, partial(self._work, worker))
            except WatcherError as error:
                return self._lack(error)
        self.error = None
        return math.inf

    def _lack(self, error: WatcherError) -> float:
        dependencies = self._group.dependencies
        now = dependencies.clock.now()
        if self.error is None:
            self.error, self._lacking_since = describe(error), now
            dependencies.log().error("cannot start a worker; its events wait", error=self.error)
        if now - self._lacking_since >= THREAD_PATIENCE or not self._group.initialised:
            self._group.fail(error)
        return now + THREAD_RETRY

    def _work(self, worker: Worker) -> None:
        try:
            with waits.working_for(self._owner):
                worker.run()
        except BaseException as error:
            self._group.fail(error)
        finally:
            self._exited.append(worker)
            self._wake()

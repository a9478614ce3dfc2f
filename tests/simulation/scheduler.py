"""Threads that take turns on a fake clock. One runs at a time, and a seed says which."""

import math
import random
import threading
from collections.abc import Callable
from queue import SimpleQueue

from watcher.runtime.clock import Clock


class Killed(BaseException):
    """Unwinds a task whose process has died."""


class Task:
    def __init__(self, name: str) -> None:
        self.name = name
        self.killed = self.ended = False
        self.condition: Callable[[], object] = lambda: True
        self.deadline = math.inf
        self.turn = SimpleQueue[None]()
        self.thread: threading.Thread


class Scheduler(Clock):
    """Time moves only when no task can run. A task that nobody wakes therefore stays asleep."""

    def __init__(self, rng: random.Random) -> None:
        self.time = 0.0
        self.steps = 0
        self.current: Task
        self._rng = rng
        self._tasks: list[Task] = []
        self._back = SimpleQueue[None]()
        self._error: BaseException | None = None

    def now(self) -> float:
        return self.time

    def wall(self) -> float:
        return 1_000_000 + self.time

    def spawn(self, name: str, target: Callable[[], object]) -> Task:
        task = Task(name)

        def run() -> None:
            task.turn.get()
            try:
                if not task.killed:
                    target()
            except BaseException as error:
                if not task.killed:
                    self._error = error
            task.ended = True
            self._back.put(None)

        task.thread = threading.Thread(target=run, name=f"simulated {name}", daemon=True)
        task.thread.start()
        self._tasks.append(task)
        return task

    # From tasks.

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Let the others run, even if the condition holds already."""
        task = self.current
        if not task.killed:
            task.condition = condition
            task.deadline = math.inf if timeout is None else self.time + timeout
            self._back.put(None)
            task.turn.get()
        if task.killed:
            raise Killed
        return bool(condition())

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)

    # From the owner.

    def step(self, at_rest: Callable[[float], None]) -> None:
        """Run one task until it waits. If none can run, tell `at_rest` until when, and move the clock."""
        self.steps += 1
        ready = [
            task for task in self._tasks if task.killed or task.deadline <= self.time or task.condition()
        ]
        if ready:
            self._run(self._rng.choice(ready))
        else:
            until = min(task.deadline for task in self._tasks)
            at_rest(until)
            self.time = until
        if self._error:
            raise self._error

    def close(self) -> None:
        while self._tasks:
            self._tasks[-1].killed = True
            self._run(self._tasks[-1])

    def _run(self, task: Task) -> None:
        self.current = task
        task.turn.put(None)
        self._back.get()
        if task.ended:
            task.thread.join()
            self._tasks.remove(task)


class Flag:
    """Stands for a `threading.Event`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._set = False

    def set(self) -> None:
        self._set = True

    def clear(self) -> None:
        self._set = False

    def is_set(self) -> bool:
        return self._set

    def wait(self, timeout: float | None = None) -> bool:
        return self._scheduler.wait(self.is_set, timeout)


class Bell(Flag):
    """Stands for the package's `Bell`."""

    ring = Flag.set
    rung = property(Flag.is_set)

    def wait(self, timeout: float | None = None) -> bool:
        rung = super().wait(timeout)
        self.clear()
        return rung


class Lock:
    """Stands for a lock that is held while its task waits."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._held = False

    def acquire(self, blocking: bool = True) -> bool:
        if self._held:
            if not blocking:
                return False
            self._scheduler.wait(lambda: not self._held)
        self._held = True
        return True

    def release(self) -> None:
        self._held = False

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()

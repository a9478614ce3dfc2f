"""Threads that take turns on a fake clock, and stand-ins for what blocks. A seed says which thread runs."""

import contextlib
import math
import random
import threading
from collections.abc import Callable
from queue import SimpleQueue

from watcher.runtime.clock import Clock
from watcher.runtime.loop import Steps, Wait


class Killed(BaseException):
    """Unwinds a thread whose process has died."""


class Thread:
    def __init__(self, scheduler: "Scheduler", name: str, process: object) -> None:
        self.name = name
        self.process = process
        self.killed = self.paused = self.ended = False
        self.condition: Callable[[], object] = lambda: True
        self.deadline = math.inf
        self.turn = SimpleQueue[None]()
        self.real: threading.Thread
        self._scheduler = scheduler

    @property
    def ident(self) -> int | None:
        return self.real.ident

    def join(self) -> None:
        self._scheduler.wait(lambda: self.ended)


class Scheduler(Clock):
    """Time moves only when no thread can run. One that nobody wakes therefore stays asleep."""

    def __init__(self, rng: random.Random) -> None:
        self.time = 0.0
        self.steps = 0
        self.current = self._owner = Thread(self, "owner", None)
        self._rng = rng
        self._threads: list[Thread] = []
        self._spawned: list[Thread] = []
        self._error: BaseException | None = None

    def now(self) -> float:
        return self.time

    def wall(self) -> float:
        return 1_000_000 + self.time

    def spawn(self, name: str, target: Callable[[], object], process: object = None) -> Thread:
        """It belongs to the caller's process, unless it is given another."""
        thread = Thread(self, name, process or self.current.process)
        thread.killed = self.current.killed

        def run() -> None:
            thread.turn.get()
            try:
                if not thread.killed:
                    target()
            except BaseException as error:
                if not thread.killed:
                    self._error = error
            thread.ended = True
            self._threads.remove(thread)
            self._next().turn.put(None)

        thread.real = threading.Thread(target=run, name=f"simulated {name}", daemon=True)
        thread.real.start()
        self._threads.append(thread)
        self._spawned.append(thread)
        return thread

    def run(self, is_over: Callable[[], object], at_rest: Callable[[float], None]) -> None:
        """Run the threads, and then kill those that are left. `at_rest` is told until when none can run."""
        self._is_over, self._at_rest = is_over, at_rest
        self._hand_over()
        for thread in self._spawned:
            thread.real.join()
        if self._error:
            raise self._error

    # From its threads.

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Let the others run, even if the condition holds already."""
        return self.wait_until(condition, math.inf if timeout is None else self.time + timeout)

    def wait_until(self, condition: Callable[[], object], deadline: float) -> bool:
        thread = self.current
        if not thread.killed:
            thread.condition, thread.deadline = condition, deadline
            self._hand_over()
        if thread.killed:
            raise Killed
        return bool(condition())

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)

    def kill(self, process: object) -> None:
        """Return once its threads have unwound, which takes no time."""
        for thread in self._threads:
            thread.killed |= thread.process is process
        self.wait(lambda: not any(thread.process is process for thread in self._threads))

    def pause(self, process: object, paused: bool) -> None:
        for thread in self._threads:
            if thread.process is process:
                thread.paused = paused

    def _hand_over(self) -> None:
        thread = self.current
        if (following := self._next()) is not thread:
            following.turn.put(None)
            thread.turn.get()

    def _next(self) -> Thread:
        self.steps += 1
        while not (self._error or self._is_over()):
            now, awake = self.time, [t for t in self._threads if t.killed or not t.paused]
            if ready := [t for t in awake if t.killed or t.deadline <= now or t.condition()]:
                self.current = self._rng.choice(ready)
                return self.current
            until = min(thread.deadline for thread in awake)
            try:
                self._at_rest(until)
            except Exception as error:
                self._error = error
            self.time = until
        self._is_over = lambda: True
        self.current = self._threads[-1] if self._threads else self._owner
        self.current.killed = self.current is not self._owner
        return self.current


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
    """Stands for a lock that is held while its thread waits."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._held = False

    def acquire(self, timeout: float | None = None) -> bool:
        if self._held and not self._scheduler.wait(lambda: not self._held, timeout):
            return False
        self._held = True
        return True

    def release(self) -> None:
        self._held = False

    def locked(self) -> bool:
        return self._held

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()


class Loop:
    """Stands for one process's `Loop`. A wait's socket is a function that says whether it is readable."""

    def __init__(self, scheduler: Scheduler, process: object) -> None:
        self._scheduler = scheduler
        self._process = process

    def task(self, steps: Steps, on_end: Callable[[BaseException | None], None]) -> "Task":
        task = Task(self._scheduler, steps, on_end)
        self._scheduler.spawn("task", task.run, self._process)
        return task


class Task:
    def __init__(
        self, scheduler: Scheduler, steps: Steps, on_end: Callable[[BaseException | None], None]
    ) -> None:
        self._scheduler = scheduler
        self._steps = steps
        self._on_end = on_end
        self._is_woken = False
        self._wait: Wait | None = Wait()

    def wake(self) -> None:
        self._is_woken = True

    def run(self) -> None:
        try:
            with contextlib.closing(self._steps):
                while self._wait:
                    self._scheduler.wait_until(self._is_ready, self._wait.until)
                    self._is_woken = False
                    self._wait = next(self._steps, None)
        except Exception as error:
            self._on_end(error)
        else:
            self._on_end(None)

    def _is_ready(self) -> object:
        return self._is_woken or (self._wait.socket and self._wait.socket())

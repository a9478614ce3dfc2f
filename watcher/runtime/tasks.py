"""The tasks of one owner, which stop together."""

from collections.abc import Callable

from watcher.model.errors import Interrupted
from watcher.runtime.bell import Flag
from watcher.runtime.clock import Clock
from watcher.runtime.loop import Loop, Steps, Task, Wait


class Tasks:
    """Safe from any thread. `on_error` gets what a task raises, and `on_end` is called after each."""

    def __init__(
        self, loop: Loop, clock: Clock, on_error: Callable[[BaseException], None], on_end: Callable[[], None]
    ) -> None:
        self.loop = loop
        self.clock = clock
        self.stopping = Flag()
        self._on_error = on_error
        self._on_end = on_end
        self._running: set[Task] = set()

    @property
    def have_ended(self) -> bool:
        return not self._running

    def add(self, steps: Steps) -> Task:
        """Return a task that begins when it is first woken, so that its owner can store it before that."""

        def ended(error: BaseException | None) -> None:
            if error is not None and not isinstance(error, Interrupted):
                self._on_error(error)
            self._running.discard(task)
            self._on_end()

        self._running.add(task := self.loop.task(steps, ended))
        return task

    def stop(self) -> None:
        self.stopping.set()
        for task in self._running.copy():
            task.wake()

    def check(self) -> None:
        if self.stopping.is_set():
            raise Interrupted("the watcher is stopping")

    def until(self, condition: Callable[[], object]) -> Steps:
        """Whoever makes the condition true must wake the task. Raise Interrupted at a stop."""
        while True:
            self.check()
            if condition():
                return
            yield Wait()


def sleep(clock: Clock, seconds: float, stop: Flag) -> Steps:
    """Raise Interrupted if `stop` is set, which must also wake the task."""
    until = clock.now() + seconds
    while not stop.is_set():
        if clock.now() >= until:
            return
        yield Wait(until)
    raise Interrupted("the watcher is stopping")

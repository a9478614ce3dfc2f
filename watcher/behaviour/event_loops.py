"""The event loops that async hooks run on: an instance's own, or that of the program that started it."""

import asyncio
import contextlib
import contextvars
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future, wait
from typing import Any

from watcher.behaviour.outcome import HookCancelled
from watcher.model.errors import WatcherError

# A loop tells nobody when it closes.
_POLL = 0.1


class LoopClosed(WatcherError):
    def __init__(self) -> None:
        super().__init__(
            "the event loop that started the watcher no longer runs. Leave `async with` before the loop ends."
        )


class OwnLoop:
    """`ring` is safe from any thread. The rest belongs to the thread that runs the hooks."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._bell = asyncio.Event()

    def run(self, awaitable: Awaitable[Any]) -> Any:
        return self._runner.run(awaitable if isinstance(awaitable, Coroutine) else _awaited(awaitable))

    def turn(self) -> None:
        """Give the instance's own tasks one go."""
        self.run(asyncio.sleep(0))

    def idle(self, timeout: float | None) -> None:
        """Run the instance's own tasks until `ring` is called or the time is up."""
        self.run(self._wait(timeout))

    async def _wait(self, timeout: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._bell.wait()
        self._bell.clear()

    def ring(self) -> None:
        # It may have closed just now, and then nothing waits in it.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._bell.set)

    def close(self) -> None:
        self._runner.close()


class CallerLoop:
    """The loop that is running where this is made. A worker's thread waits while its hook runs there."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.cancel_at = math.inf
        """From this time on, a hook that a stop waits for is cancelled."""

    @property
    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def run(
        self,
        awaitable: Awaitable[Any],
        context: contextvars.Context,
        stopping: threading.Event,
        grace: float,
    ) -> Any:
        """Raise what the hook raises, or HookCancelled, or LoopClosed. No stop cancels it within `grace`."""
        call = _Call(awaitable)
        idle_polls, safe_until = 0, time.monotonic() + grace
        # It refuses only if the loop has closed, which the first poll then finds.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(call.start, context)
        while not wait([call.result], _POLL).done:
            idle_polls = 0 if self._loop.is_running() else idle_polls + 1
            # A loop that has only stopped may run again, unless this stop is what its thread waits for.
            if self._loop.is_closed() or (stopping.is_set() and idle_polls > 10):
                if call.abandon():
                    raise LoopClosed
            elif stopping.is_set() and time.monotonic() >= max(self.cancel_at, safe_until):
                safe_until = math.inf
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(call.cancel)
        return call.result.result()


class _Call:
    """One hook's task on the caller's loop."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.result: Future[Any] = Future()
        self._awaitable = awaitable
        self._task: asyncio.Task[None] | None = None

    def start(self, context: contextvars.Context) -> None:
        if self.result.set_running_or_notify_cancel():
            self._task = asyncio.create_task(self._main(), name="watcher hook", context=context)
            self._task.add_done_callback(self._ended)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def abandon(self) -> bool:
        """Return False if the hook has ended after all."""
        if self.result.cancel():
            self._discard()
            return True
        return not self.result.done()

    async def _main(self) -> None:
        try:
            self.result.set_result(await self._awaitable)
        except BaseException as error:
            # SystemExit too: from a task it would end the caller's loop.
            if not (isinstance(error, asyncio.CancelledError) and self._task and self._task.cancelling()):
                self.result.set_exception(error)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        if not self.result.done():
            self._discard()
            self.result.set_exception(HookCancelled("the hook's task was cancelled"))

    def _discard(self) -> None:
        if isinstance(self._awaitable, Coroutine):
            self._awaitable.close()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def suspended_at(awaitable: object) -> str:
    """Where a coroutine waits, which the stack of its thread does not show."""
    frames = []
    while frame := getattr(awaitable, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaitable = getattr(awaitable, "cr_await", None)
    return "".join(traceback.StackSummary.extract(iter(frames)).format())

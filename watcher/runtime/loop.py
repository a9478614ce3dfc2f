"""The event loop of an instance that has async hooks."""

import asyncio
import contextlib
import traceback
from collections.abc import Coroutine
from typing import Any


class Loop:
    """`ring` and `stack` are safe from any thread. The rest belongs to the thread that runs the hooks."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._bell = asyncio.Event()
        self._current: Any = None

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        self._current = coroutine
        return self._runner.run(coroutine)

    def stack(self) -> str:
        """Where the running hook is suspended, which its thread's stack does not show."""
        frames, awaited = [], self._current
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        return "".join(traceback.StackSummary.extract(iter(frames)).format())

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
        self._loop.call_soon_threadsafe(self._bell.set)

    def close(self) -> None:
        self._runner.close()

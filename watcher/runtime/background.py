"""A call that nothing can interrupt, on a thread that can be left to finish alone."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """Starts at once. Wait for `future` as long as you care to, and `collect` once it is done."""

    def __init__(self, name: str, call: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self._thread = threading.Thread(target=self._run, args=(call,), name=name, daemon=True)
        self._thread.start()

    def collect(self) -> T:
        self._thread.join()
        return self.future.result()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self.future.set_result(call())
        except BaseException as error:
            self.future.set_exception(error)

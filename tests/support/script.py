"""A watcher whose hooks write down each call and do what a test tells them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import structlog

from tests.support.waiting import TIMEOUT, wait_for
from watcher import Watcher


class Script:
    """The argument of a Scripted watcher. It outlasts the instances.

    A call reads "init", "created a", "SYNCED", "info x", "continue x" or "terminate shutdown". `actions` maps
    a call, or its first word, to an exception to raise, a function of the watcher to call, a value to return,
    or a list of those to use up in turn.
    """

    def __init__(self, actions: dict[str, Any] | None = None) -> None:
        self.actions = actions or {}
        self.calls: list[str] = []
        self.events: list[Any] = []
        self.states: list[Any] = []
        self.watchers: list[Watcher[Any]] = []

    def take(self) -> list[str]:
        """Return the calls since the last time."""
        calls, self.calls = self.calls, []
        return calls

    def wait_for(self, call: str, count: int = 1) -> list[str]:
        wait_for(lambda: self.calls.count(call) >= count, lambda: f"{call} in {self.calls}")
        return list(self.calls)

    def run(self, watcher: Watcher[Any], call: str, state: Any) -> Any:
        self.states.append(state)
        self.calls.append(call)
        action = self.actions.get(call, self.actions.get(call.split()[0]))
        if isinstance(action, list):
            action = action.pop(0) if action else None
        if isinstance(action, BaseException):
            raise action
        return action(watcher) if callable(action) else action


class Scripted(Watcher):
    kind = "ConfigMap"

    def init(self, script):
        self.script = script
        script.watchers.append(self)
        return script.run(self, "init", None)

    def handle_event(self, event_type, obj, state):
        self.script.events.append(self.event)
        return self.script.run(self, f"{event_type} {obj['metadata']['name']}", state)

    def handle_info(self, message, state):
        return self.script.run(self, f"info {message}" if isinstance(message, str) else repr(message), state)

    def handle_continue(self, arg, state):
        return self.script.run(self, f"continue {arg}", state)

    def terminate(self, reason, state):
        why = type(reason).__name__ if isinstance(reason, BaseException) else reason
        return self.script.run(self, f"terminate {why}", state)


class Gate:
    """An action that holds its hook until the block ends, or `open` is called."""

    def __init__(self) -> None:
        self._opened = threading.Event()
        self.open = self._opened.set
        self._gave_up = False

    def __call__(self, watcher: object) -> None:
        self._gave_up |= not self._opened.wait(TIMEOUT)
        assert not self._gave_up

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.open()
        # In the hook, that was only a crash, which the watcher survives.
        assert not self._gave_up, "a hook was held for longer than any test waits"


@contextlib.contextmanager
def captured_logs() -> Iterator[list[dict[str, Any]]]:
    """Unlike structlog's own `capture_logs`, this leaves structlog unconfigured."""
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        yield capture.entries
    finally:
        structlog.reset_defaults()

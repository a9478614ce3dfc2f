"""The handle on a running watcher."""

from typing import Any, NoReturn, Self

from watcher.journal.waiting import WaitingObject
from watcher.model.durations import Duration
from watcher.model.errors import WatcherError
from watcher.model.text import describe
from watcher.supervision import waits
from watcher.supervision.child import Child
from watcher.supervision.status import Status
from watcher.supervision.tree import Tree


class WatcherRef:
    """A handle on a running watcher, as `start_link` returns it.

    It is safe from any thread and from a hook. As a context manager, it stops the watcher at the end.
    """

    def __init__(self, tree: Tree, child: Child) -> None:
        self._tree = tree
        self._child = child

    @property
    def name(self) -> str:
        """The watcher's identity in logs, metrics and the journal."""
        return self._child.spec.name

    @property
    def status(self) -> Status:
        """A snapshot of the watcher's phase, backlog, errors and counts."""
        return self._child.status()

    def waiting(self) -> list[WaitingObject]:
        """Return each object that has pending events, the longest waiting first.

        While the watcher stands by, or after its end, that is what its durable journal holds.
        """
        run, journal = self._child.run, self._child.spec.settings.journal
        if run and not self._child.ending:
            with waits.holding_a_watcher():
                return run.group.lender.waiting()
        if not journal:
            return []
        from watcher.journal.admin.admin import Admin

        with Admin(journal) as admin:
            return [pending.waiting for pending in admin.pending(self.name)]

    def send(self, message: Any) -> None:
        """Queue a message for `handle_info` in every worker. Raise WatcherError unless the watcher runs."""
        run, ending = self._child.run, self._child.ending
        if run is None or ending:
            cause = f". It ended with {describe(ending.error)}" if ending and ending.error else ""
            raise WatcherError(f"{self.name} is not running, so it cannot take a message{cause}")
        run.group.send(message)

    def stop(self, timeout: Duration | None = None) -> None:
        """Let running hooks finish, call `terminate`, and wait. From its own hook, only ask."""
        self._tree.refuse_on_loop("stop", "Leave the `async with` block, return Stop from a hook")
        self._tree.dismiss(self._child)
        self._tree.join(self._child, timeout)

    def wait(self, timeout: Duration | None = None) -> Any:
        """Return the reason of a clean end, or raise why the watcher failed, or TimeoutError."""
        self._tree.refuse_on_loop("wait", "Wait after the `async with` block")
        return self._tree.outcome(self._child, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> NoReturn:
        self._tree.dismiss(self._child)
        raise TypeError("start_link() is for a plain `with`. For `async with`, call start_async().")

    async def __aexit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<WatcherRef {self.name} {self.status.phase}>"

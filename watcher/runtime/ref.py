"""The handle on a running watcher."""

from typing import TYPE_CHECKING, Any, Self

from watcher.model.durations import Duration
from watcher.model.errors import WatcherError
from watcher.runtime import waits
from watcher.runtime.member import Member
from watcher.runtime.status import Status

if TYPE_CHECKING:
    from watcher.runtime.tree import Tree


class WatcherRef:
    """Safe from any thread and from a hook. As a context manager, it stops the watcher at the end."""

    def __init__(self, tree: "Tree", member: Member) -> None:
        self._tree = tree
        self._member = member

    @property
    def name(self) -> str:
        return self._member.spec.name

    @property
    def status(self) -> Status:
        return self._member.status()

    def send(self, message: Any) -> None:
        """Queue a message for `handle_info` in every worker. Raise WatcherError unless the watcher runs."""
        child = self._member.child
        if child is None:
            raise WatcherError(f"{self.name} is not running, so it cannot take a message")
        with waits.holding_a_watcher():
            child.dispatcher.send(message)

    def stop(self, timeout: Duration | None = None) -> None:
        """Let running hooks finish, call `terminate`, and wait. From its own hook, only ask."""
        self._tree.dismiss(self._member)
        self._tree.join(self._member, timeout)

    def wait(self, timeout: Duration | None = None) -> Any:
        """Return the reason of a clean end, or raise why the watcher failed, or TimeoutError."""
        return self._tree.outcome(self._member, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<WatcherRef {self.name} {self.status.phase}>"

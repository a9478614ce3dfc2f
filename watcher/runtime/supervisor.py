"""`Supervisor`: runs watchers side by side, and stops them together."""

from collections.abc import Iterable
from typing import Any, Self

from watcher.cluster.client import Cluster
from watcher.cluster.lease import Elector, Lease
from watcher.journal.shared import is_url, opener
from watcher.model.durations import Duration
from watcher.model.errors import ConfigError, WatcherError, suggestion
from watcher.model.logs import logger
from watcher.runtime.ref import WatcherRef
from watcher.runtime.spec import ChildSpec
from watcher.runtime.status import SupervisorStatus
from watcher.runtime.tree import Tree

MAX_RESTARTS = 5
HANDOVER_WARNING = "without a PostgreSQL journal, changes during a handover of the Lease are lost"


class Supervisor:
    """Children start in order and stop in reverse. Every method is safe from any thread and from a hook.

    With `lease`, a name or a Lease, the children run only while this process holds that Lease.
    """

    def __init__(
        self,
        children: Iterable[ChildSpec] = (),
        *,
        max_restarts: int = MAX_RESTARTS,
        lease: str | Lease | None = None,
    ) -> None:
        if not isinstance(max_restarts, int) or max_restarts < 0:
            raise ConfigError(f"max_restarts must be a whole number, 0 or more; got {max_restarts!r}.")
        self._lease = Lease(lease) if isinstance(lease, str) else lease
        self._tree = Tree(max_restarts)
        for spec in children:
            self.start_child(spec)
            if self._lease and not is_url(spec.settings.journal or ""):
                logger(watcher=spec.name).warning(HANDOVER_WARNING)

    @property
    def status(self) -> SupervisorStatus:
        return self._tree.status()

    def start(self) -> Self:
        """Return once every child has started, or another process holds the Lease. Raise if a start fails."""
        self._tree.start(self._elector)
        return self

    def stop(self, timeout: Duration | None = None) -> None:
        """Stop every child and wait. From a hook that it would wait for, only ask."""
        self._tree.dismiss(None)
        self._tree.join(None, timeout)

    def wait(self, timeout: Duration | None = None) -> Any:
        """Return the reason after `stop`, or once the last child has ended. Raise if a child has failed."""
        return self._tree.outcome(None, timeout)

    def start_child(self, spec: ChildSpec, *, wait: bool = True) -> WatcherRef:
        """Add a child, and raise if its start fails. With `wait=False`, only its ref shows how that went."""
        if isinstance(spec, ChildSpec) and spec.settings.journal:
            # A standby opens no journal, but should not find out at the takeover that it never could.
            opener(spec.settings.journal)
        member = self._tree.admit(spec)
        if wait:
            self._tree.await_start(member)
        return WatcherRef(self._tree, member)

    def stop_child(self, name: str, timeout: Duration | None = None) -> None:
        """Stop a child and remove it, as its ref's `stop` does."""
        with self._tree.changed:
            members = dict(self._tree.members)
        if name not in members:
            raise WatcherError(f"there is no running watcher named {name!r}.{suggestion(name, members)}")
        WatcherRef(self._tree, members[name]).stop(timeout)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _elector(self) -> Elector | None:
        if self._lease is None:
            return None
        first = next((member.spec for member in self._tree.members.values()), None)
        cluster = self._lease.cluster or (first.cluster if first else Cluster())
        return Elector(self._lease, cluster, first.settings.start_timeout if first else 30, self._tree.notify)


def start_alone(spec: ChildSpec) -> WatcherRef:
    tree = Tree(MAX_RESTARTS, ends_when_empty=True)
    member = tree.admit(spec)
    tree.start(lambda: None)
    return WatcherRef(tree, member)

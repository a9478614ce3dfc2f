"""`Supervisor`: runs watchers side by side, and stops them together."""

import warnings
import weakref
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Self

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import Cluster
from watcher.cluster.lease.elector import Elector, Lease
from watcher.cluster.lease.shard_elector import ShardElector
from watcher.journal.sql.shared_database import check_location, is_url
from watcher.model.durations import Duration
from watcher.model.errors import ConfigError, WatcherError, suggestion
from watcher.runtime.logs import logger
from watcher.supervision import aio
from watcher.supervision.ref import WatcherRef
from watcher.supervision.sharding import check_can_be_shared
from watcher.supervision.status import SupervisorStatus
from watcher.supervision.tree import Tree

MAX_RESTARTS = 5
HANDOVER_WARNING = "without a PostgreSQL journal, changes during a handover of the Lease are lost"


class Supervisor:
    """Children start in order and stop in reverse. Every method is safe from any thread and from a hook.

    With `lease`, a name or a Lease, the children run only while this process holds that Lease. If the
    Lease has shards, they run on every replica, for the objects of the shards that it holds.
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
            needs_journal = spec.cls._watcher_needs_journal(spec.options)
            if self._lease and needs_journal and not is_url(spec.settings.journal or ""):
                logger(watcher=spec.name).warning(HANDOVER_WARNING)

    @property
    def status(self) -> SupervisorStatus:
        """A snapshot of the supervisor's phase, its hold on the Lease, and each watcher's status."""
        return self._tree.status()

    def start(self) -> Self:
        """Return once every child has started, or another process holds the Lease. Raise if a start fails."""
        self._tree.refuse_on_loop("start", "Use `async with`")
        for child in self._tree.children():
            aio.warn_if_on_a_loop(child.spec)
        self._tree.start(self._elector)
        return self

    def stop(self, timeout: Duration | None = None) -> None:
        """Stop every child and wait. From a hook that it would wait for, only ask."""
        self._tree.refuse_on_loop("stop", "Leave the `async with` block")
        self._tree.dismiss(None)
        self._tree.join(None, timeout)

    def wait(self, timeout: Duration | None = None) -> Any:
        """Return the reason after `stop`, or once the last child has ended. Raise if a child has failed."""
        self._tree.refuse_on_loop("wait", "Wait after the `async with` block")
        return self._tree.outcome(None, timeout)

    def start_child(self, spec: ChildSpec, *, wait: bool = True) -> WatcherRef:
        """Add a child, and raise if its start fails. With `wait=False`, only its ref shows how that went."""
        if wait:
            self._tree.refuse_on_loop("start_child", "Pass wait=False")
        if isinstance(spec, ChildSpec) and spec.settings.journal:
            # A standby opens no journal, but should not find out at the takeover that it never could.
            check_location(spec.settings.journal, spec.settings.has_secrets)
        if isinstance(spec, ChildSpec) and self._lease and self._lease.shards:
            check_can_be_shared(spec)
        child = self._tree.admit(spec)
        if wait:
            self._tree.await_start(child)
        return WatcherRef(self._tree, child)

    def stop_child(self, name: str, timeout: Duration | None = None) -> None:
        """Stop a child and remove it, as its ref's `stop` does."""
        children = {child.spec.name: child for child in self._tree.children()}
        if name not in children:
            raise WatcherError(f"there is no running watcher named {name!r}.{suggestion(name, children)}")
        WatcherRef(self._tree, children[name]).stop(timeout)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        """Start, with async hooks on the caller's event loop."""
        await aio.start(self._tree, self._elector)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await aio.stop(self._tree, error)

    def _elector(self) -> Elector | None:
        if self._lease is None:
            return None
        first = next((child.spec for child in self._tree.children()), None)
        cluster = self._lease.cluster or (first.cluster if first else Cluster())
        patience = first.settings.start_timeout if first else 30
        if self._lease.shards:
            return ShardElector(
                self._lease, cluster, patience, self._tree.notify, self._tree.has_deposed_runs
            )
        return Elector(self._lease, cluster, patience, self._tree.notify)


def start_alone(spec: ChildSpec) -> WatcherRef:
    tree = Tree(MAX_RESTARTS, ends_when_empty=True)
    child = tree.admit(spec)
    aio.warn_if_on_a_loop(spec)
    tree.start(lambda: None)
    return WatcherRef(tree, child)


class AsyncStart(AbstractAsyncContextManager[WatcherRef]):
    """What `start_async` returns."""

    def __init__(self, spec: ChildSpec) -> None:
        self._spec = spec
        self._tree = Tree(MAX_RESTARTS, ends_when_empty=True)
        self._cure = f"write: async with {spec.cls.__name__}.start_async(...) as ref"
        # As for a coroutine that is never awaited: nothing else would show that no watcher runs.
        self._warning = weakref.finalize(
            self, warnings.warn, f"{spec.cls.__name__} was never started; {self._cure}", RuntimeWarning, 2
        )

    async def __aenter__(self) -> WatcherRef:
        self._warning.detach()
        child = self._tree.admit(self._spec)
        await aio.start(self._tree, lambda: None)
        return WatcherRef(self._tree, child)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await aio.stop(self._tree, error)

    def _refuse(self, *arguments: object) -> NoReturn:
        self._warning.detach()
        raise TypeError(self._cure)

    __await__ = __enter__ = __exit__ = _refuse

"""`Watcher`: the class that users subclass."""

import os
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, Generic, TypeAlias

from typing_extensions import TypeVar

from watcher.behaviour.cache import Cache
from watcher.behaviour.instance import Instance
from watcher.behaviour.mailbox import Timer
from watcher.behaviour.spec import ChildSpec, Restart, make_spec
from watcher.cluster.client import Cluster
from watcher.model.durations import Duration
from watcher.model.events import Event, EventType
from watcher.model.logs import Logger
from watcher.model.options import option
from watcher.model.outcomes import Continue, NoReply, Signal, Stop, checked_seconds
from watcher.model.scope import Namespaces
from watcher.model.settings import Settings
from watcher.supervision.ref import WatcherRef
from watcher.supervision.supervisor import AsyncStart, start_alone

S = TypeVar("S", default=Any)

Result: TypeAlias = S | NoReply[S] | Continue[S] | Stop[S] | None
"""What a hook may return: a new state, a state with an instruction, or None for no change."""

HookResult: TypeAlias = Result[S] | Awaitable[Result[S]]


class _Log:
    """Not a property, so that a subclass can still assign to the name."""

    def __get__(self, watcher: "Watcher[Any]", owner: type) -> Logger:
        return self if watcher is None else watcher._watcher_instance.log


class Watcher(Generic[S]):
    """Reacts to the changes of one kind, or several. Set `kind`, and write the hooks that you need.

    One instance's hooks run on one thread, one at a time, and any of them may be `async def`. An exception
    in a hook is a crash: `terminate` gets it, and a fresh instance runs `init`.
    """

    kind: str | Sequence[str] = option()
    api_version: str | None = option(None)
    namespace: str | Sequence[str] | Namespaces | None = option(None)
    label_selector: str | Mapping[str, str] | None = option(None)
    field_selector: str | Mapping[str, str] | None = option(None)
    metadata_only: bool = option(False)
    existing: bool = option(False)
    resource_version: str | int | None = option(None)
    name: str = option(None)
    journal: str | os.PathLike[str] | None = option(None)
    adopt_journal: bool = option(False)
    workers: int = option(1)
    max_attempts: int = option(3)
    retry_for: Duration | None = option(3600)
    max_pending: int | None = option(None)
    max_pending_bytes: int | None = option(None)
    events: Sequence[str] | None = option(None)
    fields: Sequence[str] | None = option(None)
    debounce: Duration | None = option(None)
    debounce_max: Duration | None = option(None)
    resync: Duration | None = option(None)
    start_timeout: Duration | None = option(30)
    stuck_after: Duration | None = option(600)
    permissions: Mapping[str, Sequence[str]] | None = option(None)

    event: Event
    """The event in hand, also during a `Continue` from it. None in any other hook."""

    log = _Log()
    """A structlog logger, bound to the watcher and to the object in hand."""

    _watcher_instance: Instance
    _watcher_methods: Mapping[str, tuple[str, ...]] = {}
    """Methods beside the hooks that are there to be overridden, with their parameters, to be checked too."""
    _watcher_hooks: Mapping[str, tuple[str, ...]] = {}
    """The hooks that a subclass of ours adds, with their parameters. They may be async."""
    _watcher_slow_after: float | None = None
    """The seconds after which an event that is still running is logged."""

    def init(self, arg: Any, /) -> HookResult[S]:
        """Return the first state; by default `arg`. If the first `init` raises, the start fails."""
        return NoReply(arg)

    def handle_event(self, event_type: EventType, obj: dict[str, Any], state: S, /) -> HookResult[S]:
        """Handle one change. After a crash or a `Retry` it comes again; `Reject` makes it a dead letter."""
        return None

    def handle_info(self, message: Any, state: S, /) -> HookResult[S]:
        """Handle a message, TIMEOUT or SYNCED. One that crashes this hook does not come again."""
        if not isinstance(message, Signal):
            self.log.warning("a message was ignored: there is no handle_info", type=type(message).__name__)
        return None

    def handle_continue(self, arg: Any, state: S, /) -> HookResult[S]:
        """Go on after `Continue`. An exception counts as one in the hook that began the chain."""
        raise NotImplementedError(
            f"a hook returned Continue, but {type(self).__name__} has no handle_continue"
        )

    def terminate(self, reason: Any, state: S, /) -> object:
        """Clean up, once for each `init` that returned. An exception here is only logged."""
        return None

    @cached_property
    def cache(self) -> Cache:
        return self._watcher_instance.dependencies.cache

    @cached_property
    def cluster(self) -> Cluster:
        return self._watcher_instance.dependencies.cluster

    @cached_property
    def stopping(self) -> threading.Event:
        """Set once a stop is asked for, so that a long hook can end early."""
        return self._watcher_instance.stopping

    def send(self, message: Any) -> None:
        """Queue a message for this worker's `handle_info`. Safe from any thread."""
        self._watcher_instance.send(message)

    def send_after(self, seconds: Duration, message: Any) -> Timer:
        """Send a message later, unless the timer is cancelled or this instance ends. Safe from any thread."""
        return self._watcher_instance.send_after(checked_seconds("seconds", seconds), message)

    def now(self) -> float:
        """Seconds on the watcher's monotonic clock, which a test's Harness moves."""
        return self._watcher_instance.dependencies.clock.now()

    def once(self, key: str, within: Duration | None = None) -> bool:
        """Return True the first time for this key on the object in hand, and again only after `within`.

        The key is used up when the hook returns, so a hook that fails gets True again.
        """
        return self._watcher_instance.once(key, None if within is None else checked_seconds("within", within))

    def tally(self, name: str, /, **labels: str) -> None:
        """Add one to a counter, which `status.tallies` and the metric `watcher_NAME_total` show."""
        self._watcher_instance.dependencies.tally(name, labels)

    def at_stop(self, callback: Callable[[], object]) -> None:
        """Have another thread call this once `stopping` is set, to end a call that blocks. Keep it short."""
        self._watcher_instance.at_stop(callback)

    @classmethod
    def _watcher_configure(cls, settings: Settings, options: Mapping[str, Any]) -> Settings:
        """Let a subclass of ours check its own options and hooks, and choose how it is delivered to."""
        return settings

    @classmethod
    def child_spec(
        cls,
        arg: Any = None,
        *,
        restart: Restart = "transient",
        cluster: Cluster | None = None,
        **options: Any,
    ) -> ChildSpec:
        """Describe this watcher for a Supervisor. Raise ConfigError if an option or a hook is wrong."""
        return make_spec(cls, arg, restart, cluster, options)

    @classmethod
    def start_link(cls, arg: Any = None, *, cluster: Cluster | None = None, **options: Any) -> WatcherRef:
        """Start under a supervisor thread. Return once `init` has run and every later change will be seen."""
        return start_alone(cls.child_spec(arg, cluster=cluster, **options))

    @classmethod
    def start_async(
        cls, arg: Any = None, *, cluster: Cluster | None = None, **options: Any
    ) -> AbstractAsyncContextManager[WatcherRef]:
        """Run for as long as an `async with` block lasts, with async hooks on the caller's event loop."""
        return AsyncStart(cls.child_spec(arg, cluster=cluster, **options))

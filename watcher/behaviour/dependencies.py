"""What all instances of one running watcher use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from watcher.behaviour.event_loops import CallerLoop
from watcher.behaviour.field_check import FieldCheck
from watcher.behaviour.noting_cluster import NotingCluster
from watcher.behaviour.spec import ChildSpec
from watcher.behaviour.used_secrets import UsedSecrets
from watcher.cluster.client import Cluster
from watcher.journal.journal import Journal
from watcher.journal.records import Attempt, Entry
from watcher.model.events import resource_of, split_key
from watcher.model.resources import NO_KINDS, CompleteKinds, kind_name
from watcher.model.shards import Shards
from watcher.runtime.clock import Clock
from watcher.runtime.logs import Logger, hiding_logger


@dataclass(eq=False)
class Dependencies:
    spec: ChildSpec
    cluster: Cluster
    clock: Clock
    may_run: Callable[[], bool]
    """Asked before each hook but `terminate`. Once False, it stays so."""
    tally: Callable[[str, Mapping[str, str]], None]
    hurry: Callable[[Iterable[Attempt]], None]
    """Ends the waits that follow these attempts."""
    call_soon: Callable[[Callable[[], object]], None]
    """Has a thread that runs no hooks make a call."""
    fail: Callable[[BaseException], None]
    caller_loop: CallerLoop | None
    shards: Shards | None = None
    complete_kinds: CompleteKinds = field(default_factory=lambda: NO_KINDS)
    engine: object = None
    """The `Engine` of a Reconciler, or of a watcher that has a `Related`."""
    caches_are_full: bool = True
    """Until each `Related` is, no hook runs but `init`."""
    journal: Journal = field(init=False)

    def __post_init__(self) -> None:
        self.redactor = UsedSecrets()
        self._is_attached = False
        # A Harness may have been given a stand-in.
        if type(self.cluster) is Cluster:
            self.cluster = NotingCluster(self.cluster, self.redactor.saw)
        self.field_check = FieldCheck(self.spec.settings)

    def attach(self, journal: Journal) -> None:
        """The first `init` runs before the journal is open. No event does."""
        self.journal = journal
        self._is_attached = True

    def open_journal(self) -> Journal | None:
        return self.journal if self._is_attached else None

    def kind_of(self, key: str) -> str:
        """Return the kind of the object that has this key."""
        return kind_name(resource_of(key), self.journal.resources)

    def log(self, entry: Entry | None = None) -> Logger:
        """Return a logger that hides Secrets' values, bound to the watcher and to an event's object."""
        if entry is None:
            return hiding_logger(self.redactor.hider, watcher=self.spec.name)
        namespace, name = split_key(entry.key)
        where = {"namespace": namespace} if namespace else {}
        about = {"kind": self.kind_of(entry.key), **where, "name": name, "uid": entry.uid}
        return hiding_logger(partial(self.redactor.hider, entry), watcher=self.spec.name, **about)

"""The watcher of triggers. It keeps a runner for each, writes their status, and clears up after them."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from watcher.behaviour.watcher import Watcher
from watcher.cluster.client import Cluster, apply_body, info_of
from watcher.cluster.discovery import resource_path
from watcher.cluster.http.session import Session
from watcher.journal.admin.admin import Admin, Summary
from watcher.journal.admin.defaults import JournalFile, keep
from watcher.journal.sql.busy import while_busy
from watcher.model.errors import ApiError, Interrupted, JournalUnavailable, WatcherError
from watcher.model.events import EventType
from watcher.model.outcomes import SYNCED
from watcher.model.scope import NamespaceScope
from watcher.model.settings import Settings
from watcher.model.text import describe
from watcher.supervision.supervisor import Supervisor
from watcher.triggers import conditions
from watcher.triggers.definition import API_VERSION, KIND, RESOURCE, TRIGGERS
from watcher.triggers.plan import Plan, key_in
from watcher.triggers.runner import Runner
from watcher.triggers.starts import Starts

_TICK = 0.25
_SWEEP = 10.0
_START_PATIENCE = 30.0
_AFTER_FAILURE = 5.0
# A function that fails for one object and works for the rest would otherwise cause a write at each tick.
_BETWEEN_WRITES = 1.0


@dataclass
class _Tracked:
    runner: Runner
    metadata: dict[str, Any] | None = None
    """None if the cache has no such trigger."""
    stored: list[dict[str, Any]] = field(default_factory=list)
    write_at: float = 0.0


@dataclass
class Fleet:
    """The controller's argument. It outlasts a crash of the controller, as the invokers do."""

    plan: Plan
    supervisor: Supervisor
    cluster: Cluster
    tracked: dict[str, _Tracked] = field(default_factory=dict)
    unsettled: set[str] = field(default_factory=set)
    starts: Starts = field(default_factory=Starts)
    claim: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Keeps a second controller off the journal."""
    default_journal: JournalFile | None = None
    _has_checked: bool = False

    def claim_journal(self, name: str, shards: int, will_run: Callable[[Summary], bool]) -> None:
        """Refuse a wrong key, or another count of shards. A standby does so when it first gets a shard."""
        journal, status = self.plan.options.get("journal"), self.supervisor.status
        if not journal or self._has_checked or not (shards or status.phase == "starting"):
            return

        def claim() -> None:
            with contextlib.ExitStack() as stack:
                admin = stack.enter_context(Admin(journal, create=True))
                admin.check_shards(name, shards)
                admin.migrate()
                admin.check_keys(each.name for each in admin.summaries() if will_run(each))
                if shards:
                    admin.share(name, shards)
                elif status.leader is None:
                    admin.hold(name)
                if shards or status.leader is None:
                    self.claim.push(stack.pop_all())

        try:
            while_busy(_START_PATIENCE, lambda: self.supervisor.status.phase == "starting")(claim)
            self._has_checked = True
        except JournalUnavailable as error:
            if status.phase == "starting":
                raise error.at_start() from None

    def track(self, name: str) -> _Tracked:
        if name not in self.tracked:
            runner = Runner(name, self.plan, self.supervisor, self.cluster, self.unsettled, self.starts)
            self.tracked[name] = _Tracked(runner)
        return self.tracked[name]


class Controller(Watcher[Fleet]):
    """Its own journal is always in memory. From a stored one it would start triggers deleted meanwhile."""

    kind = RESOURCE
    fields = ["metadata.generation", "spec"]
    _watcher_needs_no_journal = True

    @classmethod
    def _watcher_configure(cls, settings: Settings, options: Mapping[str, Any]) -> Settings:
        # So each term of a Lease begins with a list. A resumed watch would first show the specs of the last
        # term, and the invokers would call old functions, or start afresh for an old type.
        return replace(settings, latest_only=True)

    def init(self, fleet: Fleet, /) -> Fleet:
        self._journal: str | None = fleet.plan.options.get("journal")
        self._session = Session(info_of(fleet.cluster).credentials)
        self.at_stop(self._session.abort)
        self._sweep_at = self._calm_at = 0.0
        self._orphans_sought = False
        self._retired: dict[str, set[str]] = {}
        """By namespace and name, the deleted triggers that have left dead letters."""
        self._shards = self._watcher_instance.dependencies.shards
        # These have moved to another replica, and must not pass for deleted.
        for name in [name for name in fleet.tracked if not self._is_ours(name)]:
            del fleet.tracked[name]
        fleet.claim_journal(
            self.name, self._shards.count if self._shards else 0, partial(self._will_run, fleet)
        )
        return fleet

    def _will_run(self, fleet: Fleet, stored: Summary) -> bool:
        home, progress = fleet.plan.namespace_in(stored.name), stored.progress
        if not (home and self._covers(home) and progress and progress.started):
            return False
        return bool(fleet.default_journal) or progress.subject.server == self._session.server

    def _covers(self, namespace: str) -> bool:
        return self.namespace is None or namespace in NamespaceScope.parse(self.namespace).names

    def _is_ours(self, name: str) -> bool:
        return self._shards is None or self._shards.has(key_in(name))

    def handle_event(self, event_type: EventType, trigger: dict[str, Any], fleet: Fleet, /) -> None:
        # The cache may be ahead of this event, and SYNCED has acted on the cache.
        metadata = trigger["metadata"]
        newest = self.cache.get(metadata["name"], metadata["namespace"])
        if newest and newest["metadata"]["uid"] != metadata["uid"]:
            newest = None
        self._step(fleet, self._follow(fleet, fleet.plan.name_of(trigger), newest))

    def handle_info(self, message: Any, fleet: Fleet, /) -> None:
        if message is SYNCED:
            if fleet.default_journal:
                keep(fleet.default_journal)
            triggers = {fleet.plan.name_of(trigger): trigger for trigger in self.cache}
            for name in {*fleet.tracked, *triggers}:
                self._follow(fleet, name, triggers.get(name), afresh=True)
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP
            self._seek_orphans(fleet)
            fleet.unsettled.update([name for name, its in fleet.tracked.items() if its.runner.may_have_news])
        for name in sorted(fleet.unsettled.copy()):
            if name not in fleet.tracked:
                fleet.unsettled.discard(name)
            elif not self.stopping.is_set():
                self._step(fleet, name)
        self.send_after(_TICK, "tick")

    def terminate(self, reason: Any, fleet: Fleet, /) -> None:
        self._session.close()
        # With shards, this run may only be making way for one with another set.
        if not (isinstance(reason, Exception) or self._shards):
            fleet.claim.close()

    def _follow(self, fleet: Fleet, name: str, trigger: dict[str, Any] | None, afresh: bool = False) -> str:
        tracked = fleet.track(name)
        if trigger and (afresh or tracked.metadata is None):
            # From here on the replies to our writes are newer than the cache.
            tracked.stored = (trigger.get("status") or {}).get("conditions") or []
        keys = ("name", "namespace", "uid", "generation")
        tracked.metadata = {key: trigger["metadata"].get(key) for key in keys} if trigger else None
        tracked.write_at = 0.0
        tracked.runner.follow(trigger)
        return name

    def _step(self, fleet: Fleet, name: str) -> None:
        tracked = fleet.tracked[name]
        verdicts = tracked.runner.step()
        if tracked.metadata is None:
            # Otherwise the next sweep comes back to it.
            if tracked.runner.idle and self._is_gone(name) and self._retire(fleet, name):
                del fleet.tracked[name]
        elif verdicts:
            has_inherited = not verdicts["Subscribed"].holds or self._inherit(name)
            if not (self._write(tracked, tracked.metadata, verdicts) and has_inherited):
                tracked.runner.settled = False

    def _write(
        self, tracked: _Tracked, metadata: dict[str, Any], verdicts: dict[str, conditions.Verdict]
    ) -> bool:
        """Return whether the trigger's status is up to date."""
        generation, stamp = metadata["generation"], datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        changed = conditions.updated(tracked.stored, verdicts, generation, stamp)
        if changed is None:
            return True
        if time.monotonic() < max(tracked.write_at, self._calm_at):
            return False
        # The UID keeps this from landing on a new trigger of the same name.
        identity = {key: metadata[key] for key in ("name", "namespace", "uid")}
        status = {"observedGeneration": generation, "conditions": changed}
        try:
            self._session.read(
                "PATCH",
                resource_path(TRIGGERS, metadata["namespace"], metadata["name"], "status"),
                params={"fieldManager": "k8s-watcher", "force": "true"},
                headers={"Content-Type": "application/apply-patch+yaml"},
                body=apply_body(
                    {"apiVersion": API_VERSION, "kind": KIND, "metadata": identity, "status": status}
                ),
                timeout=10,
            )
        except Interrupted:
            return False
        except WatcherError as error:
            # It has just been deleted, or an old CRD has no status.
            if not (isinstance(error, ApiError) and error.status in (404, 409)):
                self.log.warning("cannot write a trigger's status", **identity, error=describe(error))
                tracked.write_at = time.monotonic() + 6 * _AFTER_FAILURE
                if not isinstance(error, ApiError) or error.status >= 429:
                    self._calm_at = tracked.write_at = time.monotonic() + _AFTER_FAILURE
                return False
        tracked.stored, tracked.write_at = changed, time.monotonic() + _BETWEEN_WRITES
        return True

    def _seek_orphans(self, fleet: Fleet) -> None:
        """Find the rows of triggers that were deleted while no controller ran."""
        if self._orphans_sought or not self._journal:
            return
        with contextlib.suppress(WatcherError), Admin(self._journal, create=True) as admin:
            admin.migrate()
            server, identity = self._session.server, info_of(fleet.cluster).identity(self._session)
            for summary in admin.summaries():
                home = fleet.plan.namespace_in(summary.name)
                # Other controllers may share a named journal. A default one is ours at any address.
                is_here = summary.progress is None or summary.progress.subject.is_at(server, identity)
                if not (home and self._is_ours(summary.name) and (is_here or fleet.default_journal)):
                    continue
                if self._covers(home):
                    fleet.track(summary.name)
                elif summary.pending and not summary.running:
                    self.log.warning(
                        "a trigger outside these namespaces has unfinished events. They wait until its "
                        "namespace is served again; `watcher journal reset` discards them",
                        trigger=summary.name,
                        pending=summary.pending,
                    )
            self._orphans_sought = True

    def _is_gone(self, name: str) -> bool:
        """Whether the server says so. The cache may lack a trigger that another replica has already run."""
        if time.monotonic() < self._calm_at:
            return False
        _, home, short, uid = name.split("/")
        try:
            # A list needs no right beyond the watch's. Its 404 says only that the kind is not served now.
            found = self._session.json(
                "GET",
                resource_path(TRIGGERS, home),
                params={"fieldSelector": f"metadata.name={short}"},
                timeout=10,
            ).get("items")
        except Interrupted:
            return False
        except WatcherError as error:
            self.log.warning(
                "cannot check that a trigger has been deleted", trigger=name, error=describe(error)
            )
            # A refusal may hold for this namespace alone, and must not keep the other triggers waiting.
            if not (isinstance(error, ApiError) and error.status == 403):
                self._calm_at = time.monotonic() + _AFTER_FAILURE
            return False
        return isinstance(found, list) and all(trigger["metadata"]["uid"] != uid for trigger in found)

    def _retire(self, fleet: Fleet, name: str) -> bool:
        """Return whether no more than dead letters are left of a deleted trigger."""
        pending, letters = fleet.tracked[name].runner.pending_in_memory, 0
        try:
            if self._journal:
                with Admin(self._journal, create=True) as admin:
                    pending, letters = admin.retire(name, "it was pending when its trigger was deleted")
        except WatcherError as error:
            self.log.warning(
                "cannot remove a deleted trigger's rows yet", trigger=name, error=describe(error)
            )
            return False
        for _ in range(pending):
            self.tally("abandoned_events")
        say = self.log.error if pending else self.log.warning if letters else self.log.info
        say("the trigger has been deleted", trigger=name, pending=pending, dead_letters=letters)
        if letters:
            self._retired.setdefault(key_in(name), set()).add(name)
            fleet.unsettled.update(heir for heir in fleet.tracked if key_in(heir) == key_in(name))
        return True

    def _inherit(self, name: str) -> bool:
        """Give a trigger that runs the dead letters of its deleted namesakes. Return whether it has them."""
        if not (self._journal and (retired := self._retired.get(key_in(name)))):
            return True
        if time.monotonic() < self._calm_at:
            return False
        try:
            with Admin(self._journal, create=True) as admin:
                # After a restore of etcd, a deleted trigger can be its own heir.
                letters = sum(admin.pass_letters(old, name) for old in retired - {name})
        except WatcherError as error:
            self.log.warning("cannot pass dead letters on yet", trigger=name, error=describe(error))
            self._calm_at = time.monotonic() + _AFTER_FAILURE
            return False
        del self._retired[key_in(name)]
        if letters:
            self.log.warning(
                "the trigger has the dead letters of a deleted one; `watcher dead-letters replay` sends them",
                trigger=name,
                dead_letters=letters,
            )
        return True

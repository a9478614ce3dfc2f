"""Keeps a watcher's set of streams in line with the server's kinds, and settles the keys that have none."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from watcher.cluster.catalog import Catalog
from watcher.cluster.discovery import discover_group
from watcher.cluster.http.session import Session
from watcher.model.coverage import namespace_of
from watcher.model.errors import ApiError, ConfigError, Unreachable, Unreadable
from watcher.model.events import split_resource, with_resource
from watcher.model.observations import Resource
from watcher.model.settings import ALL_NAMESPACES, Settings
from watcher.model.text import describe
from watcher.runtime.bell import Bell
from watcher.runtime.logs import logger
from watcher.sources.matching import failed_groups, is_defined, matched_kinds
from watcher.sources.stream import Intake, Stream, pages

POLL = 2.0
_SHORTEST_POLL = 0.2
_FAULTS = (ApiError, ConfigError, Unreachable, Unreadable)


class Follower:
    """`begin` and then `run` belong to one thread at a time. The rest is safe from any.

    `named` has each named kind by the name that the user gave it. `start(stream)` gives a stream its thread.
    """

    def __init__(
        self,
        intake: Intake,
        settings: Settings,
        named: dict[str, Resource],
        stop: threading.Event,
        start: Callable[[Stream], None],
    ) -> None:
        self.streams: dict[str, Stream] = {}
        """By id. It is replaced, and never changed."""
        self.absent: dict[str, str] = {}
        """Why each kind that is named, or that has objects in the journal, has no stream.

        `*.GROUP` stands for the kinds of a group that has never answered.
        """
        self.error: str | None = None
        self.ended_reconnects = self.ended_repairs = 0
        self._intake = intake
        self._journal = intake.journal
        self._settings = settings
        self._named = {str(resource): (name, resource) for name, resource in named.items()}
        self._stop = stop
        self._start = start
        self._session = Session(intake.info.credentials)
        self._bell = Bell()
        self._log = logger(watcher=settings.name)
        self._strays: dict[str, list[str]] = {}
        """By resource, the keys that no stream answers for."""
        self.has_begun = False

    @property
    def is_needed(self) -> bool:
        return self._settings.kinds.several or bool(self._strays)

    def begin(self, matched: Iterable[Resource]) -> None:
        self._add([resource for _, resource in self._named.values()])
        self._add(matched)
        self._find_strays()
        self.has_begun = True

    def run(self) -> None:
        with contextlib.closing(self._session):
            while self.is_needed:
                if self._forget_finished() or self._must_poll:
                    self._poll()
                self._bell.wait(POLL if self._must_poll else None if self.is_needed else 0)
                if self._stop.wait(_SHORTEST_POLL):
                    return

    def wake(self) -> None:
        self._bell.ring()

    def abort(self) -> None:
        self._session.abort()
        self._bell.ring()
        for stream in self.streams.values():
            stream.end()

    @property
    def _must_poll(self) -> bool:
        return bool(self._settings.kinds.patterns or self._strays or self.absent or self.error)

    def _poll(self) -> None:
        try:
            catalog = self._intake.info.catalog(self._session, fresh=True)
        except _FAULTS as error:
            if self.error is None:
                self._log.warning("cannot look for new kinds", error=describe(error))
            self.error = describe(error)
            return
        self.error = None
        self._follow(catalog)
        served = {str(resource): resource for resource in catalog.resources}
        absent: dict[str, str] = {}
        for group in {kind.partition(".")[2] for kind in self._strays}:
            try:
                absent |= self._settle_group(group, served)
            except _FAULTS as error:
                absent |= {kind: describe(error) for kind in self._strays_in(group)}
        watched = {str(stream.resource) for stream in self.streams.values()}
        for kind in self._named.keys() - watched:
            absent.setdefault(kind, f"the server no longer has {kind}")
        known_groups = {kind.partition(".")[2] for kind in (*watched, *absent)}
        for group in failed_groups(self._settings.kinds, catalog) - known_groups:
            absent[f"*.{group}"] = f"the API group {group} does not answer; see kubectl get apiservices"
        for kind in sorted(absent.keys() - self.absent.keys()):
            self._log.warning("cannot watch a kind; waiting for it", kind=kind, error=absent[kind])
        self.absent = absent

    def _follow(self, catalog: Catalog) -> None:
        served = {str(resource): resource for resource in catalog.resources}
        for stream in self.streams.values():
            found = served.get(str(stream.resource))
            if found and found.namespaced != stream.resource.namespaced:
                stream.end()
        named = [
            served[kind] if served[kind].namespaced != resource.namespaced else resource
            for kind, (_, resource) in self._named.items()
            if kind in served
        ]
        if self._add([*named, *matched_kinds(self._settings, catalog)]) and self._strays:
            self._find_strays()

    def _strays_in(self, group: str) -> list[str]:
        return [kind for kind in self._strays if kind.partition(".")[2] == group]

    def _settle_group(self, group: str, served: dict[str, Resource]) -> dict[str, str]:
        """Return the kinds of which it cannot be told yet what became of their objects, and why."""
        is_failing = False
        if group and not served.keys() >= set(self._strays_in(group)):
            own = discover_group(self._session, group)
            self._follow(own)
            served, is_failing = {str(resource): resource for resource in own.resources}, bool(own.failed)
        absent = {}
        for kind in self._strays_in(group):
            if kind in served:
                self._settle(kind, self._existing(served[kind], self._strays[kind]))
            elif is_failing or is_defined(self._session, kind):
                absent[kind] = f"the server does not serve {kind} now; its objects are kept"
            else:
                self._log.info("the kind is gone", kind=kind, objects_left=len(self._strays[kind]))
                self._settle(kind, set())
        return absent

    def _add(self, resources: Iterable[Resource]) -> bool:
        """Give these kinds the streams that they lack, and return whether any did."""
        settings, journal, streams, added = self._settings, self._journal, dict(self.streams), []
        for resource in resources:
            kind = str(resource)
            namespaces = settings.namespaces if resource.namespaced else (ALL_NAMESPACES,)
            ids = {with_resource(journal.prefix(kind), namespace): namespace for namespace in namespaces}
            if ids.keys() <= streams.keys():
                continue
            self._intake.dispatcher.commit_with(partial(journal.arrange, resource, ids))
            name = self._named[kind][0] if kind in self._named else kind
            alone = settings if name == settings.kind else replace(settings, kind=name)
            for id in sorted(ids.keys() - streams.keys()):
                streams[id] = Stream(
                    self._intake, alone, resource, ids[id], kind in self._named, settings.kinds.several
                )
                added.append(streams[id])
            if self.has_begun:
                self._log.info("watching a new kind", kind=kind)
        self.streams = streams
        for stream in added:
            if self._stop.is_set():
                stream.end()
            self._start(stream)
        return bool(added)

    def _forget_finished(self) -> bool:
        finished = [stream for stream in self.streams.values() if stream.finished]
        if finished:
            self.streams = {id: stream for id, stream in self.streams.items() if stream not in finished}
            self.ended_reconnects += sum(stream.reconnects for stream in finished)
            self.ended_repairs += sum(stream.repairs for stream in finished)
            self._find_strays()
        return bool(finished)

    def _find_strays(self) -> None:
        journal = self._journal
        strays: dict[str, list[str]] = {
            journal.resource_of(id): [] for id in journal.streams() if id not in self.streams
        }
        keys = journal.keys()
        for key in keys:
            prefix = split_resource(key)[0]
            everywhere = with_resource(prefix, ALL_NAMESPACES)
            if everywhere not in self.streams and everywhere + namespace_of(key) not in self.streams:
                strays.setdefault(journal.resource_of(key), []).append(key)
        self._strays = strays

    def _settle(self, kind: str, existing: set[str]) -> None:
        journal, keys = self._journal, self._strays[kind]
        ids = [id for id in journal.streams() if journal.resource_of(id) == kind and id not in self.streams]
        left = [key for key in keys if key in existing]
        gone = [key for key in keys if key not in existing]
        self._intake.dispatcher.commit_with(partial(journal.left, left, gone, ids))
        del self._strays[kind]

    def _existing(self, resource: Resource, keys: list[str]) -> set[str]:
        """Return the keys whose objects still exist. All may, if we are no longer allowed to look."""
        journal, prefix = self._journal, self._journal.prefix(str(resource))
        settings = replace(self._settings, metadata_only=True, label_selector="", field_selector="")
        existing: set[str] = set()
        for namespace in sorted(set(map(namespace_of, keys))):
            try:
                for page in pages(self._intake.info, self._session, settings, resource, namespace):
                    uids = {with_resource(prefix, seen.key): seen.uid for seen in page}
                    existing.update(key for key, uid in uids.items() if journal.uid(key) == uid)
            except ApiError as error:
                if error.status != 403:
                    raise
                existing.update(key for key in keys if namespace_of(key) == namespace)
        return existing

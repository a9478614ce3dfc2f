"""The rules by which namespaces enter and leave the scope. Pure: nothing here asks a server."""

from collections.abc import Callable, Iterable

from watcher.model.events import split_key
from watcher.model.observations import Observation

_DELETED_KEPT = 10_000

IsInside = Callable[[str], bool]


def namespace_of(key: str) -> str:
    return split_key(key)[0] or ""


class Membership:
    """Which namespaces match the selector.

    One that is deleted keeps its last verdict. Its objects' events may still be on their way, and they are
    real deletions. `presumed` are taken to have matched if they turn out to be deleted already.
    """

    def __init__(self, presumed: Iterable[str] = ()) -> None:
        self.existing: dict[str, bool] = {}
        self._deleted = dict.fromkeys(presumed, True)

    def is_inside(self, name: str) -> bool:
        verdict = self.existing.get(name)
        return self._deleted.get(name, False) if verdict is None else verdict

    def is_remembered(self, name: str) -> bool:
        return name in self.existing or name in self._deleted

    def saw(self, name: str, inside: bool) -> bool:
        """Return whether the namespace has entered or left."""
        before = self.is_inside(name)
        self.existing[name] = inside
        self._deleted.pop(name, None)
        return inside != before

    def deleted(self, name: str) -> None:
        if name in self.existing:
            self._deleted[name] = self.existing[name]
            del self.existing[name]
        if len(self._deleted) > _DELETED_KEPT:
            del self._deleted[next(iter(self._deleted))]


class Coverage:
    """How far what the journal has of one cluster-wide stream agrees with the scope.

    `known_uid` gives the UID that the journal has for a key.
    """

    def __init__(self, is_inside: IsInside, known_uid: Callable[[str], str | None]) -> None:
        self.held: set[str] = set()
        """The namespaces whose objects are stored."""
        self.skipped: set[str] = set()
        """The namespaces that may have objects which are not stored."""
        self.leaving: dict[str, str] = {}
        """The objects that leave once the watch has shown them at this version."""
        self._is_inside = is_inside
        self._known_uid = known_uid

    def forget(self) -> None:
        """A list of everything begins, and shows it all anew."""
        self.held, self.skipped, self.leaving = set(), set(), {}

    def admit(self, observations: Iterable[Observation], listed: bool) -> list[Observation]:
        """Return the observations of known objects, and of those in the scope."""
        admitted, verdicts, gone = [], {}, set()
        for seen in observations:
            namespace = namespace_of(seen.key)
            if namespace not in verdicts:
                # One that has just entered must first be listed, or its objects would come in part.
                verdicts[namespace] = namespace not in self.skipped and self._is_inside(namespace)
                (self.held if verdicts[namespace] else self.skipped).add(namespace)
            if verdicts[namespace]:
                admitted.append(seen)
            elif self._known_uid(seen.key) == seen.uid and seen.key not in gone:
                admitted.append(seen)
                if seen.gone:
                    # It may only have left a selector, and come back before the journal knows of that.
                    gone.add(seen.key)
                if listed:
                    self.held.add(namespace)
        return admitted

    def is_stale(self, namespace: str) -> bool:
        return namespace in (self.skipped if self._is_inside(namespace) else self.held)

    def entering(self) -> set[str]:
        return set(filter(self._is_inside, self.skipped))

    def exiting(self) -> set[str]:
        return {namespace for namespace in self.held if not self._is_inside(namespace)}

    def entered(self, namespaces: set[str]) -> None:
        self.held |= namespaces
        self.skipped -= namespaces
        self.leaving = {key: at for key, at in self.leaving.items() if namespace_of(key) not in namespaces}

    def exited(self, namespaces: set[str]) -> None:
        self.held -= namespaces
        self.skipped |= namespaces

    def watch_closed(self) -> None:
        """Only part of its last batch may have been committed, so what has yet to leave is looked at anew."""
        self.held.update(map(namespace_of, self.leaving))
        self.leaving = {}

    def have_caught_up(self, observations: Iterable[Observation]) -> list[str]:
        """Return the keys that can leave now that these observations are committed."""
        keys = []
        for seen in observations if self.leaving else ():
            if seen.key in self.leaving and (seen.gone or self.leaving[seen.key] == seen.version):
                del self.leaving[seen.key]
                keys += [] if seen.gone else [seen.key]
        return keys

    def prune(self, is_remembered: IsInside) -> None:
        self.skipped = set(filter(is_remembered, self.skipped))

"""Pointing out a path in `fields` that no object has, since a misspelt one filters every change out."""

import contextlib
from collections.abc import Iterator
from typing import Any

from watcher.journal.journal import Journal
from watcher.model.errors import suggestion
from watcher.model.events import decode
from watcher.model.fields import Path, format_path, keys_beside, parse_path
from watcher.model.settings import Settings
from watcher.runtime.logs import logger

_SAMPLE = 200
# These are spelt right, and it is ordinary for every object to lack them.
_OFTEN_ABSENT = frozenset(
    map(
        parse_path,
        (
            "metadata.annotations",
            "metadata.deletionTimestamp",
            "metadata.finalizers",
            "metadata.labels",
            "metadata.ownerReferences",
            "status.conditions",
            "status.containerStatuses",
            "status.initContainerStatuses",
        ),
    )
)


class FieldCheck:
    """Looks once, at the first call that finds objects. Safe from any thread."""

    def __init__(self, settings: Settings) -> None:
        self._name = settings.name
        self._unchecked = [path for path in settings.fields if path not in _OFTEN_ABSENT]

    def run(self, journal: Journal) -> None:
        if not self._unchecked or not len(journal):
            return
        paths, self._unchecked = self._unchecked, []
        missing: dict[Path, set[tuple[str, str]]] = {path: set() for path in paths}
        looked_at = 0
        for obj in _sample(journal):
            looked_at += 1
            for path in list(missing):
                if (beside := keys_beside(obj, path)) is None:
                    del missing[path]
                else:
                    missing[path] |= beside
            if not missing:
                return
        for path, beside in missing.items():
            steps = (step for step in reversed(path) if isinstance(step, str))
            hints = (suggestion(step, (key for lacked, key in beside if lacked == step)) for step in steps)
            logger(watcher=self._name).warning(
                f"no object has {format_path(path)} yet, so no change passes that path of `fields`."
                + next(filter(None, hints), " Check its spelling."),
                looked_at=looked_at,
            )


def _sample(journal: Journal) -> Iterator[Any]:
    keys = list(journal.keys())
    for key in keys[:: len(keys) // (_SAMPLE + 1) + 1]:
        if raw := journal.newest(key):
            with contextlib.suppress(RecursionError, ValueError):
                yield decode(raw)

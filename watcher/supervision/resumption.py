"""Saying that `existing` and `resource_version` have no effect on a watcher that resumes."""

import shlex

from watcher.behaviour.spec import ChildSpec
from watcher.journal.sql.shared_database import is_url
from watcher.journal.store import Store
from watcher.runtime.logs import logger


def explain_first_start_options(spec: ChildSpec, store: Store) -> None:
    settings = spec.settings
    # A temporary child is one of many, such as a trigger.
    if not (store.durable and spec.cls._watcher_shows_existing_once) or spec.restart == "temporary":
        return
    if not (option := "existing" if settings.existing else settings.resource_version and "resource_version"):
        return
    place = "URL" if is_url(settings.journal or "") else shlex.quote(store.label)
    log = logger(watcher=spec.name)
    # In the class it is there for the first start. Somebody who has typed it may be waiting for its effect.
    (log.info if getattr(spec.cls, option) else log.warning)(
        f"the watcher has resumed, and `{option}` applies only to a first start. To begin again, stop it and "
        "run the command, which also drops its backlog and dead letters",
        command=f"watcher journal reset {shlex.quote(spec.name)} --journal {place}",
    )

"""Pointing out a namespace that does not exist. The server lists and watches one without complaint."""

import contextlib
import time

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import info_of
from watcher.cluster.http.session import Session
from watcher.journal.journal import Journal
from watcher.model.errors import ApiError, WatcherError
from watcher.model.events import split_key
from watcher.model.scope import DNS_LABEL
from watcher.runtime.logs import logger

# For all the requests together. It is only advice, and the start waits for it.
_PATIENCE = 2.0


def check_namespaces(spec: ChildSpec, journal: Journal) -> None:
    """Ask about each named namespace in which nothing was found. Say nothing if we may not ask."""
    empty = set(filter(DNS_LABEL.fullmatch, journal.subject.namespaces))
    for key in journal.keys() if empty else ():
        empty.discard(split_key(key)[0] or "")
        if not empty:
            break
    # A temporary child is one of many, such as a trigger, whose namespace nobody typed.
    if not empty or spec.restart == "temporary":
        return
    end = time.monotonic() + _PATIENCE
    with (
        contextlib.suppress(WatcherError),
        contextlib.closing(Session(info_of(spec.cluster).credentials)) as session,
    ):
        for namespace in sorted(empty):
            if (left := end - time.monotonic()) > 0 and _is_absent(session, namespace, left):
                logger(watcher=spec.name).warning(
                    f"the namespace {namespace} does not exist; it is watched in case it comes. "
                    "See kubectl get namespaces",
                    namespace=namespace,
                )


def _is_absent(session: Session, namespace: str, timeout: float) -> bool:
    try:
        session.read("GET", f"/api/v1/namespaces/{namespace}", timeout=timeout)
    except ApiError as error:
        # A gateway's own 404 does not name the namespace.
        if error.status == 404 and namespace in error.message:
            return True
        raise
    return False

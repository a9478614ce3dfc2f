"""Holding a Lease, or standing by for it."""

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import tenacity

from watcher.cluster import advice
from watcher.cluster.client import Cluster, info_of
from watcher.cluster.http.session import Session
from watcher.cluster.lease.election import Candidate, Spec, Term
from watcher.model.durations import Duration, seconds
from watcher.model.errors import ApiError, ConfigError, Interrupted, StartTimeout, WatcherError
from watcher.model.shards import check_count
from watcher.model.text import describe
from watcher.runtime.logs import logger

GROUP = "coordination.k8s.io"
ABSTAINING = "leaving the Lease to others"
"""How `Elector.error` begins while there is an obstacle."""
_NAME = re.compile(r"(?:([a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?)/)?([a-z0-9](?:[-.a-z0-9]{0,251}[a-z0-9])?)")
RELEASE_TIMEOUT = 0.8
_LONGEST_LABEL = 63


def split_lease_name(name: str) -> tuple[str | None, str]:
    parts = _NAME.fullmatch(name)
    if parts is None:
        raise ConfigError(f"a Lease is NAME or NAMESPACE/NAME, in lower case, digits and '-'; got {name!r}.")
    return parts[1], parts[2]


def new_identity() -> str:
    return f"{socket.gethostname()}_{os.urandom(6).hex()}"


@dataclass(frozen=True)
class Lease:
    """A Lease to compete for: NAME, in the pod's or the context's namespace, or NAMESPACE/NAME.

    `cluster` defaults to that of the supervisor's first child. The timings are client-go's.
    With `shards`, every replica works, on its part of the objects. That needs a PostgreSQL journal.
    """

    name: str
    _: KW_ONLY
    cluster: Cluster | None = None
    duration: Duration = 15
    renew_deadline: Duration = 10
    retry_period: Duration = 2
    shards: int | None = None

    def __post_init__(self) -> None:
        name = split_lease_name(self.name)[1]
        if self.shards is not None:
            check_count(self.shards)
            if len(name) > _LONGEST_LABEL:
                raise ConfigError(
                    f"with shards, a Lease's name becomes a label. Shorten it to {_LONGEST_LABEL} characters."
                )
        with contextlib.suppress(ValueError):
            if 0 < seconds(self.retry_period) < seconds(self.renew_deadline) < seconds(self.duration):
                return
        raise ConfigError(
            "a Lease's timings must be durations, with retry_period < renew_deadline < duration."
        )


class Elector:
    """Competes on a thread of its own, and calls `changed` after each try."""

    _verbs: tuple[str, ...] = ("get", "create", "update")

    def __init__(
        self, lease: Lease, cluster: Cluster, patience: float | None, changed: Callable[[], None]
    ) -> None:
        self.term: Term | None = None
        self.decided = False
        """Whether it has once been known if this process works or stands by."""
        self.error: str | None = None
        self.failure: Exception | None = None
        """Why the Lease could not be read the first time."""
        self.obstacle: str | None = None
        """Why this process cannot do a leader's work. While that is set, it leaves the Lease to others."""
        self.gives_up = True
        """Whether there can be a `failure`. If not, it tries for ever."""
        self._lease = lease
        self._info = info_of(cluster)
        self._patience = patience
        self._changed = changed
        self._candidate = Candidate(new_identity(), seconds(lease.duration))
        self._renew_deadline, self._period = seconds(lease.renew_deadline), seconds(lease.retry_period)
        self._holder: str | None = None
        self._may_hold = False
        self._release_at = 0.0
        self._session: Session | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watcher lease", daemon=True)

    @property
    def leading(self) -> bool:
        term = self.term
        return term is not None and term.valid()

    @property
    def shards(self) -> tuple[int, ...] | None:
        """The shards that are held, or None for a Lease that has none."""
        return None

    @property
    def _knows_its_role(self) -> bool:
        return True

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Give the Lease up, so that the next leader need not wait. Call it once no hook can be running."""
        self._stop.set()
        if self._session:
            self._session.abort()
        if self._thread.ident:
            self._thread.join()
        if self.term:
            self.term.end()
        if self._may_hold:
            try:
                self._release()
            except WatcherError as error:
                self._log().warning("could not give the Lease up; it will expire", error=describe(error))

    def _log(self) -> Any:
        where = {"cluster": self._info.context} if self._info.context else {}
        return logger(lease=self._lease.name, identity=self._candidate.identity, **where)

    def _run(self) -> None:
        began, delay = time.monotonic(), 0.0
        while not self._stop.wait(delay):
            delay = self._period
            try:
                obstacle = self.obstacle
                delay = min(delay, (self._abstain(obstacle) if obstacle else self._try()) or delay)
                self.decided |= self._knows_its_role
                self.error = obstacle and f"{ABSTAINING}: {obstacle}"
            except Interrupted:
                break
            except Exception as error:
                self._failed(self._explain(error), time.monotonic() - began)
            self._notice_loss()
            self._changed()
        if self._session:
            self._session.close()

    def _failed(self, error: Exception, elapsed: float) -> None:
        first = self.gives_up and not self.decided
        if first and isinstance(error, ConfigError):
            self.failure = error
        elif first and self._patience is not None and elapsed >= self._patience:
            self.failure = StartTimeout(f"could not read the Lease in {self._patience:g}s: {describe(error)}")
        elif self.error != describe(error):
            self._log().warning("cannot read or renew the Lease", error=describe(error))
        self.error = describe(error)

    def _notice_loss(self) -> None:
        if self.term and not self.term.valid():
            self.term = None
            self._log().warning("lost the Lease; standing by")

    def _abstain(self, obstacle: str) -> float:
        """End the term, and free the Lease. Return the seconds until that may be done."""
        if self.term:
            self.term.end()
            self.term = None
            # Hooks get as long to end as when a renewal fails.
            self._release_at = time.monotonic() + seconds(self._lease.duration) - self._renew_deadline
            self._log().warning("giving the Lease up, so that another replica can work", error=obstacle)
        if (wait := self._release_at - time.monotonic()) > 0:
            return wait
        if self._may_hold:
            self._release()
            self._may_hold = False
        return 0.0

    def _try(self) -> float:
        """Take or renew the Lease if that is allowed. Otherwise return the seconds until it will be."""
        self._session = self._session or Session(self._info.credentials)
        if self._stop.is_set():
            raise Interrupted
        # A connection that has died must leave time for another try before the deadline.
        timeout = self._renew_deadline / 3
        began, record = time.monotonic(), self._read(self._session, timeout)
        spec = record.get("spec") or {}
        if wait := self._candidate.free_in(spec, time.monotonic()):
            if self.term:
                self.term.end()
            if self._holder != spec["holderIdentity"]:
                self._holder = spec["holderIdentity"]
                self._log().info("standing by", leader=self._holder)
            return wait
        self._may_hold = True
        try:
            self._write(self._session, record, self._candidate.claim(spec, time.time()), timeout)
        except ApiError as error:
            if error.status == 409:
                return 0.0
            raise
        self._notice_loss()
        # From before the request: a rival may have started its count as soon as the write went through.
        if self.term:
            self.term.deadline = began + self._renew_deadline
        else:
            self.term, self._holder = Term(began + self._renew_deadline), None
            self._log().info("leading")
        return 0.0

    def _release(self) -> None:
        self._clear_holder()

    # The renewal that `stop` aborted can still land between the read and the write.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == 409),
        stop=tenacity.stop_after_attempt(2),
        reraise=True,
    )
    def _clear_holder(self) -> None:
        with contextlib.closing(Session(self._info.credentials)) as session:
            record = self._read(session, RELEASE_TIMEOUT)
            spec = record.get("spec") or {}
            if spec.get("holderIdentity") == self._candidate.identity:
                self._write(session, record, self._candidate.release(spec, time.time()), RELEASE_TIMEOUT)

    def _place(self) -> tuple[str, str]:
        namespace, name = split_lease_name(self._lease.name)
        return namespace or self._info.credentials.namespace, name

    def _read(self, session: Session, timeout: float) -> dict[str, Any]:
        namespace, name = self._place()
        try:
            return session.json(
                "GET", f"/apis/{GROUP}/v1/namespaces/{namespace}/leases/{name}", timeout=timeout
            )
        except ApiError as error:
            if error.status == 404:
                return {}
            raise

    def _write(self, session: Session, record: dict[str, Any], spec: Spec, timeout: float) -> None:
        namespace, name = self._place()
        path = f"/apis/{GROUP}/v1/namespaces/{namespace}/leases"
        body = {
            "apiVersion": f"{GROUP}/v1",
            "kind": "Lease",
            "metadata": {"name": name},
            **record,
            "spec": spec,
        }
        # The record's resourceVersion makes the server refuse this if a rival has written since.
        session.json(
            "PUT" if record else "POST", f"{path}/{name}" if record else path, body=body, timeout=timeout
        )

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, ApiError):
            where = f" in namespace {self._place()[0]}"
            if error.status == 401:
                return advice.unauthorized(self._info.credentials.server)
            if error.status == 403:
                return advice.forbidden(error, GROUP, "leases", where, list(self._verbs))
            if error.status in (404, 422):
                return ConfigError(
                    f"cannot make the Lease{where}: {error}.\nGive one that exists, as NAMESPACE/NAME."
                )
        return error

"""The supervisor's thread: it keeps the children that run equal to the children that should."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from watcher.cluster.election import Term
from watcher.cluster.lease import Elector
from watcher.journal.store import MemoryStore
from watcher.model.durations import Duration
from watcher.model.errors import ConfigError, JournalTaken, WatcherError
from watcher.model.logs import describe, logger
from watcher.model.outcomes import checked_seconds
from watcher.runtime import waits
from watcher.runtime.child import Child
from watcher.runtime.dispatcher import SHUTDOWN, Ending
from watcher.runtime.member import Member
from watcher.runtime.spec import ChildSpec, with_memory
from watcher.runtime.status import Phase, SupervisorStatus
from watcher.runtime.terms import Terms

_RETAKE_DELAY = 1.0


class Tree:
    """Safe from any thread. Nothing that blocks is done under the lock, so nothing holds the thread up."""

    def __init__(self, max_restarts: int, ends_when_empty: bool = False) -> None:
        # Re-entrant, so that a signal handler can stop what the main thread waits for.
        self.changed = threading.Condition(threading.RLock())
        self.members: dict[str, Member] = {}
        self._max_restarts = max_restarts
        self._ends_when_empty = ends_when_empty
        self._elector: Elector | None = None
        self._term: Term | None = None
        self._thread: threading.Thread | None = None
        self._started = False
        self._stopping: Ending | None = None
        self._stopped = False
        self._emptied: Ending | None = None

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def admit(self, spec: ChildSpec) -> Member:
        if not isinstance(spec, ChildSpec):
            raise ConfigError(f"a supervisor takes what child_spec() returns; got {type(spec).__name__}.")
        with self.changed:
            if self._stopping:
                raise WatcherError(f"cannot start {spec.name}: the supervisor has been stopped")
            if spec.name in self.members:
                raise ConfigError(f"two watchers have the name {spec.name}. Give one of them another name.")
            member = self.members[spec.name] = Member(spec, founding=self._thread is None)
            self._emptied = None
            self.changed.notify_all()
        return member

    def start(self, elector: Callable[[], Elector | None]) -> None:
        with self.changed:
            if self._stopping:
                raise WatcherError("a supervisor that has been stopped cannot start again. Make a new one.")
            if self._thread is None:
                self._elector = elector()
                self._thread = threading.Thread(target=self._run, name="watcher supervisor", daemon=True)
                self._thread.start()
            members = list(self.members.values())
        try:
            self._wait(members, lambda: self._started or self._stopped, None)
        except BaseException:
            # Ctrl-C: the caller will never get a handle to stop it with.
            self.dismiss(None)
            raise
        if self._stopped and not self._started:
            self.outcome(None, None)

    def await_start(self, member: Member) -> None:
        def settled() -> bool:
            return member.has_started or member.ending is not None or not member.hurried

        if not member.founding:
            self._wait([member], settled, None)
            if member.ending and member.ending.error and not member.has_started:
                raise member.ending.error

    def dismiss(self, member: Member | None) -> None:
        """Ask a member, or with None the whole tree, to stop."""
        with self.changed:
            if member is None:
                self._stopping = self._stopping or SHUTDOWN
            else:
                member.wanted = False
            if not waits.interrupted():
                # Here as well as on the thread, so that a child whose turn it is starts no more hooks.
                self._stop_children()
            self._stopped |= self._thread is None and self._stopping is not None
            self.changed.notify_all()

    def join(self, member: Member | None, timeout: Duration | None) -> bool:
        """Wait for a member, or the whole tree, to end. Return False at once if that would wait for ever."""
        if member and not self._ends_when_empty:
            return self._wait([member], lambda: member.ending is not None, timeout)
        with self.changed:
            members = list(self.members.values())
        if not self._wait(members, lambda: self._stopped, timeout):
            return False
        if self._thread:
            self._thread.join()
        return True

    def outcome(self, member: Member | None, timeout: Duration | None) -> Any:
        if member is None:
            with self.changed:
                members = list(self.members.values())
            possible = self._wait(members, lambda: self._stopped or self._idle_end() is not None, timeout)
            if possible and self._stopping:
                self.join(None, None)
        else:
            possible = self.join(member, timeout)
        if not possible:
            raise WatcherError("a hook cannot wait for its own watcher to end")
        ending = (member.ending if member else self._stopping or self._emptied) or SHUTDOWN
        if ending.error:
            raise ending.error
        return ending.reason

    def _idle_end(self) -> Ending | None:
        return None if self._stopping else self._emptied

    def _wait(self, members: list[Member], condition: Callable[[], bool], timeout: Duration | None) -> bool:
        seconds = None if timeout is None else checked_seconds("timeout", timeout)
        with waits.waiting_for(members) as possible, self.changed:
            if possible and not self.changed.wait_for(condition, seconds):
                raise TimeoutError(f"still running after {seconds:g}s")
            return possible

    def status(self) -> SupervisorStatus:
        with self.changed:
            members, stopping, elector = list(self.members.values()), self._stopping, self._elector
            failure = describe(stopping.error) if stopping and stopping.error else None
            leader = elector.leading if elector else None
            phase: Phase
            if stopping:
                phase = "failed" if failure else "stopped" if self._stopped else "stopping"
            else:
                phase = "starting" if not self._started else "standby" if leader is False else "running"
        watchers = tuple(member.status() for member in members)
        return SupervisorStatus(phase, watchers, leader, failure or (elector.error if elector else None))

    def _run(self) -> None:
        try:
            if self._elector:
                self._elector.start()
            with self.changed:
                while True:
                    timeout = self._reconcile()
                    if self._stopping and not self.members:
                        break
                    self.changed.wait(timeout)
        except BaseException as error:
            self._stopping = Ending(error, error=error)
            for member in list(self.members.values()):
                if member.child:
                    member.child.dispatcher.stop()
                self._remove(member, self._stopping)
        finally:
            if self._elector:
                self._elector.stop()
            with self.changed:
                self._stopped = True
                self.changed.notify_all()

    def _reconcile(self) -> float | None:
        """Return the seconds after which to do this again, even if nothing is heard."""
        for member in list(self.members.values()):
            self._observe(member)
        if self._elector and self._elector.failure:
            self._fail(self._elector.failure)
        self._stop_children()
        self._follow_lease()
        delays = [] if self._stopping else self._start_children()
        if self._term and self._term.valid():
            delays.append(self._term.deadline - time.monotonic())
        return min(delays, default=None)

    def _observe(self, member: Member) -> None:
        child = member.child
        if child is None:
            return
        if child.started and not member.has_started:
            member.has_started = True
            self.changed.notify_all()
        ending = child.ending
        if ending is None:
            return
        # It set `ending` under our lock as its last act.
        child.thread.join()
        taken = child.terms.leased and isinstance(ending.error, JournalTaken) and not member.temporary
        deposed = not child.terms.may_run() and (ending is SHUTDOWN or taken)
        if member.wanted and not self._stopping and (deposed or taken):
            # With a Lease that is still ours, it was a former leader's late claim that took the journal.
            member.child, member.hurried = None, False
            member.not_before = time.monotonic() + (0 if deposed else _RETAKE_DELAY)
            return
        if ending.error and (child.started or not member.hurried):
            logger(watcher=member.spec.name).error("the watcher has failed", error=describe(ending.error))
        self._remove(member, ending)
        awaited_elsewhere = not member.founding and member.hurried and not child.started
        starting = member.founding and not self._started and not child.started
        if ending.error and (starting or not (member.temporary or awaited_elsewhere)):
            self._fail(ending.error)
        elif not self.members and self._ends_when_empty:
            self._stopping = self._stopping or ending
        elif not self.members and member.wanted:
            self._emptied = Ending("normal") if ending.error else ending

    def _fail(self, error: BaseException) -> None:
        if not (self._stopping and self._stopping.error):
            self._stopping = Ending(error, error=error)

    def _remove(self, member: Member, ending: Ending) -> None:
        phase: Phase = "failed" if ending.error else "stopped"
        member.last_status = dataclasses.replace(member.status(), phase=phase)
        member.child, member.ending = None, ending
        del self.members[member.spec.name]
        self.changed.notify_all()

    def _stop_children(self) -> None:
        deposed = self._term is not None and not self._term.valid()
        later_guests = later_others = False
        for member in reversed(list(self.members.values())):
            guest = member.temporary and not member.founding
            if deposed and guest:
                # Whoever started it starts it again, from what is true then.
                member.wanted = False
            if member.child is None:
                if self._stopping or not member.wanted:
                    self._remove(member, SHUTDOWN)
                continue
            # Temporary children that were added one after another stop together: there may be hundreds.
            its_turn = not later_others and (guest or not later_guests)
            if deposed or not member.wanted or (self._stopping and its_turn):
                member.child.dispatcher.stop()
            later_guests, later_others = later_guests or guest, later_others or not guest
        if self._ends_when_empty and not self.members:
            self._stopping = self._stopping or SHUTDOWN

    def _follow_lease(self) -> None:
        if self._elector is None:
            return
        if self._term and not self._term.valid() and not any(m.child for m in self.members.values()):
            self._term = None
        if self._term is None and (term := self._elector.term) and term.valid():
            self._term = term

    def _start_children(self) -> list[float]:
        delays: list[float] = []
        if self._elector and not (self._term and self._term.valid()):
            # Also while the last term's children end: one of their hooks may be waiting for a start.
            if self._elector.decided and (self._term or not self._elector.leading):
                self._stand_by()
            return delays
        in_order = True
        for member in self.members.values():
            if member.child is None and (in_order or not member.founding):
                if (delay := member.not_before - time.monotonic()) > 0:
                    delays.append(delay)
                else:
                    self._launch(member)
            if member.child and (left := member.child.enforce_start_timeout()) is not None:
                delays.append(left)
            if member.founding and not (member.child and member.child.started):
                in_order = False
        if in_order and not self._started:
            self._started = True
            self.changed.notify_all()
        return delays

    def _stand_by(self) -> None:
        if not self._started or any(member.hurried for member in self.members.values()):
            for member in self.members.values():
                member.hurried = False
            self._started = True
            self.changed.notify_all()

    def _launch(self, member: Member) -> None:
        term = self._term
        if term and member.spec._memory is None:
            # An outage can cost us the Lease with no handover, and must not cost us our place as well.
            member.spec = with_memory(member.spec, MemoryStore())
        may_run = term.valid if term else lambda: True
        siblings = frozenset(name for name, other in self.members.items() if other.founding)
        terms = Terms(
            self._max_restarts, not member.has_started, member.hurried, bool(term), may_run, siblings
        )
        child = Child(member.spec, terms, member, self.changed)
        child.thread.start()
        member.child = child

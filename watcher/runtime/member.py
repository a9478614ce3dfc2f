"""A child's place in its supervisor, which outlasts the runs that a Lease starts and ends."""

from dataclasses import dataclass

from watcher.runtime import waits
from watcher.runtime.child import Child
from watcher.runtime.dispatcher import Ending
from watcher.runtime.spec import ChildSpec
from watcher.runtime.status import Status


@dataclass(eq=False)
class Member:
    """Changes under the supervisor's lock."""

    spec: ChildSpec
    founding: bool
    """It was there when the supervisor started, so it starts in order, and its start is the supervisor's."""
    hurried: bool = True
    wanted: bool = True
    has_started: bool = False
    not_before: float = 0.0
    child: Child | None = None
    ending: Ending | None = None
    last_status: Status | None = None

    @property
    def temporary(self) -> bool:
        return self.spec.restart == "temporary"

    def status(self) -> Status:
        if self.last_status:
            return self.last_status
        if child := self.child:
            with waits.holding_a_watcher():
                return child.status()
        return Status(self.spec.name, "starting" if self.hurried else "standby", self.temporary)

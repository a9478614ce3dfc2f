"""React to changes in a Kubernetes cluster without losing any."""

from watcher.cluster.client import Cluster
from watcher.cluster.lease import Lease
from watcher.invoker.invoker import FunctionInvoker
from watcher.invoker.request import Request
from watcher.model.durations import Duration
from watcher.model.errors import ApiError, ConfigError, StartTimeout, Unreachable, WatcherError, WatcherFailed
from watcher.model.events import Event, EventType
from watcher.model.fields import Change
from watcher.model.options import option
from watcher.model.outcomes import SYNCED, TIMEOUT, Continue, NoReply, Reject, Retry, Stop
from watcher.runtime.behaviour import Result, Watcher
from watcher.runtime.connect import connect
from watcher.runtime.mailbox import Timer
from watcher.runtime.ref import WatcherRef
from watcher.runtime.spec import ChildSpec
from watcher.runtime.status import Status, SupervisorStatus
from watcher.runtime.supervisor import Supervisor
from watcher.service.metrics import Metrics

__all__ = [
    "SYNCED",
    "TIMEOUT",
    "ApiError",
    "Change",
    "ChildSpec",
    "Cluster",
    "ConfigError",
    "Continue",
    "Duration",
    "Event",
    "EventType",
    "FunctionInvoker",
    "Lease",
    "Metrics",
    "NoReply",
    "Reject",
    "Request",
    "Result",
    "Retry",
    "StartTimeout",
    "Status",
    "Stop",
    "Supervisor",
    "SupervisorStatus",
    "Timer",
    "Unreachable",
    "Watcher",
    "WatcherError",
    "WatcherFailed",
    "WatcherRef",
    "connect",
    "option",
]

"""An invoker for tests, and what a receiver got from one."""

from collections.abc import Iterable

from tests.support.receiver import Request
from watcher import FunctionInvoker
from watcher.triggers.runner import TriggerInvoker


class Invoker(FunctionInvoker):
    kind = "ConfigMap"


class Resting(Invoker):
    """Delivered to as a trigger's invoker is, with no trigger."""

    @classmethod
    def _watcher_configure(cls, settings, options):
        return TriggerInvoker._watcher_configure(settings, options)


def name_in(request: Request) -> str:
    return request.json()["metadata"]["name"]


def calls(requests: Iterable[Request]) -> list[tuple[str, str]]:
    """Return each request's event type and the name of its object."""
    return [(request.headers["X-Kubernetes-Event-Type"], name_in(request)) for request in list(requests)]

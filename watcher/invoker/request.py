"""What is sent to a function, in each format."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from watcher.model.events import Event, EventType

_FISSION_TYPES = {EventType.CREATED: "ADDED", EventType.MODIFIED: "MODIFIED", EventType.DELETED: "DELETED"}


@dataclass(slots=True)
class Request:
    """One POST. A `body` that is neither bytes nor text is sent as JSON.

    Without `url` it goes to the invoker's. The token and the signature go only to that one's host and port.
    `accept` names further status codes that mean "delivered", such as `[302, 409]`.
    """

    body: Any = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)
    accept: Collection[int] = ()

    def __post_init__(self) -> None:
        if self.accept != () and not (
            isinstance(self.accept, Collection)
            and all(isinstance(status, int) and 200 <= status < 600 for status in self.accept)
        ):
            raise TypeError(f"accept must be a list of status codes, such as [302]; got {self.accept!r}")


def function_path(namespace: str, name: str, tag: str | None) -> str:
    """Fission's rule. `tag` is an alias or a version."""
    where = "" if namespace == "default" else f"{namespace}/"
    return f"/fission-function/{where}{name}{f':{tag}' if tag else ''}"


def fission(event: Event) -> Request:
    headers = {
        "X-Kubernetes-Event-Type": _FISSION_TYPES[event.type],
        "X-Kubernetes-Object-Type": event.obj["kind"],
    }
    return Request(event.raw, headers)


def cloudevents(event: Event, watcher: str) -> Request:
    """The binary mode of CloudEvents 1.0."""
    metadata = event.obj["metadata"]
    attributes = {
        "specversion": "1.0",
        "id": event.id,
        "source": f"/watchers/{quote(watcher)}",
        "type": f"k8s-watcher.{event.type}",
        "subject": "/".join(filter(None, (metadata.get("namespace"), metadata["name"]))),
        "kind": event.obj["kind"],
        "apiversion": event.obj["apiVersion"],
    }
    return Request(event.raw, {f"ce-{name}": quote(value, safe="/:@") for name, value in attributes.items()})

"""What the rules would do with some objects. Nothing is sent, and nothing is kept."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml

from watcher.cluster.client import Cluster, info_of, resource_of
from watcher.cluster.http.session import Session
from watcher.model.errors import ConfigError
from watcher.model.events import CREATED, MODIFIED, Event
from watcher.model.observations import Resource
from watcher.model.resources import built_in, is_named
from watcher.model.scope import KindScope, NamespaceScope
from watcher.model.text import printable
from watcher.rules.definitions import Rule, Watch
from watcher.rules.evaluation import Evaluation
from watcher.rules.notification import Reference
from watcher.rules.state import Alert

Object = dict[str, Any]

LARGEST_FILE = 64 << 20


@dataclass(frozen=True)
class Finding:
    rule: Rule
    object: Reference
    outcome: str
    """It is "firing", "resolved" or "error"."""
    text: str


def rehearse(watch: Watch, objects: Iterable[Object], cluster: str | None) -> Iterator[Finding]:
    """Each object is taken as created, or as modified if it has come before. Every timer has run out."""
    states: dict[str, tuple[bytes, dict[str, Alert]]] = {}
    for obj in objects:
        about, raw, now = Reference.to(obj), msgspec.json.encode(obj), time.time()
        old, alerts = states.get(str(about), (None, {}))
        event = Event(MODIFIED if old else CREATED, raw, old, ("",), 1, "watch").redacted()
        evaluation = Evaluation(watch, event, now, cluster, is_narrowed=False)
        verdict = evaluation.run(alerts, is_change=True)
        for rule in watch.rules:
            if (alert := verdict.alerts.get(rule.name)) and not alert.token:
                verdict.alerts[rule.name] = Alert(alert.since, event.id)
                verdict.notifications.append(evaluation.notification(rule, "firing", event.id))
            elif alert and alert.ended is not None:
                del verdict.alerts[rule.name]
                verdict.notifications.append(evaluation.notification(rule, "resolved", alert.token))
        states[str(about)] = (raw, verdict.alerts)
        for rule, note in verdict.notifications:
            yield Finding(rule, about, note.status, note.message)
        for rule, key, error in verdict.failures:
            yield Finding(rule, about, "error", f"`{key}`: {error}")


def live_objects(cluster: Cluster, watch: Watch, scope: Mapping[str, Any]) -> Iterator[Object]:
    """`scope` has the options with which the watch would run."""
    namespaces = NamespaceScope.parse(scope["namespace"]) if scope["namespace"] else None
    selectors = {name: scope[name] for name in ("label_selector", "field_selector")}
    for resource in _resources(cluster, KindScope.parse(watch.kind), namespaces is not None):
        by_name = namespaces.names if namespaces and resource.namespaced and not namespaces.is_filter else ()
        for namespace in by_name or (None,):
            for obj in cluster.list(
                resource.plural, namespace, api_version=resource.api_version, **selectors
            ):
                home = obj["metadata"].get("namespace")
                if not (home and namespaces) or namespaces.allows_name(home):
                    yield obj


def _resources(cluster: Cluster, kinds: KindScope, namespaced_only: bool) -> list[Resource]:
    resources = [resource_of(cluster, name) for name in kinds.names]
    if kinds.patterns:
        site = info_of(cluster)
        with contextlib.closing(Session(site.credentials)) as session:
            offered = site.catalog(session, fresh=True).resources
        resources += (r for r in offered if "watch" in r.verbs and kinds.matches(r, namespaced_only))
    return list({str(resource): resource for resource in resources}.values())


def is_of_kind(obj: Object, kinds: KindScope) -> bool:
    """With no cluster to ask, a custom kind's plural is taken to be the usual English one."""
    kind, (group, _, version) = obj["kind"], obj["apiVersion"].rpartition("/")
    word = kind.lower()
    plural = f"{word}es" if word.endswith(("s", "x", "ch", "sh")) else f"{word}s"
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        plural = f"{word[:-1]}ies"
    resource = built_in(kind, obj["apiVersion"]) or Resource(group, version, plural, kind, True)
    return any(is_named(resource, name) for name in kinds.names) or kinds.matches(resource, False)


class _Loader(yaml.SafeLoader):
    """Reads as kubectl does: a time stays text."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            problem = "objects may not use aliases; write the value out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        return super().compose_node(parent, index)


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def read_objects(data: bytes, name: str) -> list[Object]:
    """Take what `kubectl get -o yaml` or `-o json` prints, or manifests with `---` between them."""
    cure = "Give what `kubectl get -o yaml` prints."
    if len(data) > LARGEST_FILE:
        raise ConfigError(f"{name} is larger than the limit of {LARGEST_FILE >> 20} MiB. Split it.")
    try:
        documents = _documents(data)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{name}:{mark.line + 1}" if mark else name
        raise ConfigError(f"{where}: {printable(problem or 'this is not YAML or JSON')}.\n{cure}") from None
    objects = []
    for document in filter(None, documents):
        is_list = isinstance(document, dict) and str(document.get("kind")).endswith("List")
        items = document.get("items") or [] if is_list else document
        objects += items if isinstance(items, list) else [items]
    for number, obj in enumerate(objects, 1):
        try:
            msgspec.convert(obj, _Shape)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"object {number} in {name} is not a Kubernetes object: {error}.\n{cure}"
            ) from None
    return objects


def _documents(data: bytes) -> list[Any]:
    try:
        return [json.loads(data)]
    except ValueError:
        return list(yaml.load_all(data, _Loader))


class _Metadata(msgspec.Struct):
    name: str
    namespace: str | None = None
    labels: dict[str, str] | None = None


class _Shape(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    metadata: _Metadata

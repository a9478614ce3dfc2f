"""Restarts a workload labelled k8s-watcher/reload=true when a ConfigMap or Secret that it uses changes."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from watcher import Reconciler, Related


class Reloader(Reconciler[None]):
    kind = ["deployments.apps", "statefulsets.apps", "daemonsets.apps"]
    label_selector = "k8s-watcher/reload=true"
    permissions = {each: ["patch"] for each in kind}
    maps, secrets = Related("ConfigMap"), Related("Secret")

    def reconcile(self, workload: dict[str, Any]) -> None:
        meta, before, changed = workload["metadata"], dict(self.event.memo), []
        (digests := self.event.memo).clear()
        for kind, name in sorted(set(sources(workload["spec"]["template"]["spec"]))):
            key, found = f"{kind}/{name}", (self.secrets if kind == "secret" else self.maps).get(name)
            content = found and json.dumps([meta["uid"], found.get("data"), found.get("binaryData")])
            # Pods could not start without a source that has gone, so its last digest stands.
            digests[key] = hashlib.sha256(content.encode()).hexdigest()[:16] if content else before.get(key)
            if found and before.get(key, digests[key]) != digests[key]:
                changed.append(f"{key}@{found['metadata']['resourceVersion']}")
        if changed:
            template = {"metadata": {"annotations": {"k8s-watcher/reloaded-for": ",".join(changed)}}}
            patch = {"spec": {"template": template}}
            self.cluster.patch(f"{workload['kind']}.apps", meta["name"], patch, meta["namespace"])


def sources(node: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if match := isinstance(node, dict) and re.fullmatch("(configMap|secret)(Ref|KeyRef)?", field):
        yield match[1], node.get("name") or node.get("secretName", "")
    for name, part in node.items() if isinstance(node, dict) else ((field, it) for it in node):
        yield from sources(part, name) if isinstance(part, dict | list) else ()

"""Restarts a workload labelled k8s-watcher/reload=true when a ConfigMap or Secret that it uses changes."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from watcher import Reconciler, Related

DIGESTS, RELOADED_FOR = "k8s-watcher/digests", "k8s-watcher/reloaded-for"


class Reloader(Reconciler[None]):
    """The workload's annotation outlasts this process. The memo outlasts a `kubectl replace` or an undo."""

    kind = ["deployments.apps", "statefulsets.apps", "daemonsets.apps"]
    label_selector = "k8s-watcher/reload=true"
    permissions = {each: ["patch"] for each in kind}
    maps, secrets = Related("ConfigMap"), Related("Secret")

    def reconcile(self, workload: dict[str, Any]) -> None:
        meta, remembered, changed, digests = workload["metadata"], dict(self.event.memo), [], dict[str, str]()
        # A copy of a workload has its annotation too, but Pods of its own.
        text = meta.get("annotations", {}).get(DIGESTS, "")
        stored = dict(re.findall(r" (\S+)=(\w*)", text)) if text.startswith(meta["uid"]) else {}
        (memo := self.event.memo).clear()
        for kind, name in sorted(set(sources(workload["spec"]["template"]["spec"]))):
            key, found = f"{kind}/{name}", (self.secrets if kind == "secret" else self.maps).get(name)
            if not found:
                # Pods could not start without a source that has gone, so its last digest stands.
                digests[key] = stored.get(key, "")
                if key in remembered or not digests[key]:
                    memo[key] = remembered.get(key)
                continue
            # Without the Secret's UID, a reader of the workload cannot check a guess at a password.
            digests[key] = digest(found["metadata"]["uid"] if kind == "secret" else "", found)
            memo[key] = digest(meta["uid"], found)
            before, now = (remembered, memo) if key in remembered else (stored, digests)
            if before.get(key, now[key]) != now[key]:
                changed.append(f"{key}@{found['metadata']['resourceVersion']}")
        if changed or digests != stored:
            text = " ".join([meta["uid"], *map("=".join, digests.items())])
            patch: dict[str, Any] = {"metadata": {"annotations": {DIGESTS: text}}}
            if changed:
                patch["spec"] = {"template": {"metadata": {"annotations": {RELOADED_FOR: ",".join(changed)}}}}
            self.cluster.patch(f"{workload['kind']}.apps", meta["name"], patch, meta["namespace"])


def digest(salt: str, source: dict[str, Any]) -> str:
    content = json.dumps([salt, source.get("data"), source.get("binaryData")])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def sources(node: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if match := isinstance(node, dict) and re.fullmatch("(configMap|secret)(Ref|KeyRef)?", field):
        yield match[1], node.get("name") or node.get("secretName", "")
    for name, part in node.items() if isinstance(node, dict) else ((field, it) for it in node):
        yield from sources(part, name) if isinstance(part, dict | list) else ()

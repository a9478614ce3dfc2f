"""Looking at a watcher's process from outside, as an operator does."""

import json
import re
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.environment import ROOT
from tests.support.objects import Object, manifest
from tests.support.process import Process
from tests.support.waiting import TIMEOUT, wait_for

REPORTER = "tests.support.reporter"
LISTEN = "--listen=127.0.0.1:0"


def logged(process: Process, event: str, count: int = 1) -> dict[str, Any]:
    """Wait for the count-th line of the JSON log with this message."""
    return json.loads(process.wait_for_stderr(f'"event": "{event}"', count)[count - 1])


def hooks(process: Process) -> list[str]:
    """Return the hooks that a Reporter has run."""
    return [line["hook"] for line in process.json_lines()]


def refusal(process: Process) -> str:
    """Return the message of a process that must end as after a ConfigError."""
    assert process.wait() == 2
    lines = [line for line in process.stderr if not line.startswith("{")]
    assert 1 <= len(lines) <= 2
    assert lines[0].startswith("error: ")
    return "\n".join(lines)


class Probes:
    """The routes of a process that was given `LISTEN`."""

    def __init__(self, process: Process) -> None:
        self.url = logged(process, "listening")["url"]

    def get(self, path: str) -> tuple[int, str]:
        # There is no TLS here, and loading the authorities would take longer than the request.
        reply = httpx.get(self.url + path, trust_env=False, verify=False, timeout=TIMEOUT)
        return reply.status_code, reply.text.strip()

    def wait_for(self, path: str, status: int) -> str:
        return wait_for(lambda: (reply := self.get(path))[0] == status and reply[1], lambda: self.get(path))

    def metric(self, name: str, **labels: str) -> float:
        """Return the sum of the series that have these labels. There must be one."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)


def lease(namespace: str, name: str, **fields: Any) -> Object:
    return manifest("coordination.k8s.io/v1", "Lease", namespace, name, **fields)


def trigger(namespace: str, function: str) -> Object:
    spec = {"type": "Pod", "functionref": {"type": "name", "name": function}}
    return manifest("fission.io/v1", "KubernetesWatchTrigger", namespace, function, spec=spec)


def at_home_in(namespace: str, kubeconfig: Path) -> Path:
    """Give a kubeconfig's context a namespace, as a pod has one."""
    config = json.loads(kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    kubeconfig.write_text(json.dumps(config))
    return kubeconfig


def documented(containing: str) -> str:
    """Return the one block of code in the production and monitoring pages that holds this text."""
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("production.md", "monitoring.md"))
    blocks = re.findall(r"^```\w*\n(.*?)^```", pages, re.M | re.S)
    (block,) = [block for block in blocks if containing in block]
    return block

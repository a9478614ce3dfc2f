"""Running a rules file as a process, or in this one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.process import Process
from tests.support.receiver import Receiver
from tests.support.service import logged
from tests.support.waiting import wait_for

DOWN = {
    "name": "down",
    "kind": "ConfigMap",
    "when": "object.?data.?up.orValue('') == 'no'",
    "message": "${object.metadata.name} is down",
    "resolved": "${object.metadata.name} is back",
}


def write_rules(directory: Path, rules: list[Any], **destinations: Any) -> Path:
    path = directory / "rules.yaml"
    path.write_text(json.dumps({"destinations": destinations, "rules": rules}))
    return path


def started(process: Process, kinds: int = 1) -> Process:
    logged(process, "watching", kinds)
    return process


def heard(receiver: Receiver) -> list[str]:
    """Return a webhook's messages, without those that came again with the same id."""
    return list({body["id"]: body["message"] for body in (r.json() for r in receiver.requests)}.values())


def hears(messages: Callable[[], list[str]], last: str) -> list[str]:
    """Return all messages, once this one is among them."""
    wait_for(lambda: last in messages(), messages)
    return messages()

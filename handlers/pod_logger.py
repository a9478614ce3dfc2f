"""Prints a line for each change to a Pod: readable on a terminal, JSON in a pipe.

python -m watcher.run handlers.pod_logger -n default
"""

import json
import sys
from typing import Any

from watcher import EventType, Stop, Watcher


class PodLogger(Watcher[None]):
    kind = "Pod"
    existing = True

    def handle_event(self, event_type: EventType, pod: dict[str, Any], state: None) -> Stop[None] | None:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        phase = pod.get("status", {}).get("phase", "Unknown")
        if sys.stdout.isatty():
            line = f"{event_type:<9} {namespace}/{name}  {phase}"
            # A phase can hold characters that steer a terminal.
            line = line if line.isprintable() else ascii(line)
        else:
            line = json.dumps({"change": event_type, "namespace": namespace, "name": name, "phase": phase})
        try:
            print(f"{line}\n", end="", flush=True)
        except BrokenPipeError:
            # Whoever was reading has gone, as `head` does.
            return Stop("normal", state)
        return None

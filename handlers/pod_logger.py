"""Prints a line for each change to a Pod: readable on a terminal, JSON in a pipe.

python -m watcher.run handlers.pod_logger -n default
"""

import json
import sys
from typing import Any

from watcher import EventType, Retry, Stop, Watcher


class PodLogger(Watcher[None]):
    kind = "Pod"
    existing = True
    # A viewer shows what there is now. Pass --journal to see what changed between two runs.
    journal = ":memory:"

    def handle_event(self, event_type: EventType, pod: dict[str, Any], state: None) -> None:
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
        except OSError as error:
            # Returning Stop here would mark the event done.
            if isinstance(error, BrokenPipeError):
                self.send("the reader has gone")
            else:
                self.log.warning("cannot write; events wait", error=error.strerror)
            raise Retry(why=error.strerror, counted=False) from None

    def handle_info(self, message: object, state: None) -> Stop[None] | None:
        return Stop("normal", state) if message == "the reader has gone" else None

"""A target for the command line. It prints a line of JSON for each hook."""

import json
import time
from pathlib import Path

from watcher import Stop, Watcher, option


class Reporter(Watcher):
    """A ConfigMap's data steers it: `hold` names a file to wait for, and `stop` gives a reason to stop."""

    kind = "ConfigMap"
    note: str = option("")

    def init(self, arg):
        self.report("init", note=self.note)

    def handle_event(self, event_type, obj, state):
        data = obj.get("data", {})
        self.report("event", id=self.event.id, type=event_type, name=obj["metadata"]["name"], data=data)
        if "hold" in data:
            self.wait_for_file(Path(data["hold"]))
            self.report("released")
        return Stop(data["stop"], state) if "stop" in data else None

    def terminate(self, reason, state):
        self.report("terminate", reason=str(reason))

    def wait_for_file(self, path):
        while not path.exists():
            time.sleep(0.01)

    def report(self, hook, **facts):
        print(json.dumps({"hook": hook, "at": time.monotonic(), **facts}) + "\n", end="", flush=True)

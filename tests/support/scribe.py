"""A watcher to run as a process. It prints each event as a line of JSON, and does what `data.do` says."""

import json
import os
import signal
import time

from watcher import Reject, Retry, Watcher, option


class Scribe(Watcher):
    kind = "ConfigMap"
    name = "scribe"
    delay: float = option(0.0)
    obedient: bool = option(True)

    def handle_event(self, event_type, obj, state):
        event, data = self.event, obj.get("data", {})
        line = {
            "id": event.id,
            "type": event_type,
            "origin": event.origin,
            "attempt": event.attempt,
            "name": obj["metadata"]["name"],
            "uid": obj["metadata"]["uid"],
            "n": data.get("n"),
            "old": event.old and event.old.get("data", {}).get("n"),
            "first": self.once("seen"),
        }
        # Before the line, so that a kill here shows if the event was counted as done too early.
        time.sleep(self.delay)
        # One write, so that neither another worker nor a kill can split it.
        os.write(1, f"{json.dumps(line)}\n".encode())
        match self.obedient and data.get("do"):
            case "retry, then die" if not vars(self).setdefault("retried", []):
                self.retried.append(event.id)
                raise Retry(0)
            case "die" | "retry, then die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hold":
                self.stopping.wait()
            case "reject":
                raise Reject("told to")


def arguments(kubeconfig, namespace, journal, **options):
    """The interpreter's arguments that run a Scribe."""
    flags = ["--kubeconfig", kubeconfig, "--namespace", namespace, "--journal", journal]
    return ["-m", "watcher.run", __name__, *flags, *(f"--set={k}={v}" for k, v in options.items())]


def told(process, *fields, count=0):
    """Wait for `count` lines, and return these fields of each line so far."""
    process.wait_for_stdout(count=count)
    return [tuple(line[field] for field in fields) for line in process.json_lines()]

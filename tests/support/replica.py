"""`python -m tests.support.replica ARGUMENTS` is the `watcher` command with short Lease timings.

`REPLICA_DETOUR=PORT:OTHER` leads its API requests through a proxy of its own, since replicas must agree on
the server's address. `REPLICA_DEFAULT_TIMINGS=1` leaves the timings alone.
"""

import json
import os
import runpy
import socket
import time

from watcher import Lease, Watcher
from watcher.supervision import journal_check

TIMINGS = {"duration": 4, "renew_deadline": 3, "retry_period": 0.3}


class Clerk(Watcher):
    """Prints each event as a line of JSON."""

    kind = "ConfigMap"
    name = "clerk"

    def init(self, arg):
        return os.urandom(8).hex()

    def handle_event(self, event_type, obj, instance):
        event, metadata = self.event, obj["metadata"]
        old = event.old and int(event.old["data"]["n"])
        change = (event_type, metadata["name"], metadata["uid"], int(obj["data"]["n"]), old, event.origin)
        # Slow enough that a kill finds events in hand.
        time.sleep(0.02)
        line = {"id": event.id, "change": change, "instance": instance, "at": time.monotonic()}
        os.write(1, f"{json.dumps(line)}\n".encode())


def held(process):
    """Return the shards that a process last said it holds."""
    lines = [line for line in process.stderr if '"holding shards"' in line]
    return set(json.loads(lines[-1])["shards"]) if lines else set()


def are_even(processes, count):
    shares = [held(process) for process in processes]
    sizes = [len(share) for share in shares]
    return sum(sizes) == len(set().union(*shares)) == count and max(sizes) - min(sizes) <= 1


def detour(port, other):
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda host, to, **options: resolve(host, other if to == port else to, **options)


if __name__ == "__main__":
    if ports := os.environ.get("REPLICA_DETOUR"):
        detour(*map(int, ports.split(":")))
    if not os.environ.get("REPLICA_DEFAULT_TIMINGS"):
        Lease.__init__.__kwdefaults__.update(TIMINGS)
        journal_check.PATIENCE = 1.0
    runpy.run_module("watcher", run_name="__main__")

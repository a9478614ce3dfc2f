"""One replica of a sharded watcher whose hook waits. It answers each line of input with what it has done.

Hooks are held until `begin`, so that the speed of the writes is not what is measured.
"""

import json
import os
import sys
import threading
import time

from watcher import Cluster, Lease, Supervisor, Watcher

SHARDS = 16
WAIT = 0.02
_may_begin = threading.Event()


class Waits(Watcher):
    kind = "Pod"

    def init(self, handled):
        return handled

    def handle_event(self, event_type, pod, handled):
        _may_begin.wait()
        time.sleep(WAIT)
        handled.append((pod["metadata"]["name"], time.monotonic()))


def main(kubeconfig, namespace, journal, lease):
    replies, handled = os.fdopen(os.dup(1), "w", buffering=1), []
    os.dup2(2, 1)
    spec = Waits.child_spec(handled, cluster=Cluster(kubeconfig), namespace=namespace, journal=journal)
    with Supervisor([spec], lease=Lease(f"{namespace}/{lease}", shards=SHARDS)) as supervisor:
        print("null", file=replies)
        for line in sys.stdin:
            if json.loads(line)[0] == "begin":
                _may_begin.set()
            (status,), count = supervisor.status.watchers, len(handled)
            shards = list(status.shards) if status.synced else []
            print(json.dumps([shards, status.objects, handled[:count]]), file=replies)
            del handled[:count]


if __name__ == "__main__":
    main(*sys.argv[1:])

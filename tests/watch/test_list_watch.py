"""Reading one watch."""

import json
import queue
import time
from contextlib import closing
from types import SimpleNamespace

from tests.support.logins import serving
from tests.support.recorder import Recorder
from tests.support.waiting import TIMEOUT
from watcher.cluster.client import ClusterInfo
from watcher.model.observations import Resource
from watcher.watch import list_watch as source


def test_time_spent_waiting_for_room_is_not_taken_for_the_servers_silence(monkeypatch):
    versions, reached = queue.SimpleQueue(), []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(reached))
    monkeypatch.setattr(source, "time", clock)

    def handle(request):
        request.send_response(200)
        request.end_headers()
        while version := versions.get(timeout=TIMEOUT):
            bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
            request.wfile.write(json.dumps(bookmark).encode() + b"\n")

    script = iter(["2", "3", "4"])
    with serving(handle) as url:
        nodes = Resource("", "v1", "nodes", "Node", False)
        watch = source.ListWatch(ClusterInfo(None, None, url), Recorder.child_spec().settings, nodes, "")
        with closing(watch.session), watch.watch("1", 60) as batches:
            versions.put(next(script))
            for batch in filter(None, batches):
                reached.append(batch.position)
                versions.put(next(script, None))
    assert reached == ["2", "3", "4"]

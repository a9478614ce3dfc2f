"""Continuous writes, an invoker with a PostgreSQL journal, and faults in the servers around it."""

import math
import random
import signal
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from tests.support.api import Api
from tests.support.chaos import RECOVERY, Writer
from tests.support.journal_commands import as_json
from tests.support.lag import lagging_server
from tests.support.postgres import PostgresServer
from tests.support.process import Process
from tests.support.proxy import ClusterProxy
from tests.support.receiver import Receiver, Reply
from tests.support.waiting import wait_for

TYPES = {"ADDED": "created", "MODIFIED": "modified", "DELETED": "deleted"}


class EdgeChaos:
    """A context manager. `run` the faults, and then `finish`.

    The API servers keep their history throughout, so every single write is due.
    """

    def __init__(self, cluster, postgres_programs, seed):
        self._cluster = cluster
        self._programs = postgres_programs
        self._seed = seed
        self._random = random.Random(f"edges {seed}")
        self._redirect = None
        self._accepted = []
        self._counts = Counter()

    def __enter__(self):
        with ExitStack() as stack:
            api = stack.enter_context(closing(Api(self._cluster)))
            stack.callback(api.clean_up)
            self._second = stack.enter_context(lagging_server(self._cluster))
            self._namespace = api.create_namespace()
            self._proxy = stack.enter_context(ClusterProxy(self._cluster))
            self._database = stack.enter_context(PostgresServer(self._programs))
            self._journal = self._database.url("postgres")
            self._function = stack.enter_context(Receiver())
            self._function.default = self._answer
            self._start()
            stack.callback(lambda: self._process.close())
            self._process.wait_for_stderr('"watching"')
            self._writer = Writer(api, self._namespace, self._seed)
            self._writes = self._writer.ledger.writes
            self._writing = stack.enter_context(ThreadPoolExecutor(1)).submit(self._writer.run)
            stack.callback(self._writer.stop.set)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(f"seed {self._seed}; the last watcher: {self._process!r}")
        self._cleanup.close()

    def run(self):
        faults = [self.roll_back, self.lag, self.redirect, self.kill]
        for fault in self._random.sample(faults, len(faults)):
            self._let_writes_pass(self._random.randrange(30))
            fault()
            self._catch_up()

    def finish(self):
        """Let the watcher catch up, check the whole run, and return what was counted."""
        self._writer.stop.set()
        self._writing.result()
        self._writer.write("sentinel")
        self._wait_for(lambda: any(change[1] == "sentinel" for _, change in self._accepted))
        self._wait_for(lambda: as_json(self._journal, "journal", "status")[0]["pending"] == 0)
        assert self._process.stop() == 0
        assert as_json(self._journal, "dead-letters", "list") == []
        changes = {}
        for id, change in self._accepted:
            assert changes.setdefault(id, change) == change, f"two changes share an id: {change}"
        delivered, due = _by_name(changes.values()), _by_name(write[:4] for write in self._writes)
        for name in due | delivered:
            assert delivered[name] == due[name], f"{name}: {due[name]} came as {delivered[name]}"
        return {"writes": len(self._writes), "repeats": len(self._accepted) - len(changes), **self._counts}

    def roll_back(self):
        """Fail over to a copy of the database, while it lacks events that the function has not accepted."""
        self._database.copy()
        self._redirect = 302
        self._let_writes_pass(20)
        # Whatever the function has seen was committed.
        made, requests = len(self._writes), self._function.requests
        self._wait_for(lambda: any(int(call.json()["data"]["n"]) >= made - 20 for call in requests[-50:]))
        noticed = len(self._process.wait_for_stderr("lacks the last commits", count=0))
        self._database.fail_over()
        self._redirect = None
        self._process.wait_for_stderr("lacks the last commits", count=noticed + 1)
        self._counts["rollbacks"] += 1

    def lag(self):
        """Lead the watcher to a server whose cache has not reached its position."""
        self._second.lag(math.inf)
        self._catch_up()
        self._proxy.lead_to(self._second.port)
        self._proxy.reset()
        self._let_writes_pass(100 + self._random.randrange(200))
        self._second.lag(0)
        self._catch_up()
        self._proxy.lead_to(int(self._cluster.url.rpartition(":")[2]))
        self._proxy.reset()
        self._counts["lags"] += 1

    def redirect(self):
        for status in (307, 302, 308):
            before, self._redirect = self._counts["redirects"], status
            self._wait_for(lambda before=before: self._counts["redirects"] >= before + 3)
        self._redirect = None

    def kill(self):
        assert self._process.stop(signal.SIGKILL) == -signal.SIGKILL, "it ended by itself"
        self._process.close()
        wait_for(lambda: not as_json(self._journal, "journal", "status")[0]["running"])
        self._start()
        self._counts["kills"] += 1

    def _answer(self, request):
        if (status := self._redirect) and request.path == "/hook":
            self._counts["redirects"] += 1
            return Reply(status, headers={"Location": "/hook/" if status > 302 else "/login"})
        if request.path != "/login":
            obj, headers = request.json(), request.headers
            about = (obj["metadata"]["name"], obj["metadata"]["uid"], int(obj["data"]["n"]))
            self._accepted.append(
                (headers["X-Watcher-Event-Id"], (TYPES[headers["X-Kubernetes-Event-Type"]], *about))
            )
        return 200

    def _start(self):
        flags = ["--kubeconfig", self._proxy.kubeconfig, "--namespace", self._namespace, "--kind=ConfigMap"]
        options = {"url": f"{self._function.url}/hook", "start_timeout": "10m", "max_attempts": 1000}
        flags += ["--journal", self._journal, *(f"--set={name}={value}" for name, value in options.items())]
        self._process = Process([sys.executable, "-m", "watcher.run", "handlers.function_invoker", *flags])

    def _catch_up(self):
        made = len(self._writes)
        self._wait_for(lambda: any(change[3] > made for _, change in self._accepted[-500:]))

    def _let_writes_pass(self, count):
        goal = len(self._writes) + count
        self._wait_for(lambda: len(self._writes) >= goal)

    def _wait_for(self, condition):
        def failed():
            return not self._process.running or (self._writing.done() and self._writing.exception())

        wait_for(lambda: condition() or failed(), timeout=RECOVERY)
        assert not failed(), "the watcher or the writer ended by itself"


def _by_name(changes):
    grouped = defaultdict(list)
    for change in changes:
        grouped[change[1]].append(change)
    return grouped

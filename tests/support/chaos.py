"""Continuous writes, a watcher in a process of its own, and faults at moments that a seed chooses."""

import json
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx

from tests.support import scribe
from tests.support.api import Api
from tests.support.journal_commands import as_json
from tests.support.ledger import Change, Ledger, Life
from tests.support.objects import configmap
from tests.support.process import Process
from tests.support.proxy import ClusterProxy
from tests.support.waiting import wait_for

NAMES = [f"object-{n}" for n in range(30)]
PAUSE_BETWEEN_WRITES = 0.015
# The watcher's backoff alone can last 30 s.
RECOVERY = 90
OPTIONS = {
    "workers": 3,
    # Slow enough that a kill finds events in hand.
    "delay": 0.02,
    "start_timeout": "10m",
    # Kills at random must not add up to a dead letter.
    "max_attempts": 1000,
}


class Writer:
    """The only writer in its namespace, so its ledger is the server's history."""

    def __init__(self, api, namespace, seed):
        self.ledger = Ledger()
        self.stop = threading.Event()
        self._api = api
        self._namespace = namespace
        self._random = random.Random(f"writes {seed}")
        self._newest = {}

    def run(self):
        while not self.stop.wait(PAUSE_BETWEEN_WRITES):
            self.write(self._random.choice(NAMES), self._random.random() < 0.2, self._random.randrange(4000))

    def write(self, name, delete=False, size=0):
        was, n = self._newest.get(name), len(self.ledger.writes)
        obj = configmap(self._namespace, name, {"n": str(n), "pad": "." * size})
        if was and delete:
            self._insist(lambda: self._api.delete(obj), obj, None)
            change, self._newest[name] = was._replace(type="deleted", old=was.n), None
        else:
            send = (lambda: self._api.patch(obj, obj)) if was else (lambda: self._api.create(obj))
            uid = self._insist(send, obj, obj["data"])["metadata"]["uid"]
            change = Change("modified" if was else "created", name, uid, n, was.n if was else None)
            self._newest[name] = change
        self.ledger.writes.append(change)

    def _insist(self, send, obj, data):
        """A write whose answer a restart cut off may have been made, so look before the next try."""
        answers = []

        def written():
            try:
                if not answers:
                    answers.append(None)
                    answers[0] = send()
                    return True
                found = self._api.http.get(self._api.path(obj))
                assert found.status_code in (200, 404), found.text
                answers[0] = found.json() if found.json().get("data") == data else send()
            except httpx.TransportError:
                return False
            return True

        wait_for(written, timeout=RECOVERY)
        return answers[0]


class Chaos:
    """A context manager. `run` the faults, which are methods, and then `finish`."""

    def __init__(self, cluster, journal, seed):
        self._cluster = cluster
        self._journal = journal
        self._seed = seed
        self._random = random.Random(f"faults {seed}")
        self._lives = []
        self.kills = [self.kill, self.kill, self.kill, self.kill_while_starting, self.stop]
        self.resets = [self.reset] * 3

    def __enter__(self):
        with ExitStack() as stack:
            api = stack.enter_context(closing(Api(self._cluster)))
            stack.callback(api.clean_up)
            stack.callback(self._cluster.start_server)
            self._namespace = api.create_namespace()
            self._proxy = stack.enter_context(ClusterProxy(self._cluster))
            self._start()
            stack.callback(lambda: self.process.close())
            self.process.wait_for_stderr('"watching"')
            self._writer = Writer(api, self._namespace, self._seed)
            self._ledger = self._writer.ledger
            self._writing = stack.enter_context(ThreadPoolExecutor(1)).submit(self._writer.run)
            stack.callback(self._writer.stop.set)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(f"seed {self._seed}; the last watcher: {self.process!r}")
        self._cleanup.close()

    def run(self, faults):
        for fault in self._random.sample(faults, len(faults)):
            self.let_writes_pass(self._random.randrange(30))
            fault()

    def finish(self):
        """Let the watcher catch up, check the whole run, and return what was counted."""
        self._writer.stop.set()
        self._writing.result()
        self._writer.write("sentinel")
        self._wait_for(lambda line: line["name"] == "sentinel")
        wait_for(lambda: as_json(self._journal, "journal", "status")[0]["pending"] == 0)
        self._end(signal.SIGTERM)
        assert as_json(self._journal, "dead-letters", "list") == []
        return {**self._ledger.check(self._lives), "processes": len(self._lives)}

    def kill(self):
        self._wait_for(lambda line: True)
        self.let_writes_pass(self._random.randrange(10))
        self._end(signal.SIGKILL)
        self._start()

    def kill_while_starting(self):
        self.kill()
        self.let_writes_pass(self._random.randrange(60))
        self._end(signal.SIGKILL)
        self._start()

    def stop(self):
        self._wait_for(lambda line: True)
        self._end(signal.SIGTERM)
        self._start()

    def reset(self):
        self._wait_for(lambda line: True)
        self._proxy.reset()

    def restart_server(self):
        self._expire_history()
        self.catch_up()

    def restart_server_while_cut_off(self):
        self._proxy.refuse()
        self.let_writes_pass(40)
        self._expire_history()
        self._proxy.heal()
        self.catch_up()

    def restart_server_while_dead(self):
        self._end(signal.SIGKILL)
        self.let_writes_pass(40)
        self._expire_history()
        self._start()
        self.catch_up()

    def catch_up(self):
        """Wait until the watch has delivered a write that is made after this call."""
        made = len(self._ledger.writes)
        self._wait_for(lambda line: line["origin"] == "watch" and int(line["n"]) > made)

    def let_writes_pass(self, count):
        goal = len(self._ledger.writes) + count
        wait_for(lambda: len(self._ledger.writes) >= goal or self._writing.done(), timeout=RECOVERY)
        if self._writing.done():
            self._writing.result()

    def _expire_history(self):
        self._cluster.stop_server()
        # The write under way may turn out to have been made before the server went.
        made = len(self._ledger.writes)
        self._ledger.expiries += [made, made + 1]
        self._cluster.start_server()

    def _start(self):
        arguments = scribe.arguments(self._proxy.kubeconfig, self._namespace, self._journal, **OPTIONS)
        self.process = Process([sys.executable, *arguments])

    def _end(self, number):
        status = self.process.stop(number)
        assert status == (0 if number == signal.SIGTERM else -number), f"it ended by itself with {status}"
        self.process.close()
        self._lives.append(Life([*map(_delivery, self.process.json_lines())], clean=status == 0))

    def _wait_for(self, wanted):
        def has_come():
            return any(wanted(json.loads(line)) for line in self.process.stdout[-500:])

        wait_for(lambda: has_come() or not self.process.running, timeout=RECOVERY)
        assert self.process.running, "it ended by itself"


def _delivery(line):
    old = None if line["old"] is None else int(line["old"])
    return line["id"], Change(line["type"], line["name"], line["uid"], int(line["n"]), old, line["origin"])

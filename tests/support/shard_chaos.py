"""Continuous writes, replicas that share one watcher as processes, and faults that a seed puts in order."""

import random
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby
from typing import NamedTuple

from tests.support.api import Api
from tests.support.chaos import RECOVERY, Writer
from tests.support.journal_commands import as_json
from tests.support.ledger import Change, Life
from tests.support.process import Process
from tests.support.proxy import Proxy
from tests.support.replica import are_even, held
from tests.support.waiting import wait_for

SHARDS = 16


class Replica(NamedTuple):
    process: Process
    to_server: Proxy
    to_database: Proxy


class ShardChaos:
    """A context manager. `run` the faults, and then `finish`. The server keeps its history throughout."""

    def __init__(self, cluster, database, seed, default_timings=False):
        self._cluster = cluster
        self._database = database
        self._seed = seed
        self._env = {"REPLICA_DEFAULT_TIMINGS": "1"} if default_timings else {}
        self._random = random.Random(f"shards {seed}")
        self._live = []
        self._processes = []
        self.seconds = defaultdict(list)
        """How long the shards took to be even again after each fault."""

    def __enter__(self):
        with ExitStack() as self._stack:
            api = self._stack.enter_context(closing(Api(self._cluster)))
            self._stack.callback(api.clean_up)
            self.namespace = api.create_namespace()
            self.start()
            self._live[0].process.wait_for_stderr('"watching"', timeout=RECOVERY)
            self._writer = Writer(api, self.namespace, self._seed)
            self._writing = self._stack.enter_context(ThreadPoolExecutor(1)).submit(self._writer.run)
            self._stack.callback(self._writer.stop.set)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(f"seed {self._seed}; the replicas: {[replica.process for replica in self._live]}")
        self._stack.close()

    def run(self):
        """Go up to four replicas, and down to two."""
        self.start(4 - len(self._live))
        faults = [self.stop, self.kill, self.pause, self.cut_from_server, self.cut_from_database]
        for fault in self._random.sample(faults, len(faults)):
            self._let_all_work()
            fault(self._live.pop(self._random.randrange(len(self._live))))

    def finish(self):
        """Let the replicas catch up, check the whole run, and return what was counted."""
        self._writer.stop.set()
        self._writing.result()
        ledger = self._writer.ledger
        self._wait_for(lambda: len({line["id"] for line in self._lines()}) >= len(ledger.writes))
        assert [replica.process.stop() for replica in self._live] == [0] * len(self._live)
        (summary,) = as_json(self._database.url, "journal", "status")
        assert (summary["pending"], summary["dead_letters"]) == (0, 0)
        by_name = defaultdict(list)
        for line in sorted(self._lines(), key=lambda line: line["at"]):
            by_name[line["change"][1]].append(line)
        lives = [
            Life([(line["id"], Change(*line["change"])) for line in spell], clean=False)
            for lines in by_name.values()
            for _, spell in groupby(lines, lambda line: line["instance"])
        ]
        return ledger.check(lives) | Counter({fault: len(each) for fault, each in self.seconds.items()})

    def start(self, count=1):
        server_port = int(self._cluster.url.rpartition(":")[2])
        for _ in range(count):
            server = self._stack.enter_context(Proxy(server_port))
            database = self._stack.enter_context(Proxy(self._database.server.port))
            flags = ["--kubeconfig", self._cluster.kubeconfig, "-n", self.namespace, "--workers=3"]
            flags += [f"--lease={self.namespace}/clerks", f"--shards={SHARDS}"]
            # Kills must not add up to a dead letter.
            flags += ["--journal", self._database.url_through(database.port), "--set=max_attempts=1000"]
            command = [
                sys.executable,
                "-m",
                "tests.support.replica",
                "run",
                "tests.support.replica:Clerk",
                *flags,
            ]
            env = {"REPLICA_DETOUR": f"{server_port}:{server.port}", **self._env}
            self._processes.append(self._stack.enter_context(Process(command, env=env)))
            self._live.append(Replica(self._processes[-1], server, database))
        self._settle("starts")

    def stop(self, replica):
        replica.process.send_signal(signal.SIGTERM)
        self._settle("stops")
        assert replica.process.wait() == 0

    def kill(self, replica):
        assert replica.process.kill() == -signal.SIGKILL, "it ended by itself"
        self._settle("kills")

    def pause(self, replica):
        replica.process.send_signal(signal.SIGSTOP)
        self._come_back(replica, "pauses", lambda: replica.process.send_signal(signal.SIGCONT))

    def cut_from_server(self, replica):
        replica.to_server.blackhole()
        self._come_back(replica, "cuts from the server", replica.to_server.heal)

    def cut_from_database(self, replica):
        replica.to_database.refuse()
        self._come_back(replica, "cuts from the database", replica.to_database.heal)

    def _come_back(self, replica, fault, mend):
        self._settle(fault)
        # Once the others have moved on, so that it wakes with a backlog and a position that are stale.
        self._let_all_work()
        before = len(replica.process.stderr)
        mend()
        self._live.append(replica)
        self._wait_for(lambda: any('"holding shards"' in line for line in replica.process.stderr[before:]))
        self._settle("returns")

    def _settle(self, fault):
        began, processes = time.monotonic(), [replica.process for replica in self._live]
        self._wait_for(lambda: all(map(held, processes)) and are_even(processes, SHARDS))
        self.seconds[fault].append(time.monotonic() - began)

    def _let_all_work(self):
        counts = [(replica.process.stdout, len(replica.process.stdout)) for replica in self._live]
        self._wait_for(lambda: all(len(lines) > before for lines, before in counts))

    def _lines(self):
        return [line for process in self._processes for line in process.json_lines()]

    def _wait_for(self, condition):
        def failed():
            return not all(replica.process.running for replica in self._live)

        wait_for(lambda: condition() or failed(), timeout=RECOVERY)
        assert not failed(), "a replica ended by itself"

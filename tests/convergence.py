"""Disturbs a reconciler at random, beside the garbage collector, and checks that the cluster converges.

python -m tests.convergence --seeds 12 --steps 300

A seed fixes the actions and the reconciler's options. The timing between the processes still varies.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.api import Api, unique
from tests.support.converging import children_of
from tests.support.environment import isolated
from tests.support.objects import configmap, custom, manifest
from tests.support.process import Process
from tests.support.proxy import ClusterProxy
from tests.support.service import LISTEN, Probes
from tests.support.waiting import wait_for
from watcher.testing import local_cluster
from watcher.testing.garbage_collector import collecting_garbage
from watcher.testing.programs import PROGRAMS, find_program

FINALIZER = "--set=finalizer=example.com/files"
MERGE = {"Content-Type": "application/merge-patch+json"}
# Longer than the stream's longest backoff, twice over.
PATIENCE = 90


class Trial:
    """One seed. The server refuses some of the actions, such as a second creation, and that is fine."""

    def __init__(self, api, proxy, definition, directory, seed):
        self.api, self.proxy, self.definition = api, proxy, definition
        self.random, self.history = random.Random(seed), []
        prefix = unique("trial")
        self.far = api.create_namespace(unique("far"))
        self.homes = [api.create_namespace(f"{prefix}-{number}") for number in range(3)]
        (files := directory / "files").mkdir()
        self.files = files
        journal = f"--journal={directory / 'journal.db'}"
        self.command = [
            *(sys.executable, "-m", "watcher.run", "tests.support.converging", LISTEN),
            *(f"--kind={definition['metadata']['name']}", f"--namespace={prefix}-*"),
            *(f"--kubeconfig={proxy.kubeconfig}", f"--set=name={prefix}"),
            *(f"--set=directory={files}", f"--set=far={self.far}"),
            *([FINALIZER], [journal], [FINALIZER, journal])[seed % 3],
        ]
        # It has the marks of an orphan of ours, but not our field manager.
        marks = {
            "labels": {"k8s-watcher/managed-by": prefix},
            "annotations": {"k8s-watcher/owner": f"{definition['metadata']['name']}/{self.homes[0]}/a"},
        }
        self.decoy = api.create_configmap(self.far, "decoy", **marks)
        self.process = self.doomed = None

    def run(self, steps):
        weights = {
            self.create_site: 8,
            self.edit_site: 6,
            self.delete_site: 3,
            self.replace_site: 2,
            self.edit_settings: 3,
            self.delete_settings: 1,
            self.edit_child: 3,
            self.delete_child: 3,
            self.reset_connections: 1,
            self.begin_outage: 1,
            self.recover: 3,
            self.kill: 1,
        }
        actions = self.random.choices(list(weights), list(weights.values()), k=steps)
        for action in (self.kill, self.begin_outage, self.delete_namespace):
            actions.insert(self.random.randrange(steps // 4, steps * 3 // 4), action)
        try:
            self.recover()
            for namespace in self.homes:
                self.api.create(custom(self.definition, namespace, "a", spec=self.spec()))
            self.converge()
            for action in actions:
                self.history.append(action.__name__)
                action()
                time.sleep(self.random.choice((0, 0, 0.01, 0.1)))
            self.recover()
            self.converge()
            self.check_rest()
        finally:
            self.proxy.heal()
            if self.process:
                self.process.close()

    # Actions.

    def site(self):
        return custom(self.definition, self.random.choice(self.homes), self.random.choice("abc"))

    def spec(self):
        return {"children": self.random.randrange(4), "text": str(self.random.randrange(100))}

    def child(self):
        home, name = self.random.choice(self.homes), self.random.choice("abc")
        return configmap(self.random.choice((home, self.far)), f"{home}-{name}-{self.random.randrange(2)}")

    def send(self, method, obj, body=None):
        path = self.api.path(obj).rpartition("/")[0] if method == "POST" else self.api.path(obj)
        reply = self.api.http.request(method, path, json=body, headers=MERGE if method == "PATCH" else None)
        assert reply.is_success or reply.status_code in (403, 404, 409), reply.text
        self.history[-1] += f" {self.api.path(obj).partition('/namespaces/')[2]} {reply.status_code}"

    def create_site(self, site=None):
        self.send("POST", site := site or self.site(), {**site, "spec": self.spec()})

    def edit_site(self):
        self.send("PATCH", self.site(), {"spec": self.spec()})

    def delete_site(self, site=None):
        policy = self.random.choice(("Background", "Background", "Foreground"))
        self.send("DELETE", site or self.site(), {"propagationPolicy": policy})

    def replace_site(self):
        self.delete_site(site := self.site())
        self.create_site(site)

    def edit_settings(self):
        settings = configmap(self.random.choice(self.homes), "settings")
        self.send("POST", settings, settings)
        data = {key: self.random.choice(("1", "2", None)) for key in "xy"}
        self.send("PATCH", settings, {"data": data})

    def delete_settings(self):
        self.send("DELETE", configmap(self.random.choice(self.homes), "settings"))

    def edit_child(self):
        self.send("PATCH", self.child(), {"data": {"site": self.random.choice(("drift", None))}})

    def delete_child(self):
        self.send("DELETE", self.child())

    def delete_namespace(self):
        self.doomed = manifest("v1", "Namespace", None, self.homes[-1])
        self.send("DELETE", self.doomed)

    def reset_connections(self):
        self.proxy.reset()

    def begin_outage(self):
        self.proxy.refuse()

    def kill(self):
        if self.process:
            assert self.process.running, self.process
            self.process.kill()
            self.process.close()
            self.process = None

    def recover(self):
        self.proxy.heal()
        if self.process is None:
            self.process = Process(self.command)
            # The next actions then meet its first passes.
            self.process.wait_for_stderr('"watching"', timeout=PATIENCE)

    # Checks.

    def converge(self):
        def why():
            return "\n".join([*self.history, *self.differences(), repr(self.process)])

        wait_for(lambda: time.sleep(0.1) or not any(self.differences()), why, timeout=PATIENCE)
        assert self.process.running, self.process
        assert self.api.get(self.decoy) == self.decoy

    def differences(self):
        api, wanted, present, uids = self.api, {}, {}, set()
        if self.doomed and api.exists(self.doomed):
            yield "the deleted namespace is still there"
        for namespace in (*self.homes, self.far):
            maps = {it["metadata"]["name"]: it for it in api.items("v1", "ConfigMap", namespace)}
            settings, _ = maps.pop("settings", None), maps.pop("decoy", None)
            present |= {(namespace, name): it.get("data") for name, it in maps.items()}
            for site in api.items(f"{self.definition['spec']['group']}/v1", "Website", namespace):
                metadata, ready = site["metadata"], site.get("status", {}).get("conditions", [{}])[0]
                wanted |= children_of(site, settings, self.far)
                uids.add(metadata["uid"])
                if "deletionTimestamp" in metadata:
                    yield f"{namespace}/{metadata['name']} is held by {metadata.get('finalizers')}"
                elif ready.get("observedGeneration") != metadata["generation"]:
                    yield f"{namespace}/{metadata['name']} has the status {ready}"
        for key in wanted.keys() | present.keys():
            if wanted.get(key, "nothing") != present.get(key, "nothing"):
                yield f"{key} should be {wanted.get(key, 'nothing')}, and is {present.get(key, 'nothing')}"
        if odd := uids ^ {file.name for file in self.files.iterdir()}:
            yield f"not finalized, or finalized while they exist: {odd}"

    def check_rest(self):
        """What has converged needs no write, even from a process that has forgotten everything."""
        assert self.process.stop() == 0
        self.process.close()
        self.process, since = None, len(self.proxy.requests)
        self.recover()
        probes = Probes(self.process)
        wait_for(lambda: probes.metric("watcher_synced") and not probes.metric("watcher_backlog_events"))
        assert [line for line in self.proxy.requests[since:] if not line.startswith("GET")] == []


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.convergence", description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=300, help="actions for each seed")
    given = parser.parse_args()
    if given.steps < 4:
        parser.error("--steps must be at least 4")
    for program in PROGRAMS:
        find_program(program)
    with (
        tempfile.TemporaryDirectory() as home,
        isolated(Path(home)),
        local_cluster() as cluster,
        closing(Api(cluster)) as api,
    ):
        definition = api.create_crd("Website")
        with collecting_garbage(cluster.kubeconfig), ClusterProxy(cluster) as proxy:
            for seed in range(given.first, given.first + given.seeds):
                began = time.monotonic()
                print(f"seed {seed}", end=" ", flush=True)
                Trial(api, proxy, definition, Path(tempfile.mkdtemp(dir=home)), seed).run(given.steps)
                print(f"converged, after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()

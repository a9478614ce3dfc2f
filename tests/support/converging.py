"""The operator that tests/convergence.py disturbs. A file in `directory` stands for something outside."""

from pathlib import Path

from watcher import Owned, Reconciler, Related, option
from watcher.reconciler import orphans


def children_of(site, settings, far):
    """Half are beside the site and have an owner reference. The others are in `far`, and can have none."""
    namespace, name = site["metadata"]["namespace"], site["metadata"]["name"]
    data = {"site": site["spec"]["text"], **(settings or {}).get("data", {})}
    return {
        (where, f"{namespace}-{name}-{number}"): data
        for number in range(site["spec"]["children"])
        for where in (namespace, far)
    }


class Converging(Reconciler):
    name = "converging"
    maps = Owned("ConfigMap", prune=True, namespace=None)
    settings = Related("ConfigMap")
    directory: str = option("")
    far: str = option("")

    def init(self, arg):
        # The children of a site that went while this was down would outlast the trial.
        orphans.GRACE = 1

    def reconcile(self, site):
        Path(self.directory, site["metadata"]["uid"]).touch()
        for (namespace, name), data in children_of(site, self.settings.get("settings"), self.far).items():
            self.maps.apply({"metadata": {"name": name, "namespace": namespace}, "data": data})
        self.set_condition("Ready", True)

    def finalize(self, site):
        Path(self.directory, site["metadata"]["uid"]).unlink(missing_ok=True)

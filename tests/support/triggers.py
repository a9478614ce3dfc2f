"""Triggers on the real server, and a controller for them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.support.api import Api
from tests.support.environment import ROOT
from tests.support.invoking import calls
from tests.support.objects import Object, manifest
from tests.support.process import Process
from tests.support.receiver import Receiver, Request
from tests.support.waiting import wait_for
from watcher.testing import LocalCluster
from watcher.triggers.definition import crd

_FISSION_CRD = Path(
    os.environ.get("TEST_FISSION_CRD") or ROOT.parent / "shared/fission/kuberneteswatchtriggers.yaml"
)


def fissions_crd() -> Object:
    if not _FISSION_CRD.is_file():
        pytest.skip("set TEST_FISSION_CRD to Fission's crds/v1/fission.io_kuberneteswatchtriggers.yaml")
    return yaml.safe_load(_FISSION_CRD.read_text())


def trigger(home: str, name: str, **spec: Any) -> Object:
    """By default it sends its namespace's Pods to the function of its own name. None leaves a field out."""
    spec = {"type": "Pod", "namespace": home, "functionref": {"type": "name", "name": name}, **spec}
    given = {key: value for key, value in spec.items() if value is not None}
    return manifest("fission.io/v1", "KubernetesWatchTrigger", home, name, spec=given)


class Triggers:
    """Installs the CRD, which `api` removes after the test, and with it every trigger."""

    def __init__(
        self,
        cluster: LocalCluster,
        api: Api,
        receiver: Receiver,
        python: Callable[..., Process],
        definition: Object | None = None,
    ) -> None:
        self._cluster, self._api, self._receiver, self._python = cluster, api, receiver, python
        self.definition = api.create(definition or crd())
        self.namespace = api.create_namespace()

    def serve(self, *flags: object, **env: object) -> Process:
        """Start `watcher serve` for this namespace, with the receiver as its router."""
        return self.serve_with("--router", self._receiver.url, "-n", self.namespace, *flags, **env)

    def serve_with(self, *flags: object, **env: object) -> Process:
        env = {"KUBECONFIG": self._cluster.kubeconfig, **env}
        return self._python("-m", "watcher", "serve", *flags, env=env)

    def create(self, name: str, home: str | None = None, **spec: Any) -> Object:
        obj = trigger(home or self.namespace, name, **spec)
        # The server holds back each POST for two seconds while a CRD is new, but not an apply.
        headers = {"Content-Type": "application/apply-patch+yaml"}
        path = f"{self._api.path(obj)}?fieldManager=test"
        return self._api.request("PATCH", path, json=obj, headers=headers)

    def edit(self, obj: Object, **spec: Any) -> None:
        """Change the spec, and wait until the controller has acted on it."""
        self._api.patch(obj, {"spec": spec})
        self.condition(obj)

    def condition(self, obj: Object, type: str = "Ready", status: str = "True") -> Object:
        """Return the condition, once it has this status for the present spec."""

        def found() -> Object:
            now = self._api.get(obj)
            conditions = {each["type"]: each for each in now.get("status", {}).get("conditions", ())}
            condition = conditions.get(type, {})
            wanted = (status, now["metadata"]["generation"])
            assert (condition.get("status"), condition.get("observedGeneration")) == wanted, conditions
            return condition

        return wait_for(found, f"{type}={status} on {obj['metadata']['name']}")

    def requests(self, function: str, count: int = 0) -> list[Request]:
        """Return all that a function has got, once that is at least `count`."""

        def received() -> list[Request]:
            return [each for each in list(self._receiver.requests) if each.path.endswith(f"/{function}")]

        wait_for(lambda: len(received()) >= count, lambda: f"{count} for {function}: {calls(received())}")
        return received()

    def calls(self, function: str, count: int = 0) -> list[tuple[str, str]]:
        return calls(self.requests(function, count))

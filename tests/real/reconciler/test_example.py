"""The manual's reconciler as a process of its own, on a server with its garbage collector."""

from contextlib import ExitStack, closing

import pytest

from tests.support.api import Api
from tests.support.manual import ROOT, blocks
from tests.support.objects import custom, manifest
from tests.support.reconciling import conditions
from tests.support.waiting import wait_for
from watcher.testing import local_cluster
from watcher.testing.garbage_collector import collecting_garbage

HELPERS = """
class dns:
    def remove(host):
        print("removed", host, flush=True)

def deployment_for(site, config):
    name, env = site["metadata"]["name"], (config or {}).get("data", {})
    container = {"name": "web", "image": "nginx", "resources": {"requests": {"cpu": 0.5}}}
    container["env"] = [{"name": key, "value": value} for key, value in env.items()]
    template = {"metadata": {"labels": {"site": name}}, "spec": {"containers": [container]}}
    spec = {"replicas": 2, "selector": {"matchLabels": {"site": name}}, "template": template}
    return {"metadata": {"name": name}, "spec": spec}
"""


@pytest.fixture
def collected(control_plane_programs):
    """A server of its own, so that no other test's objects are collected."""
    with ExitStack() as stack:
        cluster = stack.enter_context(local_cluster())
        api = stack.enter_context(closing(Api(cluster)))
        definition = api.create_crd("Website", "example.com")
        stack.enter_context(collecting_garbage(cluster.kubeconfig))
        yield api, definition


def test_the_manuals_example_works_as_written_with_the_permissions_it_lists(collected, python, tmp_path):
    api, definition = collected
    namespace = api.create_namespace()
    rules = [
        {"apiGroups": ["example.com"], "resources": ["websites"], "verbs": ["list", "watch", "patch"]},
        {"apiGroups": ["example.com"], "resources": ["websites/status"], "verbs": ["patch"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["list", "watch", "create", "patch"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]},
    ]
    env = {"KUBECONFIG": api.create_account(namespace, rules, cluster_wide=True).kubeconfig}
    (program := tmp_path / "websites.py").write_text(
        blocks(ROOT / "docs/reconcilers.md", "python")[0] + HELPERS
    )
    first = python("-m", "watcher", "run", program, env=env)
    site = api.create(custom(definition, namespace, "a", spec={"settings": "later", "host": "a.example.com"}))
    child = manifest("apps/v1", "Deployment", namespace, "a")
    wait_for(lambda: conditions(api, site).get("Ready", {}).get("status") == "False", lambda: first)
    assert api.get(site)["metadata"]["finalizers"] == ["example.com/dns"]
    api.set_status(child, replicas=1, readyReplicas=1, availableReplicas=1)
    wait_for(lambda: conditions(api, site)["Ready"]["status"] == "True")

    api.patch(child, {"spec": {"replicas": 7}})
    wait_for(lambda: api.get(child)["spec"]["replicas"] == 2)
    api.delete(child)
    wait_for(lambda: api.exists(child))

    api.create_configmap(namespace, "later", {"A": "1"})
    wait_for(lambda: api.get(child)["spec"]["template"]["spec"]["containers"][0].get("env"))

    first.kill()
    api.delete(site)
    assert api.exists(site) and api.exists(child)
    second = python("-m", "watcher", "run", program, env=env)
    wait_for(lambda: not api.exists(site) and not api.exists(child), lambda: second)
    assert (first.stdout, second.wait_for_stdout("removed")) == ([], ["removed a.example.com"])

    doomed = api.create(
        custom(definition, namespace, "b", spec={"settings": "later", "host": "b.example.com"})
    )
    wait_for(lambda: conditions(api, doomed))
    api.delete(definition)
    second.wait_for_stdout("removed b.example.com")
    assert second.stop() == 0

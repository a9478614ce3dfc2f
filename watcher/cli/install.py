"""`watcher install`."""

import time
from typing import Any

import click
import yaml

from watcher.cli.flags import cluster_flags, cluster_of
from watcher.cli.refusals import explained
from watcher.cluster.client import Cluster
from watcher.model.errors import ApiError, WatcherError
from watcher.triggers.definition import API_VERSION, PLURAL, RESOURCE, crd, policy

_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_PLURALS = {
    "ValidatingAdmissionPolicy": "validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": "validatingadmissionpolicybindings",
}
_PATIENCE = 30.0


@click.command("install")
@click.option("--dry-run", is_flag=True, help="Print the objects, and touch no cluster.")
@cluster_flags
def command(dry_run: bool, **flags: Any) -> None:
    """Add the trigger CRD, unless there is one, and a policy that keeps triggers in their namespace.

    \b
    Examples:
      watcher install
      watcher install --dry-run > triggers.yaml
    """
    if dry_run:
        click.echo(yaml.safe_dump_all([crd(), *policy()], sort_keys=False), nl=False)
        return
    with cluster_of(flags) as cluster:
        with explained(cluster, "customresourcedefinitions.apiextensions.k8s.io", "create"):
            click.echo(f"CustomResourceDefinition {RESOURCE}: {_create_definition(cluster)}")
        for obj in policy():
            with explained(cluster, f"{_PLURALS[obj['kind']]}.admissionregistration.k8s.io", "patch"):
                click.echo(f"{obj['kind']} {obj['metadata']['name']}: {_apply(cluster, obj)}")
        _wait_until_served(cluster)


def _create_definition(cluster: Cluster) -> str:
    try:
        cluster.request("POST", _DEFINITIONS, crd())
    except ApiError as error:
        if error.status == 409:
            return "exists, and is left as it is"
        raise
    return "created"


def _apply(cluster: Cluster, obj: dict[str, Any]) -> str:
    try:
        cluster.request(
            "PATCH",
            f"/apis/{obj['apiVersion']}/{_PLURALS[obj['kind']]}/{obj['metadata']['name']}",
            obj,
            params={"fieldManager": "k8s-watcher", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
        )
    except ApiError as error:
        if error.status == 404:
            return "skipped, since it needs Kubernetes 1.30; the controller still rejects such triggers"
        raise
    return "applied"


def _wait_until_served(cluster: Cluster) -> None:
    """The next command that the user types must find the kind."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        groups = cluster.request("GET", "/apis")["groups"]
        if any(version["groupVersion"] == API_VERSION for group in groups for version in group["versions"]):
            try:
                served = cluster.request("GET", f"/apis/{API_VERSION}")["resources"]
            except ApiError:
                served = []
            if any(resource["name"] == PLURAL for resource in served):
                return
        time.sleep(0.1)
    raise WatcherError(f"the server does not serve {RESOURCE} after {_PATIENCE:g}s. See that CRD's status.")

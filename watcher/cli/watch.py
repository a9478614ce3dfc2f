"""`watcher watch create|list|delete|wait`, with the flags of Fission's commands."""

import contextlib
import os
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import yaml

from watcher.cli.flags import Flags, cluster_flags, cluster_of, together
from watcher.cli.logs import configure_logs
from watcher.cli.refusals import explained
from watcher.cli.tables import print_json, print_table
from watcher.cluster.client import Cluster, resource_of
from watcher.cluster.discovery import resource_path
from watcher.model.durations import seconds
from watcher.model.errors import ApiError, ConfigError, UnknownKind, WatcherError
from watcher.model.scope import DNS_LABEL, selector_text
from watcher.model.text import printable
from watcher.supervision.connect import connect
from watcher.triggers.definition import API_VERSION, KIND, NOT_INSTALLED, RESOURCE, TRIGGERS
from watcher.triggers.plan import FISSION_TYPES

_SPECS = Path("specs")

_flags = together(
    click.option(
        "--ns",
        "-n",
        "--namespace",
        "ns",
        metavar="NAME",
        default=lambda: os.environ.get("FISSION_DEFAULT_NAMESPACE"),
        help="Default: FISSION_DEFAULT_NAMESPACE, or the context's namespace.",
    ),
    cluster_flags,
    click.option("--kube-context", metavar="NAME", help="Fission's name for --context."),
    click.option(
        "-v", "--verbosity", type=int, expose_value=False, help="Ignored; Fission's commands take it."
    ),
)
_name = together(click.option("--name", required=True, help="The trigger's name."))


@click.group("watch")
def command() -> None:
    """Manage watch triggers.

    \b
    Examples:
      watcher watch create --name pods --function notify
      watcher watch list
    """


@command.command()
@click.option("--name", help="The trigger's name. Default: a random one.")
@click.option("--function", required=True, help="The function to call.")
@click.option(
    "--type", default="pod", help="pod (default), service, replicationcontroller, job, or an allowed kind."
)
@click.option("--labels", multiple=True, metavar="KEY=VALUE,...", help="Only objects with these labels.")
@click.option("--dry", is_flag=True, help="Print the trigger, and touch no cluster.")
@click.option(
    "--spec", is_flag=True, help="Save it in ./specs for `fission spec apply`, and touch no cluster."
)
@_flags
def create(
    name: str | None, function: str, type: str, labels: tuple[str, ...], dry: bool, spec: bool, **flags: Any
) -> None:
    """Create a trigger. It watches the namespace that it is in.

    \b
    Example:
      watcher watch create --name pods --function notify --type pod --labels app=web
    """
    if not DNS_LABEL.fullmatch(function):
        raise ConfigError(f"--function must be lower-case letters, digits and '-'; got {function!r}.")
    pairs = [pair.strip().partition("=") for text in labels for pair in text.split(",")]
    if not all(key and equals and "=" not in value and "!" not in key for key, equals, value in pairs):
        raise ConfigError("--labels takes KEY=VALUE pairs, as in --labels app=web,tier=front.")
    if len({key for key, _, _ in pairs}) < len(set(pairs)):
        raise ConfigError("--labels gives one key two values. Create a trigger for each value.")

    def trigger(namespace: str) -> dict[str, Any]:
        selector = {"labelselector": {key: value for key, _, value in pairs}} if pairs else {}
        return {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": name or str(uuid.uuid4()), "namespace": namespace},
            "spec": {
                "type": type,
                "namespace": namespace,
                **selector,
                "functionref": {"type": "name", "name": function},
            },
        }

    if dry or spec:
        try:
            namespace = flags["ns"] or _cluster(flags).namespace
        except ConfigError:
            # No kubeconfig is needed, but one that was named must not be passed over.
            if flags["kubeconfig"] or flags["context"] or flags["kube_context"]:
                raise
            namespace = "default"
        if dry:
            click.echo(yaml.safe_dump(trigger(namespace), sort_keys=False), nl=False)
        else:
            _save_spec(trigger(namespace))
        return
    with _opened(flags, "create") as (cluster, namespace):
        try:
            made = cluster.request("POST", resource_path(TRIGGERS, namespace), trigger(namespace))
        except ApiError as error:
            if error.status == 422 and "spec.type" in error.message and type.lower() not in FISSION_TYPES:
                raise ConfigError(
                    f"the cluster has Fission's CRD, which refuses the type {type!r} whatever --allow-type "
                    f"says. Use one of {', '.join(FISSION_TYPES)}, or run a FunctionInvoker for that kind."
                ) from None
            raise
    click.echo(f"trigger '{made['metadata']['name']}' created")


@command.command("list")
@click.option("-A", "--all-namespaces", is_flag=True, help="In all namespaces.")
@click.option("-o", "--output", type=click.Choice(["table", "wide", "json", "yaml"]), default="table")
@_flags
def list_(all_namespaces: bool, output: str, **flags: Any) -> None:
    """List triggers. `-o wide` adds what their conditions say.

    \b
    Example:
      watcher watch list -A -o wide
    """
    with _opened(flags, "list") as (cluster, namespace):
        triggers = cluster.list(RESOURCE, None if all_namespaces else namespace)
    if output == "json":
        print_json(triggers)
    elif output == "yaml":
        click.echo(yaml.safe_dump(triggers, sort_keys=False), nl=False)
    else:
        header = ("NAME", "NAMESPACE", "OBJTYPE", "LABELS", "FUNCTION_NAME", "READY", "DELIVERING", "MESSAGE")
        width = len(header) if output == "wide" else 6
        print_table(header[:width], [_row(trigger)[:width] for trigger in triggers])


@command.command()
@_name
@click.option("--ignorenotfound", is_flag=True, help="Succeed if there is no such trigger.")
@click.option("--function", expose_value=False, help="Ignored, as Fission ignores it.")
@_flags
def delete(name: str, ignorenotfound: bool, **flags: Any) -> None:
    """Delete a trigger.

    \b
    Example:
      watcher watch delete --name pods
    """
    with _opened(flags, "delete", name) as (cluster, namespace):
        try:
            cluster.request("DELETE", resource_path(TRIGGERS, namespace, name))
        except ApiError as error:
            if error.status != 404:
                raise
            if ignorenotfound:
                return
            raise _missing(name, namespace) from None
    click.echo(f"trigger '{name}' deleted")


@command.command()
@_name
@click.option(
    "--for", "wanted", default="condition=Ready", metavar="condition=TYPE[=STATUS]", show_default=True
)
@click.option("--timeout", default="60s", metavar="DURATION", show_default=True)
@_flags
def wait(name: str, wanted: str, timeout: str, **flags: Any) -> None:
    """Wait until a trigger's condition holds for its present spec. Exits 1 if the time runs out.

    \b
    Example:
      watcher watch wait --name pods --for condition=Ready --timeout 30s
    """
    word, type, status, *rest = [*wanted.split("="), "True", "True"]
    if word != "condition" or "=" not in wanted or not type or len(rest) > 2:
        raise ConfigError("--for takes condition=TYPE or condition=TYPE=STATUS, as in condition=Ready.")
    try:
        limit = seconds(timeout)
    except ValueError as expected:
        raise ConfigError(f"--timeout must be {expected}; got {timeout!r}.") from None

    def holds(trigger: dict[str, Any]) -> bool:
        return str(_condition(trigger, type).get("status")).lower() == status.lower()

    configure_logs("error", None)
    with _opened(flags, "watch", name) as (cluster, namespace):
        selector = {"metadata.name": name}
        with connect(RESOURCE, namespace, cluster=cluster, field_selector=selector) as events:
            # After the watch has begun, so that no change falls between the two.
            found = cluster.list(RESOURCE, namespace, field_selector=selector)
            if not found:
                raise _missing(name, namespace)
            trigger, timer = found[0], threading.Timer(limit, events.stop)
            timer.daemon = True
            timer.start()
            while not holds(trigger):
                if (event := next(events, None)) is None:
                    said = (
                        _condition(trigger, type).get("message")
                        or "It has no such condition yet. Does `watcher serve` run for that namespace?"
                    )
                    raise WatcherError(
                        printable(f"trigger '{name}' is not {type}={status} after {timeout}. {said}")
                    )
                if event.type == "deleted":
                    raise WatcherError(f"trigger '{name}' has been deleted")
                trigger = event.obj
    click.echo(f"trigger '{name}' condition met")


def _cluster(flags: Flags) -> Cluster:
    return cluster_of({**flags, "context": flags["kube_context"]} if flags["kube_context"] else flags)


def _save_spec(trigger: dict[str, Any]) -> None:
    """As in Fission, triggers of one name in several namespaces share a file."""
    metadata = trigger["metadata"]
    _check_name(metadata["name"])
    path, what = _SPECS / f"kubewatch-{metadata['name']}.yaml", f"{metadata['namespace']}/{metadata['name']}"
    if not (_SPECS / "fission-deployment-config.yaml").is_file():
        raise ConfigError(f"there are no specs in ./{_SPECS}. Run `fission spec init` first.")
    try:
        saved = list(yaml.safe_load_all(path.read_bytes())) if path.exists() else []
        for other in (each.get("metadata") for each in saved if isinstance(each, dict)):
            if isinstance(other, dict) and metadata.items() <= other.items():
                raise ConfigError(
                    f"{path} already has the trigger '{what}'. Edit it, or give another --name."
                )
        with path.open("a", encoding="utf-8") as file:
            file.write(("\n---\n" if saved else "") + yaml.safe_dump(trigger, sort_keys=False))
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot add the trigger to {path}: {error}") from None
    click.echo(f"trigger '{what}' saved to {path}")


def _check_name(name: str) -> None:
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        raise ConfigError(f"{name!r} is not a trigger's name.")


@contextlib.contextmanager
def _opened(flags: Flags, verb: str, name: str = "any") -> Iterator[tuple[Cluster, str]]:
    _check_name(name)
    with _cluster(flags) as cluster, explained(cluster, RESOURCE, verb):
        namespace = flags["ns"] or cluster.namespace
        if not DNS_LABEL.fullmatch(namespace):
            raise ConfigError(f"{namespace!r} is not a namespace's name.")
        try:
            resource_of(cluster, RESOURCE)
        except UnknownKind:
            raise ConfigError(NOT_INSTALLED) from None
        yield cluster, namespace


def _missing(name: str, namespace: str) -> ConfigError:
    return ConfigError(f"there is no trigger '{name}' in namespace {namespace}. See `watcher watch list -A`.")


def _condition(trigger: dict[str, Any], type: str) -> dict[str, Any]:
    """One that was written for an earlier spec says nothing of this one."""
    generation = trigger["metadata"].get("generation")
    for condition in (trigger.get("status") or {}).get("conditions") or ():
        if (
            condition["type"].lower() == type.lower()
            and condition.get("observedGeneration", generation) == generation
        ):
            return dict(condition)
    return {}


def _row(trigger: dict[str, Any]) -> tuple[str, ...]:
    metadata, spec = trigger["metadata"], trigger.get("spec") or {}
    ready, delivering = _condition(trigger, "Ready"), _condition(trigger, "Delivering")
    return (
        metadata["name"],
        metadata["namespace"],
        spec.get("type", ""),
        selector_text(spec.get("labelselector")) or "<none>",
        (spec.get("functionref") or {}).get("name", ""),
        ready.get("status", "<none>"),
        delivering.get("status", "<none>"),
        (delivering if ready.get("status") == "True" else ready).get("message", ""),
    )

"""Flags that several commands share, and the options that they stand for."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from watcher.cluster.client import Cluster
from watcher.model.errors import ConfigError
from watcher.model.options import Text

F = TypeVar("F", bound=Callable[..., Any])
Flags = Mapping[str, Any]

SET_PREFIX = "WATCHER_SET_"
_OPTIONS = {
    "kind": "kind",
    "selector": "label_selector",
    "field_selector": "field_selector",
    "existing": "existing",
    "resource_version": "resource_version",
    "journal": "journal",
    "workers": "workers",
}


def flag(*names: str, **settings: Any) -> Callable[[F], F]:
    """A flag that also has a WATCHER_* variable."""
    long = next(name for name in names if name.startswith("--")).partition("/")[0]
    variable = f"WATCHER_{long[2:].replace('-', '_').upper()}"
    return click.option(*names, envvar=variable, show_envvar=True, **settings)


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def version(function: F) -> F:
    return click.version_option(package_name="k8s-watcher", message="k8s-watcher %(version)s")(function)


scope_flags = together(
    flag("-n", "--namespace", multiple=True, metavar="NAME", help="A namespace to watch. Repeatable."),
    flag("-A", "--all-namespaces", is_flag=True, help="Watch all namespaces."),
)
option_flags = together(
    flag("--journal", metavar="PATH|URL", help="A SQLite file or a postgresql:// URL, to outlast restarts."),
    flag("--workers", metavar="N", help="Objects handled at once."),
    click.option(
        "--set",
        multiple=True,
        metavar="NAME=VALUE",
        help=f"Any option. Repeatable.  [env var: {SET_PREFIX}NAME]",
    ),
)
watcher_flags = together(
    scope_flags,
    flag("--kind", metavar="KIND", help="What to watch, as kubectl get takes it."),
    flag("-l", "--selector", metavar="SELECTOR", help="A label selector."),
    flag("--field-selector", metavar="SELECTOR", help="A field selector."),
    flag("--existing/--no-existing", default=None, help="Begin with `created` for each object that exists."),
    flag("--resource-version", metavar="VERSION", help="Begin at this version."),
    option_flags,
)
cluster_flags = together(
    flag(
        "--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, ~/.kube/config, the pod's service account."
    ),
    flag("--context", metavar="NAME", help="A context of the kubeconfig."),
    flag("--server", metavar="URL", help="The API server's address. Alone, for kubectl proxy."),
)
lease_flag = together(
    flag("--lease", metavar="[NAMESPACE/]NAME", help="Run only while holding this Lease, and else stand by.")
)
process_flags = together(
    flag(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        help="Default: info.",
    ),
    flag(
        "--log-format",
        type=click.Choice(["console", "json"], case_sensitive=False),
        help="Default: console on a terminal, else json.",
    ),
    flag("--listen", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics."),
    lease_flag,
)


def cluster_of(flags: Flags) -> Cluster:
    return Cluster(flags["kubeconfig"], flags["context"], flags["server"])


def options_of(flags: Flags, environment: bool = True) -> dict[str, Any]:
    """Return the options that were given. Later wins: variables, WATCHER_SET_*, flags, --set."""
    context = click.get_current_context()
    typed = {name for name in flags if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    options = (
        _named({name: value for name, value in flags.items() if name not in typed}) if environment else {}
    )
    for variable, value in os.environ.items() if environment else ():
        if variable.startswith(SET_PREFIX):
            options[variable.removeprefix(SET_PREFIX).lower()] = Text(value)
    options |= _named({name: flags[name] for name in typed})
    for pair in flags.get("set", ()):
        name, equals, value = pair.partition("=")
        if not equals or not name.replace("-", "_").isidentifier():
            raise ConfigError("--set takes NAME=VALUE, as in --set max_attempts=5.")
        options[name.replace("-", "_")] = Text(value)
    # `serve` and `manifests` read these two before any watcher's annotation does.
    for name in ("namespace", "journal"):
        if isinstance(options.get(name), Text) and options[name].lower() in ("none", "null"):
            options[name] = None
    return options


def _named(flags: Flags) -> dict[str, Any]:
    options = {option: flags[name] for name, option in _OPTIONS.items() if flags.get(name) is not None}
    # An empty --journal, from a shell variable that is not set, must not pass for "no journal".
    options = {name: Text(value) if value and value is not True else value for name, value in options.items()}
    if flags.get("namespace") and flags.get("all_namespaces"):
        raise ConfigError("give either --namespace or --all-namespaces, and not both.")
    if flags.get("namespace"):
        # click splits the variable at spaces, so "a, b" comes as "a," and "b".
        options["namespace"] = ",".join(name.strip(",") for name in flags["namespace"])
    elif flags.get("all_namespaces"):
        options["namespace"] = None
    return options

"""Finding the cluster to use: a kubeconfig's context, the pod's service account, or a bare address."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from watcher.cluster.auth.kubeconfig import Endpoint, Profile, User, read_profile
from watcher.model.errors import ConfigError


def find_profile(
    kubeconfig: str | os.PathLike[str] | None, context: str | None, server: str | None, service_account: Path
) -> Profile:
    if server and not kubeconfig and not context:
        return Profile("--server", Endpoint(server))
    wanted, paths = kubeconfig_paths(kubeconfig)
    pod = _pod_profile(service_account)
    profile = read_profile(paths, context) if paths else None
    if profile is None:
        if pod is not None and not kubeconfig and not context:
            return pod
        raise _nothing_found(wanted, paths, context, service_account)
    return replace(profile.at(server), namespace=profile.namespace or (pod.namespace if pod else ""))


def kubeconfig_paths(kubeconfig: str | os.PathLike[str] | None) -> tuple[list[Path], list[Path]]:
    """Return the files that were asked for, and those of them to read."""
    if kubeconfig:
        path = Path(os.path.expanduser(kubeconfig))
        return [path], [path]
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    wanted = [Path(os.path.expanduser(name)) for name in listed.split(os.pathsep) if name]
    return wanted, [path for path in dict.fromkeys(wanted) if os.path.exists(path)]


def _pod_profile(folder: Path) -> Profile | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host or not os.path.exists(folder / "token"):
        return None
    port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace = os.environ.get("POD_NAMESPACE", "")
    with suppress(OSError, ValueError):
        namespace = namespace or (folder / "namespace").read_text().strip()
    authority = str(folder / "ca.crt") if os.path.exists(folder / "ca.crt") else ""
    return Profile(
        "the pod's service account",
        Endpoint(server, certificate_authority=authority),
        User(token_file=str(folder / "token")),
        namespace,
    )


def _nothing_found(wanted: list[Path], found: list[Path], context: str | None, folder: Path) -> ConfigError:
    where = os.pathsep.join(map(str, found or wanted))
    if found:
        return ConfigError(
            f"The kubeconfig {where} has no current-context. "
            "Pass --context, or run `kubectl config use-context NAME`."
        )
    if os.environ.get("KUBERNETES_SERVICE_HOST") and not context:
        return ConfigError(
            f"No credentials: there is no kubeconfig at {where}, and no service account token in {folder}.\n"
            "Set automountServiceAccountToken: true on the pod, or pass --kubeconfig."
        )
    return ConfigError(
        f"No credentials: there is no kubeconfig at {where}.\n"
        "Set KUBECONFIG or pass --kubeconfig, or run `kubectl proxy` and pass --server."
    )

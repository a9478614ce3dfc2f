"""Tokens from a kubeconfig's auth-provider, which the `kubernetes` package renews."""

import base64
import json
import math
import ssl
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from watcher.cluster import plugin
from watcher.cluster.kubeconfig import AuthProvider
from watcher.cluster.tls import nameless_file, path_of
from watcher.model.errors import ConfigError

# A JWT with the claims {"exp":1}: the package renews only a token that it can see has expired.
_EXPIRED = "e30.eyJleHAiOjF9.e30"


def provider_grant(provider: AuthProvider, cancel: threading.Event | None) -> plugin.Grant:
    """Return the provider's token, renewed if it has expired. New tokens are kept in `provider` only."""
    if provider.name != "oidc":
        raise ConfigError(
            f'The auth-provider "{provider.name}" is not supported, here or by kubectl. '
            "Use an exec plugin, such as gke-gcloud-auth-plugin or kubelogin."
        )
    if _expiry(provider.config.get("id-token", "")) <= time.time():
        _await_renewal(provider.config, cancel)
    token = provider.config.get("id-token", "")
    if _expiry(token) <= time.time():
        raise ConfigError(
            "The kubeconfig's OIDC id-token has expired and could not be renewed. "
            "Log in again, or check its idp-issuer-url, idp-certificate-authority and refresh-token."
        )
    return plugin.Grant(token, expires=_expiry(token))


def _expiry(token: str) -> float:
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")).get("exp", math.inf))
    except (IndexError, ValueError, TypeError, AttributeError):
        return 0


def _await_renewal(config: dict[str, str], cancel: threading.Event | None) -> None:
    # The package's requests have no timeout and cannot be interrupted, so a stuck one is left behind.
    thread = threading.Thread(target=_renew, args=(config,), name="watcher-oidc", daemon=True)
    thread.start()
    deadline = time.monotonic() + plugin.TIMEOUT
    while thread.is_alive() and time.monotonic() < deadline:
        plugin.check_cancel(cancel)
        thread.join(plugin.POLL)


def _renew(config: dict[str, str]) -> None:
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    settings = {"client-secret": "", **config, "id-token": _EXPIRED}
    # Its exceptions quote the configuration; the caller sees a failure by the token that stays expired.
    with suppress(Exception), ExitStack() as files:
        if data := settings.pop("idp-certificate-authority-data", ""):
            authority = files.enter_context(nameless_file(base64.b64decode(data)))
            settings["idp-certificate-authority"] = path_of(authority)
        elif not settings.get("idp-certificate-authority"):
            # Given no authority, it would not verify the issuer at all.
            settings["idp-certificate-authority"] = _system_authorities()
        document: dict[str, Any] = {
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {}}],
            "users": [{"name": "it", "user": {"auth-provider": {"name": "oidc", "config": settings}}}],
        }
        KubeConfigLoader(document, "it").load_and_set(Configuration())
    # It also raises after a success, when the issuer sent no new refresh token.
    if settings["id-token"] != _EXPIRED:
        config.update({key: settings[key] for key in ("id-token", "refresh-token")})


def _system_authorities() -> str:
    import certifi

    return ssl.get_default_verify_paths().cafile or certifi.where()

"""Tokens from a kubeconfig's auth-provider, and when they are renewed."""

import base64
import json
import math
import threading
import time
from concurrent.futures import Future

from watcher.cluster import oidc, plugin
from watcher.cluster.kubeconfig import AuthProvider
from watcher.model.errors import ConfigError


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
        raise oidc.not_renewed("the new one is not valid either, by this machine's clock")
    return plugin.Grant(token, expires=_expiry(token))


def _expiry(token: str) -> float:
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")).get("exp", math.inf))
    except (IndexError, ValueError, TypeError, AttributeError):
        return 0


def _await_renewal(config: dict[str, str], cancel: threading.Event | None) -> None:
    renewal: Future[None] = Future()

    def renew() -> None:
        try:
            renewal.set_result(config.update(oidc.renew(config)))
        except Exception as error:
            renewal.set_exception(error)

    # Once we stop waiting it finishes alone, since the issuer may have used up the old refresh token.
    thread = threading.Thread(target=renew, name="watcher-oidc", daemon=True)
    thread.start()
    deadline = time.monotonic() + plugin.TIMEOUT
    while thread.is_alive():
        plugin.check_cancel(cancel)
        if time.monotonic() > deadline:
            raise oidc.not_renewed("the issuer did not answer in time")
        thread.join(plugin.POLL)
    renewal.result()

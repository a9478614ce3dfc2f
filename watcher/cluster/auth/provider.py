"""Tokens from a kubeconfig's auth-provider, and when they are renewed."""

import base64
import json
import math
import threading
import time
from concurrent.futures import wait

from watcher.cluster.auth import oidc, plugin
from watcher.cluster.auth.kubeconfig import AuthProvider
from watcher.model.errors import ConfigError
from watcher.runtime.background import BackgroundCall
from watcher.runtime.forks import after_fork


class Provider:
    """For one thread at a time. New tokens are kept in memory only."""

    def __init__(self, section: AuthProvider) -> None:
        self._name, self._config = section.name, dict(section.config)
        self._renewal: BackgroundCall[None] | None = None
        after_fork(self, Provider._forked)

    def grant(self, cancel: threading.Event | None) -> plugin.Grant:
        """Return the token, renewed if it has expired."""
        if self._name != "oidc":
            raise ConfigError(
                f'The auth-provider "{self._name}" is not supported, here or by kubectl. '
                "Use an exec plugin, such as gke-gcloud-auth-plugin or kubelogin."
            )
        # Asked first, so that one which ends just now is not followed by another.
        under_way = self._renewal if self._renewal and not self._renewal.future.done() else None
        if self._expiry() <= time.time():
            # It outlives a caller who stops waiting, since the issuer may take each refresh token only once.
            self._renewal = under_way or BackgroundCall("watcher-oidc", lambda: oidc.renew(self._config))
            _wait_for(self._renewal, cancel)
        if not (expires := self._expiry()):
            raise oidc.not_renewed("the new one is not a JWT")
        if expires <= time.time():
            raise oidc.not_renewed("the new one has expired too, by this machine's clock")
        return plugin.Grant(self._config["id-token"], expires=expires)

    def _forked(self) -> None:
        self._renewal = None

    def _expiry(self) -> float:
        try:
            claims = json.loads(base64.urlsafe_b64decode(self._config["id-token"].split(".")[1] + "=="))
            return float(claims.get("exp", math.inf))
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
            return 0


def _wait_for(renewal: BackgroundCall[None], cancel: threading.Event | None) -> None:
    deadline = time.monotonic() + plugin.TIMEOUT
    while not renewal.future.done():
        plugin.check_cancel(cancel)
        if time.monotonic() > deadline:
            raise oidc.not_renewed("the issuer did not answer in time")
        wait([renewal.future], plugin.POLL)
    renewal.collect()

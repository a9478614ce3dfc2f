"""Renewing an OIDC token as kubectl does.

The `kubernetes` package's way has no timeout, checks no certificate unless it is given an authority, and
from Python 3.13 refuses certificates that kubectl accepts.
"""

import base64
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import httpx

from watcher.cluster.http.proxy import proxy_for
from watcher.cluster.http.tls import Pems, tls_context
from watcher.model.errors import ConfigError

_TIMEOUT = 30.0
_BAD_ADDRESS = "the issuer's address is not of the form https://HOST:PORT/PATH"
# Anything else that an issuer says may echo the request.
_REFUSALS = ("invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "invalid_scope")


def not_renewed(cause: str) -> ConfigError:
    return ConfigError(
        f"The kubeconfig's OIDC id-token has expired and could not be renewed: {cause}. "
        "Log in again, or check its idp-issuer-url, idp-certificate-authority and refresh-token."
    )


def renew(config: dict[str, str]) -> None:
    """Put a new id-token into an auth-provider's config, and the new refresh-token if there is one."""
    for key in ("idp-issuer-url", "client-id", "refresh-token"):
        if not config.get(key):
            raise not_renewed(f"it has no {key}")
    tls = tls_context(Pems(_authority(config)), verify=True, source="the kubeconfig's auth-provider")
    about = f"{config['idp-issuer-url'].removesuffix('/')}/.well-known/openid-configuration"
    endpoint = _needed(_ask(tls, "GET", about, follow_redirects=True), "token_endpoint")

    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
    client, secret = config["client-id"], config.get("client-secret", "")
    # Nothing says whether an issuer wants the client named in a header or in the form.
    reply = _ask(tls, "POST", endpoint, data=form, auth=(quote_plus(client), quote_plus(secret)))
    if reply.is_client_error and _field(reply, "error") != "invalid_grant":
        form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
        reply = _ask(tls, "POST", endpoint, data=form)
    config["refresh-token"] = _field(reply, "refresh_token") or config["refresh-token"]
    config["id-token"] = _needed(reply, "id_token")


def _authority(config: Mapping[str, str]) -> bytes:
    data, path = config.get("idp-certificate-authority-data"), config.get("idp-certificate-authority")
    try:
        return base64.b64decode(data) if data else Path(path).read_bytes() if path else b""
    except OSError as error:
        raise not_renewed(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise not_renewed("its certificate authority is not valid") from None


def _ask(tls: ssl.SSLContext, method: str, url: str, **request: Any) -> httpx.Response:
    from watcher.cluster.http.transport import Transport

    def check(request: httpx.Request) -> None:
        address = request.url
        if address.scheme != "https" or address.userinfo or not 0 < (address.port or 443) < 65536:
            raise not_renewed(_BAD_ADDRESS)

    try:
        with httpx.Client(
            transport=Transport(tls, proxy_for(url)),
            timeout=_TIMEOUT,
            trust_env=False,
            event_hooks={"request": [check]},
        ) as client:
            return client.request(method, url, **request)
    except httpx.RequestError as error:
        cause = (
            str(error) if isinstance(error, httpx.ConnectError | httpx.ProxyError) else type(error).__name__
        )
        raise not_renewed(f"the issuer did not answer ({cause})") from None
    except (httpx.InvalidURL, ValueError):
        raise not_renewed(_BAD_ADDRESS) from None


def _needed(reply: httpx.Response, name: str) -> str:
    if not reply.is_success:
        refusal = _field(reply, "error")
        why = f" ({refusal})" if refusal in _REFUSALS else ""
        raise not_renewed(f"the issuer answered {reply.status_code}{why}")
    if value := _field(reply, name):
        return value
    raise not_renewed(f"the issuer sent no {name}")


def _field(reply: httpx.Response, name: str) -> str:
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        if isinstance(value := reply.json()[name], str):
            return value
    return ""

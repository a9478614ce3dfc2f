"""Finding out which cluster is behind an address."""

import base64
import contextlib
import hashlib
import json

from watcher.cluster.auth.credentials import Access
from watcher.cluster.http.session import Session
from watcher.cluster.http.tls import certificates_in
from watcher.model.errors import ApiError
from watcher.model.identity import ClusterIdentity

_TIMEOUT = 15.0
_MOST_AUTHORITIES = 16


def identify(session: Session) -> ClusterIdentity:
    """It needs no permission. An outage raises, since it would make a known cluster look like a new one."""
    try:
        namespace = session.json("GET", "/api/v1/namespaces/kube-system", timeout=_TIMEOUT)
    except ApiError as error:
        if error.status == 429 or error.status >= 500:
            raise
        namespace = {}
    access = session.access()
    hashes = (hashlib.sha256(b"".join(pem.split())) for pem in certificates_in(access.pems.authority))
    authorities = tuple(sorted({each.hexdigest()[:16] for each in hashes}))
    # A bundle of public authorities says nothing about a cluster, and would bloat every commit.
    return ClusterIdentity(
        str(namespace.get("metadata", {}).get("uid", "")),
        authorities if len(authorities) <= _MOST_AUTHORITIES else (),
        _account_in(access),
    )


def _account_in(access: Access) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        claims = dict(access.headers)["Authorization"].split(".")[1]
        return str(
            json.loads(base64.urlsafe_b64decode(f"{claims}=="))["kubernetes.io"]["serviceaccount"]["uid"]
        )
    return ""

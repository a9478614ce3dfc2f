"""What each request needs to be let in, kept current while tokens and certificates change."""

import base64
import hashlib
import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import msgspec

from watcher.cluster.auth.kubeconfig import Profile, User
from watcher.cluster.auth.plugin import POLL, Grant, check_cancel, run_plugin
from watcher.cluster.auth.profile import find_profile
from watcher.cluster.auth.provider import Provider
from watcher.cluster.http.proxy import checked_proxy, proxy_for
from watcher.cluster.http.tls import Pems, tls_context
from watcher.model.errors import ConfigError
from watcher.runtime.forks import after_fork

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Access:
    """What one request needs. `tls` is None for http://, and one object until a certificate changes."""

    headers: tuple[tuple[str, str], ...] = field(repr=False)
    tls: ssl.SSLContext | None
    pems: Pems = field(default=Pems(), repr=False, compare=False)


class Credentials:
    """A server's address and the way in. Safe from any thread; every fault is a `ConfigError`."""

    def __init__(self, profile: Profile) -> None:
        self._source = profile.source
        self.server, self._login = _split_address(profile.endpoint.server, profile.source)
        self.namespace = profile.namespace or "default"
        self.tls_server_name = profile.endpoint.tls_server_name or None
        self.proxy = (
            checked_proxy(profile.endpoint.proxy_url, f"The proxy-url of {profile.source}")
            if profile.endpoint.proxy_url
            else proxy_for(self.server)
        )
        self._secure = self.server.startswith("https:")
        self._provider: Provider | None = None
        self._profile = profile
        self.login = hashlib.sha256(msgspec.msgpack.encode((profile.endpoint, profile.user))).digest()
        """It is equal for two that were read for one user of one server."""
        self._use(profile)
        self._logins: tuple[float, float | None] = (0.0, None)
        """The seconds that finished logins took, and when the one in progress began."""
        self._lock = threading.Lock()
        self._files: dict[str, bytes] = {}
        self._grant: Grant | None = None
        self._failure = (float("-inf"), "")
        self._access: Access | None = None
        after_fork(self, Credentials._forked)

    @property
    def login_seconds(self) -> float:
        """How long plugins and issuers have been waited for so far."""
        seconds, began = self._logins
        return seconds if began is None else seconds + time.monotonic() - began

    def current(self, cancel: threading.Event | None = None) -> Access:
        """Return what to send now. Raises `Interrupted` if it has to wait and `cancel` is set."""
        with self._turn(cancel) as asked:
            return self._update(asked, cancel)

    def refresh(self, stale: Access, cancel: threading.Event | None = None) -> bool:
        """Replace credentials that got a 401, and say whether `current` now gives other ones."""
        with self._turn(cancel) as asked:
            # By identity: each plugin run makes a new Access, also when the token in it is the same.
            if stale is self._access:
                self._grant = None
                self._reread()
            return self._update(asked, cancel) != stale

    def reread(self, cancel: threading.Event | None = None) -> None:
        """Take up a login or an authority that has been written to the kubeconfig since it was read."""
        with self._turn(cancel):
            self._reread()

    def _reread(self) -> None:
        was, now = self._profile, self._profile.reread()
        if now and (now.user, now.endpoint) != (was.user, was.endpoint):
            self._use(now)
            self._grant = None

    def _use(self, profile: Profile) -> None:
        self._endpoint = profile.endpoint
        # Like kubectl, never send a user's secrets in the clear.
        self._user = profile.user if self._secure else User()
        section = self._user.auth_provider
        # A provider keeps the tokens that it has renewed, which are newer than those in an unchanged file.
        if self._provider is None or section != self._profile.user.auth_provider:
            self._provider = Provider(section) if section else None
        self._impersonation = tuple(_impersonation(profile.user))
        self._profile = profile

    def _forked(self) -> None:
        self._lock, self._logins = threading.Lock(), (self._logins[0], None)

    @contextmanager
    def _turn(self, cancel: threading.Event | None) -> Iterator[float]:
        """Hold the lock, and give the time at which it was asked for."""
        asked = time.monotonic()
        while not self._lock.acquire(timeout=POLL):
            check_cancel(cancel)
        try:
            yield asked
        finally:
            self._lock.release()

    def _update(self, asked: float, cancel: threading.Event | None) -> Access:
        user, endpoint, last = self._user, self._endpoint, self._access
        authority = self._read(endpoint.certificate_authority) if self._secure else b""
        authority = authority or endpoint.certificate_authority_data
        grant = self._grant
        if grant is None or grant.expires <= time.time():
            grant = self._obtain(authority, asked, cancel)
        certificate = grant.certificate or user.client_certificate_data or self._read(user.client_certificate)
        key = certificate and (grant.key or user.client_key_data or self._read(user.client_key))
        headers = (*self._authorization(grant), *self._impersonation)
        pems = Pems(authority, certificate, key)
        if last is not None and grant is self._grant and (headers, pems) == (last.headers, last.pems):
            return last
        try:
            tls = self._context(pems)
        except ConfigError:
            # A certificate file and its key are not replaced in one step.
            if last is None or grant.certificate:
                raise
            tls, pems = last.tls, last.pems
        self._grant, self._access = grant, Access(headers, tls, pems)
        return self._access

    def _context(self, pems: Pems) -> ssl.SSLContext | None:
        if not self._secure:
            return None
        if self._access is not None and self._access.pems == pems:
            return self._access.tls
        return tls_context(pems, verify=not self._endpoint.insecure_skip_tls_verify, source=self._source)

    def _obtain(self, authority: bytes, asked: float, cancel: threading.Event | None) -> Grant:
        user = self._user
        failed, message = self._failure
        if failed > asked:
            # Those who queued behind a run share its failure, or each would wait out a timeout in turn.
            raise ConfigError(message)
        self._logins = (self._logins[0], time.monotonic())
        try:
            if user.token or user.token_file or user.username:
                return Grant()
            if self._provider:
                return self._provider.grant(cancel)
            if user.exec and not (user.client_certificate or user.client_certificate_data):
                return run_plugin(user.exec, self._endpoint, authority, cancel)
        except ConfigError as error:
            self._failure = (time.monotonic(), str(error))
            # Logging in again may rewrite the kubeconfig, and no 401 would tell us.
            self._reread()
            raise
        finally:
            self._logins = (self.login_seconds, None)
        return Grant()

    def _authorization(self, grant: Grant) -> Iterator[tuple[str, str]]:
        user = self._user
        from_file = self._read(user.token_file, required=not user.token).decode("utf-8-sig", "replace")
        login = f"{user.username}:{user.password}" if user.username else self._login
        if token := (grant.token or from_file or user.token).strip():
            # An HTTP library would refuse it too, but quote it in the error.
            if not (token.isascii() and token.isprintable()):
                raise ConfigError(
                    f"The token of {self._source} has a line break or a character outside ASCII. "
                    "Copy it again, as one line."
                )
            yield "Authorization", f"Bearer {token}"
        elif login:
            yield "Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"

    def _read(self, path: str, *, required: bool = True) -> bytes:
        """Read a file that may rotate. While it is missing or empty, its last content stands."""
        if not path:
            return b""
        problem = "it is empty"
        try:
            with open(path, "rb", buffering=0) as file:
                if (content := file.read()).strip():
                    self._files[path] = content
        except OSError as error:
            problem = str(error.strerror)
        except ValueError:
            problem = "no file can have that name"
        if required and path not in self._files:
            raise ConfigError(f"Cannot read {path}: {problem}. Restore it, or correct {self._source}.")
        return self._files.get(path, b"")


def load_credentials(
    kubeconfig: str | os.PathLike[str] | None, context: str | None, server: str | None
) -> Credentials:
    """Read the kubeconfig or find the service account. No plugin runs until `current` is called."""
    return Credentials(find_profile(kubeconfig, context, server, SERVICE_ACCOUNT))


def _split_address(server: str, source: str) -> tuple[str, str]:
    """Return a server's URL fit to be logged, and the user:password that was in it."""
    with suppress(ValueError):
        parts = urlsplit(server if "://" in server else f"http://{server}")
        login, _, host = parts.netloc.rpartition("@")
        url = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        legible = url.isprintable() and " " not in host
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and legible:
            return url, unquote(login)
    raise ConfigError(f"The address in {source} is missing or not a URL. Write it as https://HOST:PORT.")


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    if user.as_user:
        yield "Impersonate-User", user.as_user
    if user.as_uid:
        yield "Impersonate-Uid", user.as_uid
    for group in user.as_groups:
        yield "Impersonate-Group", group
    for key, values in user.as_user_extra.items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", value

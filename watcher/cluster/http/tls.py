"""TLS contexts from certificates that are held in memory."""

import os
import re
import ssl
import tempfile
from dataclasses import dataclass
from typing import IO

from watcher.model.errors import ConfigError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")

TLS_FAILURE = "TLS failed"
PROXY_TLS_FAILURE = f"{TLS_FAILURE} with the proxy"


@dataclass(frozen=True, repr=False)
class Pems:
    """What a TLS context is made from. An empty part is absent."""

    authority: bytes = b""
    certificate: bytes = b""
    key: bytes = b""


def tls_context(pems: Pems, *, verify: bool, source: str) -> ssl.SSLContext:
    """Build a client context. `source` says in errors where the certificates came from."""
    context = verifying_as_go(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif pems.authority:
        _trust(context, pems.authority, source)
    else:
        context.load_default_certs()
    if pems.certificate:
        _present(context, pems, source)
    return context


def verifying_as_go(context: ssl.SSLContext) -> ssl.SSLContext:
    """Make a context accept the certificates that kubectl and Fission do, on every Python."""
    # Go trusts every certificate that it is given, not only the self-signed ones.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    # From 3.13 the default contexts demand extensions that many private authorities leave out.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def certificates_in(bundle: bytes) -> list[bytes]:
    return _CERTIFICATE.findall(bundle)


def nameless_file(content: bytes) -> IO[bytes]:
    """Return an open file that no directory lists, so that nothing is left however the process ends."""
    try:
        file: IO[bytes] = open(os.memfd_create("pem"), "w+b")  # noqa: SIM115
    except (AttributeError, OSError):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def path_of(file: IO[bytes]) -> str:
    """Return a path to an open file, good for one reading: OpenSSL takes keys only by path."""
    # On macOS, opening this path shares the descriptor's offset.
    file.seek(0)
    return f"/dev/fd/{file.fileno()}"


def _trust(context: ssl.SSLContext, authority: bytes, source: str) -> None:
    try:
        # Bundles carry comments, and `ssl` refuses any that are not ASCII.
        context.load_verify_locations(cadata=b"\n".join(certificates_in(authority)).decode())
    except (ssl.SSLError, ValueError):
        raise ConfigError(
            f"The certificate authority of {source} is not a PEM certificate. "
            "Get the kubeconfig again from the cluster's provider."
        ) from None


def _present(context: ssl.SSLContext, pems: Pems, source: str) -> None:
    # Without this, OpenSSL would wait for a passphrase on the terminal.
    def refuse_passphrase() -> bytes:
        raise ConfigError(f"The client key of {source} is encrypted. Decrypt it with `openssl pkey`.")

    with nameless_file(pems.certificate) as certificate, nameless_file(pems.key) as key:
        try:
            context.load_cert_chain(path_of(certificate), path_of(key), refuse_passphrase)
        except ssl.SSLError as error:
            reason = error.reason.lower().replace("_", " ") if error.reason else "not PEM"
            raise ConfigError(
                f"The client certificate and key of {source} cannot be used ({reason}). "
                "Give a PEM certificate and the key that belongs to it."
            ) from None

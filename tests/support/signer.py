"""A certificate authority in memory, which also signs for servers on loopback."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Signer:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=test authority")
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name: str, passphrase: bytes | None = None) -> tuple[bytes, bytes]:
        """Return a certificate and its key, good for a user of that name and for a server on loopback."""
        key = ec.generate_private_key(ec.SECP256R1())
        loopback = [x509.IPAddress(ip_address(address)) for address in ("127.0.0.1", "::1")]
        addresses = x509.SubjectAlternativeName([*loopback, x509.DNSName("function.test")])
        lock = (
            serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        )
        return (
            self._sign(x509.Name.from_rfc4514_string(f"CN={name}"), key, addresses),
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock),
        )

    def server_context(self, folder: Path) -> ssl.SSLContext:
        (folder / "server.pem").write_bytes(b"".join(self.issue("server")))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "server.pem")
        return context

    def _sign(self, name: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return builder.add_extension(extension, False).sign(self._key, hashes.SHA256()).public_bytes(PEM)

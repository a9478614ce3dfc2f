"""A kube-apiserver with RBAC, an administrator's token and a certificate of its own making."""

import base64
import copy
import json
import secrets
import ssl
from collections.abc import Sequence
from pathlib import Path

import httpx

from watcher.testing.process_group import ProcessGroup
from watcher.testing.server import LOOPBACK, Server, free_port


class ApiServer:
    def __init__(self, program: Path, group: ProcessGroup, etcd_url: str, flags: Sequence[str]) -> None:
        port = free_port()
        self.url = f"https://{LOOPBACK}:{port}"
        self.token = secrets.token_hex(24)
        self.ca_file = group.directory / "certs" / "apiserver.crt"
        self.kubeconfig = group.directory / "kubeconfig"
        self._server = Server(program, group)

        tokens = group.directory / "tokens.csv"
        tokens.write_text(f"{self.token},admin,admin,system:masters\n")
        key = group.directory / "service-account.key"
        key.write_text(_signing_key())
        self._flags = [
            f"--etcd-servers={etcd_url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.ca_file.parent}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.0.0.0/16",
            # No controller makes the default service account, which this plugin demands of each Pod.
            "--disable-admission-plugins=ServiceAccount",
            *flags,
        ]

    def start(self) -> None:
        if self._server.running:
            return
        self._server.start(self._flags, self._ready)
        if not self.kubeconfig.exists():
            self._write_kubeconfig()

    def replica(self, group: ProcessGroup, etcd_url: str) -> "ApiServer":
        """Return a second server on a port of its own, with the same certificate, token and flags."""
        other, port = copy.copy(self), free_port()
        other.url = f"https://{LOOPBACK}:{port}"
        other._server = Server(self._server.program, group)
        shared = [flag for flag in self._flags if not flag.startswith(("--etcd-servers=", "--secure-port="))]
        other._flags = [*shared, f"--etcd-servers={etcd_url}", f"--secure-port={port}"]
        return other

    def stop(self) -> None:
        self._server.kill()

    def _ready(self) -> bool:
        try:
            with httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self.token}"},
                verify=ssl.create_default_context(cafile=self.ca_file),
                trust_env=False,
            ) as client:
                # The default namespace can appear after /readyz has turned green.
                return all(client.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))
        except (OSError, httpx.TransportError):
            return False

    def _write_kubeconfig(self) -> None:
        authority = base64.b64encode(self.ca_file.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "current-context": "local",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(config, indent=2))


def _signing_key() -> str:
    """Return a new P-256 private key as PEM.

    RFC 5915 lets the public half be left out, so the key is a random number in a fixed DER frame, and
    needs no cryptography library.
    """
    order = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
    scalar = 1 + secrets.randbelow(order - 1)
    sequence_and_version, curve = (
        bytes.fromhex("3031 020101 0420"),
        bytes.fromhex("a00a 06082a8648ce3d030107"),
    )
    body = base64.encodebytes(sequence_and_version + scalar.to_bytes(32) + curve).decode()
    label = "EC PRIVATE KEY"
    return f"-----BEGIN {label}-----\n{body}-----END {label}-----\n"

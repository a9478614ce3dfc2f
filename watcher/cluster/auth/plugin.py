"""Running a kubeconfig's exec plugin."""

import math
import os
import selectors
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import msgspec

from watcher.cluster.auth.kubeconfig import Endpoint, Exec, Section
from watcher.model.errors import ConfigError, Interrupted

TIMEOUT = 60.0
INTERACTIVE_TIMEOUT = 300.0
# An Event cannot be awaited together with a pipe or a lock, so waits look at it this often.
POLL = 0.05
_MAX_OUTPUT = 1 << 20
_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")


@dataclass(frozen=True, repr=False)
class Grant:
    """What a plugin or an auth-provider gave, good until `expires` in Unix seconds."""

    token: str = ""
    certificate: bytes = b""
    key: bytes = b""
    expires: float = math.inf


class _Status(Section, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _Reply(Section, rename="camel"):
    api_version: str
    status: _Status


def check_cancel(cancel: threading.Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise Interrupted("Stopped while waiting for credentials.")


def run_plugin(spec: Exec, endpoint: Endpoint, authority: bytes, cancel: threading.Event | None) -> Grant:
    """Run a plugin to its end. Its standard error is ours, as under kubectl: login prompts appear there."""
    if not spec.command:
        raise ConfigError("The kubeconfig's exec plugin has no command. Add one.")
    if spec.api_version not in _VERSIONS:
        raise _fault(spec, "has no supported apiVersion", f"Set it to {' or '.join(_VERSIONS)}.")
    interactive = spec.interactive_mode != "Never" and _has_terminal()
    if spec.interactive_mode == "Always" and not interactive:
        raise _fault(spec, "needs a terminal", "Run in one, or set its interactiveMode to IfAvailable.")
    request: dict[str, Any] = {"interactive": interactive}
    if spec.provide_cluster_info:
        request["cluster"] = _cluster_info(endpoint, authority)
    info = msgspec.json.encode({"kind": "ExecCredential", "apiVersion": spec.api_version, "spec": request})
    own = {variable.name: variable.value for variable in spec.env}
    environment = {**os.environ, **own, "KUBERNETES_EXEC_INFO": info.decode()}
    return _grant(spec, _output(spec, environment, interactive, cancel))


def _fault(
    spec: Exec, cause: str, cure: str = "Make `kubectl get` work with this kubeconfig."
) -> ConfigError:
    # Arguments and output may hold secrets, so only the program is named.
    return ConfigError(f"The credential plugin {spec.command} {cause}. {cure}")


def _has_terminal() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _cluster_info(endpoint: Endpoint, authority: bytes) -> dict[str, Any]:
    extensions = {entry.name: entry.extension for entry in endpoint.extensions}
    optional = {
        "tls-server-name": endpoint.tls_server_name,
        "insecure-skip-tls-verify": endpoint.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": endpoint.proxy_url,
        "disable-compression": endpoint.disable_compression,
    }
    return {
        "server": endpoint.server,
        "config": extensions.get("client.authentication.k8s.io/exec"),
        **{key: value for key, value in optional.items() if value},
    }


def _output(
    spec: Exec, environment: dict[str, str], interactive: bool, cancel: threading.Event | None
) -> bytes:
    check_cancel(cancel)
    try:
        # A process group of its own lets us end the plugin's children too, but costs it the terminal.
        process = subprocess.Popen(
            [spec.command, *spec.args],
            env=environment,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=not interactive,
        )
    except OSError as error:
        cure = " ".join(spec.install_hint.split()) or "Install it, or correct the kubeconfig's exec.command."
        raise _fault(spec, f"cannot be run: {error.strerror}", cure) from None
    except ValueError:
        raise _fault(spec, "has args or env that no program can be given", "Correct them.") from None
    with process:
        try:
            output = _collect(spec, process, INTERACTIVE_TIMEOUT if interactive else TIMEOUT, cancel)
        except BaseException:
            with suppress(OSError):
                (os.kill if interactive else os.killpg)(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        cure = "Its own message is on standard error; you may need to log in again."
        raise _fault(spec, f"failed with exit status {process.returncode}", cure)
    return output


def _collect(
    spec: Exec, process: subprocess.Popen[bytes], timeout: float, cancel: threading.Event | None
) -> bytes:
    assert process.stdout is not None
    deadline = time.monotonic() + timeout
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            check_cancel(cancel)
            if time.monotonic() > deadline:
                raise _fault(
                    spec, f"gave no answer in {timeout:g} s", "Log in with it first, then try again."
                )
            if len(output) > _MAX_OUTPUT:
                raise _fault(spec, "printed more than 1 MiB")
            # The exit ends the reading, not the end of the pipe: a browser that it opened may keep that.
            ended = process.poll() is not None
            readable = selector.select(0 if ended else POLL)
            if readable and (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                output += chunk
            elif ended:
                return output
            elif readable:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL)


def _grant(spec: Exec, output: bytes) -> Grant:
    try:
        reply = msgspec.json.decode(output.decode("utf-8-sig"), type=_Reply)
    except msgspec.ValidationError as error:
        raise _fault(spec, f"printed no valid ExecCredential: {error}") from None
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise _fault(spec, "printed something that is not JSON") from None
    if reply.api_version != spec.api_version:
        cure = "Make the kubeconfig's exec.apiVersion agree with it."
        raise _fault(spec, f"answered with another apiVersion than {spec.api_version}", cure)
    status = reply.status
    certificate, key = status.client_certificate_data or "", status.client_key_data or ""
    if bool(certificate) != bool(key) or not (status.token or certificate):
        raise _fault(spec, "must give a token, or a certificate with its key")
    expires = status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf
    return Grant(status.token or "", certificate.encode(), key.encode(), expires)

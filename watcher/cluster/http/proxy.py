"""Which proxy a request goes through, by Go's rules, since kubectl is what people test theirs with."""

import os
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

import httpx

from watcher.model.errors import ConfigError


class ProxyRefused(httpx.ProxyError):
    """A proxy has answered in place of the server. Its own words are left out: they may echo the request."""

    def __init__(self, proxy: str, status: int) -> None:
        answer = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        cure = ". Check that the proxy's URL has the right user and password" if status == 407 else ""
        super().__init__(f"the proxy {proxy} answered {answer}{cure}")
        self.status = status


def proxy_for(url: str) -> str | None:
    """Return the proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY give for a URL. It may hold a password."""
    parts = urlsplit(url)
    default_port = {"http": 80, "https": 443}.get(parts.scheme)
    variable = f"{parts.scheme.upper()}_PROXY"
    proxy = _environment(variable)
    if not proxy or default_port is None:
        return None
    host = parts.hostname or ""
    address = _address(host)
    if host == "localhost" or (address is not None and address.is_loopback):
        return None
    port = str(parts.port or default_port)
    entries = _environment("NO_PROXY").lower().split(",")
    if any(_exempts(entry.strip(), host, port) for entry in entries):
        return None
    return checked_proxy(proxy if "://" in proxy else f"http://{proxy}", variable)


def checked_proxy(url: str, source: str) -> str:
    """Return a proxy's URL, or refuse it without showing it."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https", "socks5", "socks5h") and parts.hostname and parts.port != 0:
            return url
    raise ConfigError(f"{source} is not a proxy's URL. Write it as http://HOST:PORT.")


def proxy_name(url: str | None) -> str:
    """Return a proxy's host and port, which may be shown, or nothing if there is no proxy."""
    return urlsplit(url or "").netloc.rpartition("@")[2]


def _environment(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.lower(), "")).strip()


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _exempts(entry: str, host: str, port: str) -> bool:
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        try:
            return address is not None and address in ip_network(entry, strict=False)
        except ValueError:
            return False
    name, only_port = entry, ""
    if ":" in entry and _address(entry) is None:
        name, _, only_port = entry.rpartition(":")
    if not name or only_port not in ("", port):
        return False
    if address is not None:
        return address == _address(name.strip("[]"))
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return host == name or host.endswith(f".{name}")

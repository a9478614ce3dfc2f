"""Keeping Secrets' values and secret URLs out of text that others read."""

import base64
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from watcher.model.fields import Change

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
VALUE_FIELDS = ("data", "stringData")
HIDDEN = "[hidden]"
# Shorter values would match all over a traceback, and give themselves away by doing so.
SHORTEST_VALUE = 4

_URL = re.compile(r"\b([a-zA-Z][a-zA-Z0-9+.-]{0,30}://)(?:\S*@)?([^\s/?#'\"]*)([/?#][^\s'\"]*)?")


def hide_urls(text: str) -> str:
    """Cut each URL in the text down to its scheme and host. A webhook's path is its password."""
    return _URL.sub(lambda url: url[1] + url[2] + ("/..." if url[3] and url[3] != "/" else ""), text)


def looks_secret(name: str, value: str) -> bool:
    """Whether an option's value should be kept out of print."""
    words = ("secret", "token", "passw", "key", "credential", "dsn", "auth")
    by_name = any(word in name for word in words) and not name.endswith("_file")
    return (by_name and value.lower() not in ("true", "false")) or hide_urls(value).rstrip(
        "/"
    ) != value.rstrip("/")


def is_secret(obj: Mapping[str, Any]) -> bool:
    return obj.get("kind") == "Secret" and obj.get("apiVersion", "v1") == "v1"


def without_values(obj: dict[str, Any]) -> dict[str, Any]:
    """Return a Secret with its keys but empty values. Any other object comes back as it is."""
    if not is_secret(obj):
        return obj
    hidden = dict(obj)
    for field in VALUE_FIELDS:
        if obj.get(field):
            hidden[field] = dict.fromkeys(obj[field], "")
    annotations = obj.get("metadata", {}).get("annotations") or {}
    if LAST_APPLIED in annotations:
        kept = {key: value for key, value in annotations.items() if key != LAST_APPLIED}
        hidden["metadata"] = {**obj["metadata"], "annotations": kept}
    return hidden


def hide_change(change: Change) -> Change:
    """Return a change to a Secret without the values in it."""
    if change.path.startswith(VALUE_FIELDS) or LAST_APPLIED in change.path:
        return Change(change.path, *(None if value is None else HIDDEN for value in change[1:]))
    return change


def hide_values(text: str, obj: Mapping[str, Any]) -> str:
    """Remove a Secret's values from the text of an exception, which may quote what a hook was reading."""
    return cut(text, spellings(obj))


def cut(text: str, values: Iterable[str]) -> str:
    """Replace each value in the text. The longest goes first, since it may contain another."""
    for value in sorted(values, key=lambda value: (-len(value), value)):
        text = text.replace(value, HIDDEN)
    return text


def spellings(obj: Mapping[str, Any]) -> set[str]:
    """Each way in which an exception may quote a Secret's values. Any other object has none."""
    found = set(_spellings(obj)) if is_secret(obj) else set()
    # The URLs inside a value may have been cut already, which leaves the rest of it in the text.
    found |= {hide_urls(value) for value in found if "://" in value}
    return {value for value in found if len(value) >= SHORTEST_VALUE}


def _spellings(secret: Mapping[str, Any]) -> Iterator[str]:
    applied = (secret.get("metadata", {}).get("annotations") or {}).get(LAST_APPLIED, "")
    yield from (applied, repr(applied)[1:-1])
    for encoded in (secret.get("data") or {}).values():
        yield str(encoded)
        with contextlib.suppress(ValueError, TypeError):
            value = base64.b64decode(encoded)
            text = value.decode(errors="replace")
            yield from (text.strip(), repr(text)[1:-1], repr(value)[2:-1], json.dumps(text)[1:-1])

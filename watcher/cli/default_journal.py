"""What tells a run from the others of its name, so that a trial does not take the real one's journal."""

import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from watcher.behaviour.spec import ChildSpec
from watcher.behaviour.watcher import Watcher
from watcher.invoker.invoker import FunctionInvoker
from watcher.journal.admin.defaults import state_directory
from watcher.model.options import resolve
from watcher.model.settings import DefaultJournal

_PACKAGE = Path(__file__).resolve().parents[2]
_FUNCTION = ("function_namespace", "function", "function_alias", "function_version")


def default_journal(options: Mapping[str, Any]) -> DefaultJournal:
    """Take the options of the flags and variables."""
    checked = resolve(Watcher, {"kind": "", "adopt_journal": options.get("adopt_journal", False)})
    return DefaultJournal(state_directory(), adopt=checked["adopt_journal"])


def with_owner(spec: ChildSpec, file: str | None, options: Mapping[str, Any]) -> ChildSpec:
    """Give the default journal its source and destination. `file` is the rules file or the module's."""
    if (default := spec.settings.default_journal) is None:
        return spec
    if file and not options.get("name"):
        default = replace(default, source=_directory_of(file))
    if issubclass(spec.cls, FunctionInvoker):
        default = replace(default, destination=_destination_of(spec.options))
    return replace(spec, settings=replace(spec.settings, default_journal=default))


def own_file(cls: type) -> str | None:
    """Return the class's file, unless it is installed. An upgrade moves what is installed."""
    if (file := getattr(sys.modules.get(cls.__module__), "__file__", None)) is None:
        return None
    path = Path(file).resolve()
    ours = (_PACKAGE / "handlers", _PACKAGE / "watcher")
    is_installed = {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, ours))
    return None if is_installed else str(file)


def destination(url: str, *function: str | None) -> str:
    """A webhook's path is its password, so only a digest is kept. A new login is no new destination."""
    try:
        scheme, authority, path, query, _ = urlsplit(url)
    except ValueError:
        # The invoker refuses it.
        return ""
    host = f"{scheme}://{authority.rpartition('@')[2]}".lower()
    rest = "\n".join((path.rstrip("/"), query, *(part or "" for part in function)))
    digest = hashlib.sha256(rest.encode(errors="replace")).hexdigest()[:8]
    return f"{host}/...{digest}" if rest.strip() else host


def _destination_of(options: Mapping[str, Any]) -> str:
    if options["url"]:
        return destination(options["url"])
    router = options["router"] or os.environ.get("ROUTER_INTERNAL_URL")
    return destination(router, *map(options.get, _FUNCTION)) if router else ""


def _directory_of(file: str) -> str:
    """A ConfigMap's volume leads through a directory such as `..2027_01_02_09_30_55.1`, new at each edit."""
    return str(Path(*(part for part in Path(file).parent.resolve().parts if not part.startswith(".."))))

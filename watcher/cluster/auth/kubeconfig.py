"""Kubeconfig files, read, merged and checked as kubectl does it."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from watcher.model.errors import ConfigError, suggestion

T = TypeVar("T")


class Section(msgspec.Struct, rename="kebab"):
    """A part of a kubeconfig. Unknown keys are ignored, and a value of the wrong type is refused."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class Variable(Section):
    name: str
    value: str = ""


class Extension(Section):
    name: str = ""
    extension: Any = None


class Exec(Section, rename="camel"):
    command: str = ""
    args: list[str] = []
    env: list[Variable] = []
    api_version: str = ""
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""


class AuthProvider(Section):
    name: str = ""
    config: dict[str, str] = {}


class Endpoint(Section):
    """An entry of `clusters`."""

    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class User(Section):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class Context(Section):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Named(Section):
    name: str = ""
    cluster: Endpoint = msgspec.field(default_factory=Endpoint)
    user: User = msgspec.field(default_factory=User)
    context: Context = msgspec.field(default_factory=Context)


class _File(Section):
    kind: str = "Config"
    current_context: str = ""
    clusters: list[_Named] = []
    users: list[_Named] = []
    contexts: list[_Named] = []


@dataclass(frozen=True)
class Profile:
    """One server and one way to log in to it. `source` names it in errors."""

    source: str
    endpoint: Endpoint
    user: User = field(default_factory=User)
    namespace: str = ""
    files: tuple[Path, ...] = ()
    context: str = ""
    server_override: str = ""

    def at(self, server: str | None) -> "Profile":
        """Return the same login at another address, if one is given."""
        if not server:
            return self
        # The name in the file belongs to the address in the file; kubectl drops it too.
        endpoint = msgspec.structs.replace(self.endpoint, server=server, tls_server_name="")
        return replace(self, endpoint=endpoint, server_override=server)

    def reread(self) -> "Profile | None":
        """Return this context as its files have it now, or None if that is not for the same server."""
        with suppress(ConfigError):
            now = read_profile([file for file in self.files if os.path.exists(file)], self.context)
            if now and now.at(self.server_override).endpoint.server == self.endpoint.server:
                return replace(now.at(self.server_override), files=self.files)
        return None


def read_profile(paths: Sequence[Path], context: str | None) -> Profile | None:
    """Merge files, the first to give a name winning, and pick a context. None if no context is named."""
    files = [_read(path) for path in paths]
    where = os.pathsep.join(map(str, paths))
    contexts = {entry.name: entry.context for file in reversed(files) for entry in file.contexts}
    clusters = {entry.name: entry.cluster for file in reversed(files) for entry in file.clusters}
    users = {entry.name: entry.user for file in reversed(files) for entry in file.users}
    name = context or next((file.current_context for file in files if file.current_context), None)
    if name is None:
        return None
    chosen = _look_up("context", name, contexts, where)
    profile = Profile(
        f'context "{name}" in {where}',
        _look_up("cluster", chosen.cluster, clusters, where),
        _look_up("user", chosen.user, users, where) if chosen.user else User(),
        chosen.namespace,
        tuple(path.absolute() for path in paths),
        name,
    )
    if fault := _contradiction(profile.endpoint, profile.user):
        raise ConfigError(f"The {profile.source} {fault}.")
    return profile


def read_contexts(paths: Sequence[Path]) -> list[str]:
    return sorted({entry.name for path in paths for entry in _read(path).contexts} - {""})


def check_contexts(names: Iterable[str], paths: Sequence[Path]) -> None:
    known = dict.fromkeys(read_contexts(paths))
    for name in names:
        _look_up("context", name, known, os.pathsep.join(map(str, paths)))


def _look_up(what: str, name: str, entries: dict[str, T], where: str) -> T:
    if name in entries:
        return entries[name]
    known = sorted(key for key in entries if key and key.isprintable())
    names = ", ".join(known[:10]) + (" and others" if len(known) > 10 else "")
    cure = suggestion(name, known) or (f" Use one of: {names}." if known else f" Add it to {what}s.")
    raise ConfigError(f"There is no {what} {json.dumps(name, ensure_ascii=False)} in {where}.{cure}")


def _contradiction(endpoint: Endpoint, user: User) -> str | None:
    certificate = user.client_certificate or user.client_certificate_data
    authority = endpoint.certificate_authority or endpoint.certificate_authority_data
    exclusive = {
        "certificate-authority and certificate-authority-data": (
            endpoint.certificate_authority and endpoint.certificate_authority_data
        ),
        "a certificate authority and insecure-skip-tls-verify": (
            authority and endpoint.insecure_skip_tls_verify
        ),
        "client-certificate and client-certificate-data": (
            user.client_certificate and user.client_certificate_data
        ),
        "client-key and client-key-data": certificate and user.client_key and user.client_key_data,
        "a token and a username or password": (
            (user.token or user.token_file) and (user.username or user.password)
        ),
        "exec and auth-provider": user.exec and user.auth_provider,
    }
    for pair, both in exclusive.items():
        if both:
            return f"has both {pair}. Remove one"
    if certificate and not (user.client_key or user.client_key_data):
        return "has a client certificate without its key. Add client-key or client-key-data"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        return "has as-uid, as-groups or as-user-extra without a user to impersonate. Add `as`"
    return None


def _read(path: Path) -> _File:
    try:
        file = msgspec.convert(_parse(path.read_bytes(), path) or {}, _File)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the kubeconfig {path}: {error.strerror}. Check --kubeconfig or KUBECONFIG."
        ) from None
    except msgspec.ValidationError as error:
        # msgspec names the types and the place, never the value.
        raise ConfigError(f"{path} is not a valid kubeconfig: {error}. Correct that value.") from None
    if file.kind not in ("Config", ""):
        raise ConfigError(f"{path} is not a kubeconfig: its kind is not Config. Name another file.")
    for section in (file.clusters, file.users, file.contexts):
        seen = set()
        for entry in section:
            if entry.name in seen:
                raise ConfigError(f'{path} defines "{entry.name}" twice in one list. Remove or rename one.')
            seen.add(entry.name)
            _anchor(entry, path.absolute().parent)
    return file


def _anchor(entry: _Named, folder: Path) -> None:
    """Make paths absolute: they are relative to the file that holds them, which merging forgets."""

    def absolute(path: str) -> str:
        return path and os.path.normpath(folder / path)

    endpoint, user = entry.cluster, entry.user
    endpoint.certificate_authority = absolute(endpoint.certificate_authority)
    user.client_certificate = absolute(user.client_certificate)
    user.client_key = absolute(user.client_key)
    user.token_file = absolute(user.token_file)
    if user.exec and os.sep in user.exec.command:
        user.exec.command = absolute(user.exec.command)


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Read values as Go does: null is absent, and base64 may be broken into lines."""
    return {
        key: "".join(value.split()) if isinstance(value, str) and str(key).endswith("-data") else value
        for key, value in pairs
        if value is not None
    }


def _parse(content: bytes, path: Path) -> Any:
    # JSON is not quite YAML: its escapes for characters beyond U+FFFF differ.
    with suppress(ValueError, RecursionError):
        return json.loads(content, object_pairs_hook=_mapping)
    import yaml

    # libyaml, which Go's parser was ported from, allows tabs in places where pure PyYAML does not.
    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor(
        "tag:yaml.org,2002:map", lambda self, node: _mapping(self.construct_mapping(node, deep=True).items())
    )
    for text_in_go in ("timestamp", "value"):
        loader.add_constructor(f"tag:yaml.org,2002:{text_in_go}", loader.construct_yaml_str)
    try:
        return next(yaml.load_all(content, loader), None)
    except (yaml.YAMLError, ValueError, LookupError, RecursionError) as error:
        # The parser's own message quotes the file.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(
            f"The kubeconfig {path} is not valid YAML or JSON{place}. Correct it, or name another file."
        ) from None

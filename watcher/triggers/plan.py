"""From a trigger to the options of its invoker, or to the reason why it gets none. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from watcher.invoker.sender import checked_url
from watcher.model.errors import ConfigError
from watcher.model.scope import DNS_LABEL

FISSION_TYPES = {
    "pod": "pods",
    "service": "services",
    "replicationcontroller": "replicationcontrollers",
    "job": "jobs.batch",
}
_PLACEHOLDERS = ("function", "namespace", "alias", "version")
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(_PLACEHOLDERS)})\}}")
_NAME = re.compile(r"[^/]+/[^/]+/[^/]+/[-0-9a-f]{36}")
_NOT_FOR_ALL = frozenset(
    ("name", "kind", "api_version", "namespace", "label_selector", "resource_version", "adopt_journal"),
) | {
    "url",
    "router",
    "function",
    "function_namespace",
    "function_alias",
    "function_version",
    "send_secret_values",
}


def is_trigger(name: str) -> bool:
    """Whether a watcher's name is one that `Plan.name_of` gives."""
    return bool(_NAME.fullmatch(name))


def key_in(name: str) -> str:
    """Take what `Plan.name_of` gives. Return the trigger's namespace and name, which decide its shard."""
    return "/".join(name.split("/")[1:3])


@dataclass(frozen=True)
class Plan:
    """What holds for every trigger of one controller."""

    prefix: str
    """The start of each trigger's name in logs, metrics and the journal."""
    router: str | None = field(repr=False)
    url_template: str | None = field(repr=False)
    types: Mapping[str, str]
    """The resource for each allowed `spec.type`, in lower case."""
    options: Mapping[str, Any] = field(repr=False)

    def __post_init__(self) -> None:
        for name in sorted(self.options.keys() & _NOT_FOR_ALL):
            raise ConfigError(f"option {name!r} cannot be set for triggers. Leave it out.")
        if not DNS_LABEL.fullmatch(self.prefix):
            raise ConfigError(f"--name must be lower-case letters, digits and '-'; got {self.prefix!r}.")
        if bool(self.router) == bool(self.url_template):
            raise ConfigError("give either --router (or ROUTER_INTERNAL_URL) or --url-template.")
        if self.router:
            checked_url("--router", self.router)
        else:
            self._check_template()

    def _check_template(self) -> None:
        sample = _PLACEHOLDER.sub("a", self.url_template or "")
        if "{" in sample or "}" in sample:
            names = ", ".join(f"{{{name}}}" for name in _PLACEHOLDERS)
            raise ConfigError(f"--url-template takes only the placeholders {names}.")
        login = checked_url("--url-template", sample).userinfo
        if login or self.options.get("token_file") or self.options.get("hmac_secret"):
            raise ConfigError(
                "with --url-template a tenant controls the address, so no password, token_file or "
                "hmac_secret may be sent there. Leave it out, or use --router."
            )

    def name_of(self, trigger: Mapping[str, Any]) -> str:
        metadata = trigger["metadata"]
        return f"{self.prefix}/{metadata['namespace']}/{metadata['name']}/{metadata['uid']}"

    def namespace_in(self, name: str) -> str | None:
        """Return the namespace, if this is the name of one of our triggers."""
        parts = name.split("/")
        return parts[1] if len(parts) == 4 and parts[0] == self.prefix else None

    def options_for(self, trigger: Mapping[str, Any]) -> dict[str, Any]:
        """Raise ConfigError for a trigger that must not run. Its text goes into the trigger's status."""
        home, spec = trigger["metadata"]["namespace"], trigger.get("spec") or {}
        if spec.get("namespace") not in (None, "", home):
            raise ConfigError(f"spec.namespace must be empty or the trigger's own namespace, {home}.")
        kind = self.types.get(str(spec.get("type")).lower())
        if kind is None:
            allowed = ", ".join(sorted(self.types))
            raise ConfigError(
                f"spec.type {str(spec.get('type'))[:80]!r} is not allowed. Use one of: {allowed}."
            )
        return {
            **self.options,
            **self._destination(home, spec.get("functionref") or {}),
            "name": self.name_of(trigger),
            "kind": kind,
            "namespace": home,
            "label_selector": spec.get("labelselector") or None,
        }

    def _destination(self, home: str, reference: Mapping[str, Any]) -> dict[str, Any]:
        if reference.get("type") != "name":
            raise ConfigError('spec.functionref.type must be "name". No other is delivered.')
        name, alias, version = (reference.get(part) or "" for part in ("name", "alias", "version"))
        for part, value in (("name", name), ("alias", alias), ("version", version)):
            if (value or part == "name") and not DNS_LABEL.fullmatch(str(value)):
                raise ConfigError(f"spec.functionref.{part} must be a DNS label: a-z, 0-9 and '-'.")
        if alias and version:
            raise ConfigError("spec.functionref takes an alias or a version, and not both.")
        if not self.url_template:
            tags = {"function_alias": alias or None, "function_version": version or None}
            return {"router": self.router, "function": name, "function_namespace": home, **tags}
        used = _PLACEHOLDER.findall(self.url_template)
        for part, value in (("alias", alias), ("version", version)):
            if value and part not in used:
                raise ConfigError(f"spec.functionref.{part} is set, but the URL template has no {{{part}}}.")
        return {"url": self.url_template.format(function=name, namespace=home, alias=alias, version=version)}

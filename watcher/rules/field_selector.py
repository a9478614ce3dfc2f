"""Field selectors, for rules that share a watch and for objects from a file."""

import re
from typing import Any

_TERM = re.compile(r"\s*([A-Za-z][\w.-]*)\s*(!=|==?)((?:\\[\\,=]|[^\\,=])*)(?:,(?!\Z)|\Z)")
# The few fields that the server does not find at the path of their name.
_PATHS = {
    ("Event", "source"): ("source.component", "reportingComponent"),
    ("Job", "status.successful"): ("status.succeeded",),
}
# What the server takes for a field that JSON leaves out.
_ZEROS = {
    "spec.hostNetwork": "false",
    "spec.unschedulable": "false",
    "status.replicas": "0",
    "status.successful": "0",
}


class FieldSelector:
    """Takes what `kubectl --field-selector` does, and raises ValueError for anything else."""

    def __init__(self, text: str) -> None:
        self._terms: list[tuple[str, bool, str]] = []
        position = 0
        while position < len(text):
            if not (term := _TERM.match(text, position)):
                raise ValueError("a field selector such as type=Warning or status.phase!=Running")
            self._terms.append((term[1], term[2] != "!=", re.sub(r"\\(.)", r"\1", term[3])))
            position = term.end()

    def matches(self, obj: dict[str, Any]) -> bool:
        return all((_text_of(obj, field) == value) == equal for field, equal, value in self._terms)


def _text_of(obj: dict[str, Any], field: str) -> str:
    for path in _PATHS.get((obj.get("kind", ""), field), (field,)):
        value: Any = obj
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value not in (None, ""):
            return str(value).lower() if isinstance(value, bool) else str(value)
    return _ZEROS.get(field, "")

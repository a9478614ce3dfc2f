"""Whether a child still has what was applied to it. Pure.

Values alone cannot tell, since the server rewrites them (`0.5` to `500m`) and adds defaults. But whoever
changes or removes a field takes it out of our entry in `managedFields`. So a value that differs is drift
unless the field is still ours.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from watcher.reconciler.marks import Object

Fields = dict[str, Any]
"""A node of FieldsV1: `f:NAME` for a field, `k:JSON` or `v:JSON` for a list's item, and `.` for itself."""


def is_intact(wanted: Object, live: Object, manager: str) -> bool:
    """`wanted` must be what `manager` last applied. `live` may be only the child's metadata."""
    ours, others = None, []
    for entry in live["metadata"].get("managedFields") or ():
        if entry.get("manager") == manager and entry.get("operation") == "Apply":
            ours = entry
        else:
            others.append(entry.get("fieldsV1") or {})
    if ours is None:
        return False
    if "fieldsV1" not in ours:
        return _contains(wanted, live)
    return _holds(wanted, live, ours["fieldsV1"], others)


def _contains(wanted: Any, live: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_contains(value, live.get(name)) for name, value in wanted.items())
    return bool(wanted == live)


def _holds(wanted: Any, live: Any, ours: Fields | None, others: list[Fields]) -> bool:
    if wanted == live:
        return True
    has_parts = any(step != "." for fields in (ours or {}, *others) for step in fields)
    if wanted in ({}, []) and (has_parts or not live):
        return True
    if ours is None:
        return False
    if isinstance(wanted, dict):
        if has_parts:
            present = live if isinstance(live, dict) else {}
            return all(
                _holds(value, present.get(name), ours.get(f"f:{name}"), _below(others, f"f:{name}"))
                for name, value in wanted.items()
            )
        # The map is ours as one value, or it is all that is left after its fields were removed.
        return not isinstance(live, dict) or all(name in live or not value for name, value in wanted.items())
    if isinstance(wanted, list) and has_parts:
        return all(any(_matches(item, live or (), ours, others)) for item in wanted)
    return True


def _matches(item: Any, live: Any, ours: Fields, others: list[Fields]) -> Iterator[bool]:
    """Yield, for each of our items that may be this one, whether it holds."""
    for step, fields in ours.items():
        if step.startswith("v:"):
            yield msgspec.json.decode(step[2:]) == item
        elif step.startswith("k:") and isinstance(item, dict):
            key = msgspec.json.decode(step[2:])
            # A part of the key that the item leaves out, such as a port's protocol, is a default.
            if all(item.get(name, value) == value for name, value in key.items()):
                present = next((its for its in live if key.items() <= its.items()), None)
                yield _holds(item, present, fields, _below(others, step))


def _below(sets: list[Fields], step: str) -> list[Fields]:
    return [fields[step] for fields in sets if step in fields]

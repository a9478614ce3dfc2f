"""How a child says whose it is. Pure. The marks are stored in clusters, so their form must never change."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from watcher.model.events import split_key
from watcher.model.secrets import LAST_APPLIED, VALUE_FIELDS, is_secret, without_values

WATCHER_LABEL = "k8s-watcher/managed-by"
OWNER_ANNOTATION = "k8s-watcher/owner"
DIGEST_ANNOTATION = "k8s-watcher/digest"

Object = dict[str, Any]

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


def owner_name(resource: str, key: str) -> str:
    """Return `websites.example.com/namespace/name`. It has no UID, so that a restored owner still fits."""
    return f"{resource}/{key}"


def split_owner(name: str) -> tuple[str, str] | None:
    """Return the resource and the key, or None for text that `owner_name` did not make."""
    resource, *key = parts = name.split("/")
    is_whole = len(key) in (1, 2) and {"", ".", ".."}.isdisjoint(parts)
    return (resource, "/".join(key)) if is_whole else None


def annotation(obj: Object, name: str) -> str | None:
    value: str | None = (obj["metadata"].get("annotations") or {}).get(name)
    return value


def can_refer(child_key: str, owner_key: str) -> bool:
    """Whether Kubernetes allows the child an owner reference."""
    return split_key(owner_key)[0] in (None, split_key(child_key)[0])


def reference_to(owner: Object) -> Object:
    metadata = owner["metadata"]
    typed = {"apiVersion": owner["apiVersion"], "kind": owner["kind"]}
    return {**typed, "name": metadata["name"], "uid": metadata["uid"], "controller": True}


def digest(obj: Object) -> str:
    """A Secret counts only with its keys, or a guess at a password could be checked against this."""
    covered = [without_values(obj), annotation(obj, LAST_APPLIED) is not None]
    return hashlib.blake2b(msgspec.json.encode(covered, order="sorted"), digest_size=16).hexdigest()


def has_secret_values(live: Object, wanted: Object) -> bool:
    """Whether `live` has all of `wanted` that the digest leaves out."""
    if not is_secret(wanted):
        return True
    return annotation(wanted, LAST_APPLIED) in (None, annotation(live, LAST_APPLIED)) and all(
        (wanted.get(field) or {}).items() <= (live.get(field) or {}).items() for field in VALUE_FIELDS
    )


@dataclass(frozen=True)
class Marks:
    """One watcher's label value and field manager."""

    label: str
    manager: str

    @classmethod
    def of(cls, name: str) -> Self:
        if not _LABEL_VALUE.fullmatch(name):
            readable = re.sub(r"[^-\w.]+", "-", name, flags=re.ASCII)[-50:].strip("-_.")
            name = f"{readable}-{hashlib.blake2b(name.encode(), digest_size=6).hexdigest()}".lstrip("-")
        return cls(name, f"k8s-watcher/{name}")

    def put_on(self, child: Object, owner: str, reference: Object | None) -> None:
        metadata = child["metadata"]
        metadata.setdefault("labels", {})[WATCHER_LABEL] = self.label
        annotations = metadata.setdefault("annotations", {})
        annotations[OWNER_ANNOTATION] = owner
        annotations.pop(DIGEST_ANNOTATION, None)
        if reference:
            others = [ref for ref in metadata.get("ownerReferences", ()) if not _same_name(ref, reference)]
            metadata["ownerReferences"] = [*others, reference]
        annotations[DIGEST_ANNOTATION] = digest(child)

    def entries(self, obj: Object) -> list[Object]:
        """Return our entries in the object's `managedFields`."""
        managed = obj["metadata"].get("managedFields") or ()
        return [entry for entry in managed if entry.get("manager") == self.manager]

    def may_delete(self, child: Object) -> bool:
        """Labels and annotations get copied, as from a Service to its Endpoints. A field manager does not."""
        return self._label_of(child) == self.label and bool(self.entries(child))

    def objection(self, child: Object, owner: str, reference: Object) -> str | None:
        """Return why an object is not this owner's child, or None if it is. One lost mark is only drift."""
        label, named = self._label_of(child), annotation(child, OWNER_ANNOTATION)
        references = child["metadata"].get("ownerReferences") or ()
        controller = next((ref for ref in references if ref.get("controller")), None)
        if label not in (None, self.label):
            return f"belongs to the watcher {label}"
        if named not in (None, owner):
            return f"belongs to {named}"
        if controller and not _same_name(controller, reference):
            return f"is controlled by {controller.get('kind')} {controller.get('name')}"
        if (label or self.entries(child)) and (named or controller):
            return None
        return "was not made by this watcher"

    @staticmethod
    def _label_of(obj: Object) -> str | None:
        label: str | None = (obj["metadata"].get("labels") or {}).get(WATCHER_LABEL)
        return label


def _same_name(one: Object, other: Object) -> bool:
    def identity(reference: Object) -> tuple[object, ...]:
        return (
            reference.get("apiVersion", "").rpartition("/")[0],
            reference.get("kind"),
            reference.get("name"),
        )

    return identity(one) == identity(other)

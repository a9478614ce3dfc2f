"""How a child says whose it is. Pure. The marks are stored in clusters, so their form must never change."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from watcher.model.events import object_key, split_key
from watcher.model.secrets import LAST_APPLIED, VALUE_FIELDS, is_secret, without_values

WATCHER_LABEL = "k8s-watcher/managed-by"
OWNER_ANNOTATION = "k8s-watcher/owner"
DIGEST_ANNOTATION = "k8s-watcher/digest"
CHILD_ANNOTATION = "k8s-watcher/child"
"""The child's own key, which tells a copy from a child that was restored."""
OWNED_ANNOTATION = "k8s-watcher/owned-as"
"""The attribute that applied the child, where a class has several `Owned` of its kind."""
ORPHANED = "orphaned"
"""It stands for the digest after `--cascade=orphan`, so the apply that adopts the child also removes it."""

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


def is_orphaned(child: Object) -> bool:
    return annotation(child, DIGEST_ANNOTATION) == ORPHANED


def copied_from(child: Object) -> str | None:
    """Return the key of the child whose marks this object has, if that is another."""
    original, metadata = annotation(child, CHILD_ANNOTATION), child["metadata"]
    return None if original == object_key(metadata["name"], metadata.get("namespace")) else original


def left_loose(child: Object, live: Object, reference: Object) -> Object | None:
    """If `live` has been cut loose from its owner, return `child` without what would tie it again."""
    metadata = child["metadata"]
    if is_orphaned(live):
        annotations = {**metadata["annotations"], DIGEST_ANNOTATION: ORPHANED}
        return {**child, "metadata": {**metadata, "annotations": annotations}}
    wanted, present = metadata.get("ownerReferences", ()), live["metadata"].get("ownerReferences") or ()
    if reference not in wanted or any(_same_name(ref, reference) for ref in present):
        return None
    return {**child, "metadata": {**metadata, "ownerReferences": [ref for ref in wanted if ref != reference]}}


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

    def put_on(self, child: Object, owner: str, reference: Object | None, owned_as: str | None) -> None:
        metadata = child["metadata"]
        metadata.setdefault("labels", {})[WATCHER_LABEL] = self.label
        annotations = metadata.setdefault("annotations", {})
        annotations[OWNER_ANNOTATION] = owner
        annotations[CHILD_ANNOTATION] = object_key(metadata["name"], metadata.get("namespace"))
        annotations.pop(DIGEST_ANNOTATION, None)
        annotations.pop(OWNED_ANNOTATION, None)
        if owned_as:
            annotations[OWNED_ANNOTATION] = owned_as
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
        return self._label_of(child) == self.label and bool(self.entries(child)) and not copied_from(child)

    def may_be_a_copy(self, child: Object, owner_key: str) -> bool:
        """With neither its own key nor our field manager, only its place speaks for a restored child."""
        is_beside = child["metadata"].get("namespace") in (None, split_key(owner_key)[0])
        return not (is_beside or annotation(child, CHILD_ANNOTATION) or self.entries(child))

    def objection(self, child: Object, owner: str, reference: Object) -> str | None:
        """Return why an object is not this owner's child, or None if it is. One lost mark is only drift."""
        label, named = self._label_of(child), annotation(child, OWNER_ANNOTATION)
        references = child["metadata"].get("ownerReferences") or ()
        controller = next((ref for ref in references if ref.get("controller")), None)
        if label not in (None, self.label):
            return f"belongs to the watcher {label}"
        if named not in (None, owner):
            return f"belongs to {named}"
        if original := copied_from(child):
            return f"is somebody's copy of {original}"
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

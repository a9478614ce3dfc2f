"""Putting our finalizer on an object, and taking it off."""

from watcher.reconciler.children import is_deleting
from watcher.reconciler.runtime import Runtime
from watcher.reconciler.server import Object, key_of
from watcher.reconciler.writes import update


def has_finalizer(obj: Object, finalizer: str | None) -> bool:
    return finalizer in (obj["metadata"].get("finalizers") or ())


def adding(finalizer: str, obj: Object) -> Object | None:
    if has_finalizer(obj, finalizer) or is_deleting(obj):
        return None
    return {"metadata": {"finalizers": [*(obj["metadata"].get("finalizers") or ()), finalizer]}}


def removing(finalizer: str, obj: Object) -> Object | None:
    if not has_finalizer(obj, finalizer):
        return None
    return {"metadata": {"finalizers": [name for name in obj["metadata"]["finalizers"] if name != finalizer]}}


def release(runtime: Runtime, resource: str, obj: Object, finalizer: str) -> None:
    """Take our finalizer off an object that is no longer watched, unless it has come back."""
    settings = runtime.dependencies.spec.settings

    def change(obj: Object) -> Object | None:
        patch, key = removing(finalizer, obj), key_of(obj)
        if patch and runtime.place_of(resource, key) is not None:
            selectors = (settings.label_selector, settings.field_selector)
            return None if runtime.server.find(resource, key, obj["apiVersion"], *selectors) else patch
        return patch

    update(runtime, resource, obj, change)

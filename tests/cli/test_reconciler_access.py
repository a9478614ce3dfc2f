"""The rights that `watcher manifests` derives from a class."""

import functools

import pytest

from watcher import Namespaces, Owned, Reconciler, Related, Watcher
from watcher.cli.reconciler_access import reconciler_grants
from watcher.reconciler.usage import names_used


class Silent(Reconciler):
    kind = "Service"
    namespace = "a"

    def reconcile(self, obj):
        pass


def granted(base=Silent, **members):
    verbs = {}
    for grant in reconciler_grants(None, type("Mine", (base,), members).child_spec()):
        verbs.setdefault(f"{grant.namespace}:{grant.resource}", set()).update(grant.verbs)
    return {where: " ".join(sorted(its)) for where, its in verbs.items()}


READ, WRITE, ALL = "list watch", "create list patch watch", "create delete list patch watch"


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({}, {}),
        ({"x": Related("Secret")}, {"a:secrets": READ}),
        ({"x": Related("Secret", namespace=["b", "c"])}, {"b:secrets": READ, "c:secrets": READ}),
        ({"x": Related("po", namespace=Namespaces(selector="x"))}, {":pods": READ, ":namespaces": READ}),
        ({"x": Related("Node")}, {":nodes": READ}),
        ({"x": Owned("Deployment")}, {"a:deployments": WRITE}),
        ({"x": Owned("Deployment", prune=True)}, {"a:deployments": ALL}),
        ({"x": Owned("Deployment", namespace=None)}, {":deployments": ALL}),
        ({"x": Owned("Pod"), "namespace": None}, {":pods": ALL}),
        ({"x": Owned("Pod"), "namespace": ["a", "b"]}, {"a:pods": ALL, "b:pods": ALL}),
        ({"x": Owned("ClusterRole")}, {":clusterroles": ALL}),
        ({"x": Owned("Pod", namespace="b"), "kind": "Node"}, {"b:pods": WRITE}),
        ({"finalizer": "example.com/x"}, {"a:services": "patch"}),
        ({"reconcile": lambda self, obj: self.set_status(x=1)}, {"a:services/status": "patch"}),
        ({"reconcile": lambda self, obj: self.record("A", "")}, {"a:events": "create patch"}),
        (
            {"reconcile": lambda self, obj: self.record("A", ""), "kind": "Node"},
            {"default:events": "create patch"},
        ),
        (
            {"reconcile": lambda self, obj: self.set_condition("A", True), "kind": ["Pod", "Node"]},
            {"a:pods/status": "patch", ":nodes/status": "patch"},
        ),
        ({"base": Watcher, "kind": "Pod", "x": Related("Node"), "f": lambda s: s.record()}, {":nodes": READ}),
    ],
)
def test_each_right_is_given_only_for_what_needs_it(members, expected):
    assert granted(**members) == expected


def ready(watcher):
    watcher.set_condition("Ready", True)


class Reporter:
    def report(self, watcher):
        ready(watcher)


def decorated(hook):
    return lambda *arguments: hook(*arguments)


STEPS = {"ready": ready}


@pytest.mark.parametrize(
    "hook",
    [
        lambda self, obj: ready(self),
        lambda self, obj: Reporter().report(self),
        lambda self, obj: [(lambda: ready(self))() for _ in obj],
        lambda self, obj: STEPS[obj["step"]](self),
        decorated(ready),
        functools.cache(ready),
        functools.partialmethod(ready),
    ],
)
def test_a_call_is_found_behind_helpers_and_decorators(hook):
    assert names_used(type("Mine", (Silent,), {"step": hook})) & {"set_condition", "record"} == {
        "set_condition"
    }


def test_a_call_is_found_in_a_module_beside_the_class(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("def a(w): w.record()\ndef b(w): w.set_status()")
    (tmp_path / "asks_beside.py").write_text("import beside\nclass Mine:\n  def f(self): beside.a(self)")
    monkeypatch.syspath_prepend(tmp_path)
    assert names_used(__import__("asks_beside").Mine) & {"record", "set_status"} == {"record"}

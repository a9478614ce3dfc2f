"""What a narrower scope drops leaves it, also if the start has to list again."""

import pytest

from tests.support.api import unique
from tests.support.recorder import Record, Recorder
from tests.support.waiting import wait_for
from watcher import Reconciler


@pytest.fixture
def team(api):
    team = unique("team")
    api.create_configmap(api.create_namespace(f"{team}-a"), "stays", labels={"keep": "yes"})
    api.create_configmap(api.create_namespace(f"{team}-b"), "dropped")
    return team


@pytest.fixture
def options(cluster, team, tmp_path):
    return {"cluster": cluster, "namespace": f"{team}-*", "journal": tmp_path / "db", "adopt_journal": True}


@pytest.mark.parametrize("narrower", ["namespace", "label_selector"])
def test_live_object_leaves_and_is_not_taken_for_deleted(team, options, expire_history, narrower):
    Recorder.start_link(Record(), **options).stop()
    expire_history()
    options[narrower] = f"{team}-a*" if narrower == "namespace" else "keep"
    with Recorder.start_link(record := Record(), **options):
        assert record.wait_for(1) == [("deleted", "dropped", "scope")]


@pytest.mark.parametrize("narrower", ["{}-a*", "{}-a", "another kind"])
def test_reconciler_is_not_given_what_it_has_dropped(api, team, options, narrower):
    names = []

    class Noting(Reconciler):
        kind = "ConfigMap"

        def reconcile(self, obj):
            names.append(obj["metadata"]["name"])

    with Noting.start_link(**options):
        wait_for(lambda: len(names) == 2)
    names.clear()
    api.create_pod(f"{team}-a", "stays")
    options |= {"kind": "Pod"} if narrower == "another kind" else {"namespace": narrower.format(team)}
    with Noting.start_link(**options) as ref:
        wait_for(lambda: ref.status.synced and (ref.status.objects, ref.status.pending) == (1, 0))
    assert set(names) == {"stays"}

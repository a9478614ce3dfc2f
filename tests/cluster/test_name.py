"""What a cluster, and a watcher of one of several clusters, is called."""

import pytest

from watcher import Cluster, Watcher
from watcher.cluster.client import sibling


@pytest.mark.parametrize("context", [None, "prod"])
def test_cluster_is_named_after_the_context_that_was_asked_for_and_reads_no_file(tmp_path, context):
    cluster = Cluster(tmp_path / "missing", context)

    assert cluster.name == sibling(cluster).name == context


@pytest.mark.parametrize(
    ("name", "context", "base"),
    [
        ("feed@prod", "prod", "feed"),
        ("feed@admin@prod", "admin@prod", "feed"),
        ("feed", "prod", "feed"),
        ("feed@home", "prod", "feed@home"),
        ("feed@prod", None, "feed@prod"),
    ],
)
def test_base_name_lacks_only_the_watchers_own_context(name, context, base):
    assert Watcher.child_spec(kind="Pod", name=name, cluster=Cluster(context=context))._base_name == base

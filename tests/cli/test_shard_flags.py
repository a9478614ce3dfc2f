"""`--shards` where it cannot work. No server is needed, since none is asked."""

import pytest

from tests.support.recorder import Recorder
from tests.support.service import REPORTER, refusal
from watcher import Cluster, ConfigError, Lease, Supervisor


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["run", REPORTER], "Add --lease NAME"),
        (["run", REPORTER, "--lease=w", "--journal=state.db"], "Pass --journal postgresql://"),
        (["serve", "--router=http://127.0.0.1:1", "--lease=w"], "Pass --journal postgresql://"),
    ],
)
def test_shards_without_a_lease_or_postgres_are_refused(python, tmp_path, words, cure):
    words = [word.replace("state.db", str(tmp_path / "state.db")) for word in words]
    assert cure in refusal(python("-m", "watcher", *words, "--shards=4", "--server=http://127.0.0.1:1"))
    assert list(tmp_path.iterdir()) == []


def test_a_child_that_is_added_later_needs_postgres_too():
    spec = Recorder.child_spec(cluster=Cluster(server="http://127.0.0.1:1"))
    with pytest.raises(ConfigError, match="has no journal"):
        Supervisor(lease=Lease("w", shards=4)).start_child(spec)

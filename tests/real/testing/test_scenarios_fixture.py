"""The opt-in pytest fixture, in a project of a user's own."""

USER_TEST = """
from watcher import connect

def test_namespaces_are_seen(local_cluster):
    with connect("ns", cluster=local_cluster, existing=True) as events:
        assert next(events).type == "created"
"""


def test_fixture_gives_a_real_cluster_only_to_a_project_that_asks_for_it(
    python, tmp_path, control_plane_programs
):
    (tmp_path / "test_mine.py").write_text(USER_TEST)
    without = python("-m", "pytest", "-q", cwd=tmp_path)
    assert without.wait() == 1
    assert "fixture 'local_cluster' not found" in without.output
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["watcher.testing.pytest_plugin"]\n')
    # The plugin of an older anyio has warnings of its own.
    assert python("-m", "pytest", "-q", "-W", "error", "-p", "no:anyio", cwd=tmp_path).wait(timeout=120) == 0

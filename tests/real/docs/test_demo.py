"""`make demo`."""

import re

from tests.support.environment import ROOT
from tests.support.kubeconfig import write_kubeconfig


def drawn(picture):
    """Without the ports and times, which differ in each run."""
    return re.sub(r"127\.0\.0\.1:\d+|\d\d:\d\d:\d\d", "", picture.read_text(encoding="utf-8"))


def test_demo_passes_prints_what_its_picture_shows_and_ignores_the_users_settings(
    control_plane_programs, python, receiver, home, tmp_path
):
    (home / ".kube").mkdir()
    own = write_kubeconfig(home / ".kube/config", receiver.url, None, {"token": "the user's"})
    settings = {
        "KUBECONFIG": own,
        "WATCHER_SERVER": receiver.url,
        "WATCHER_JOURNAL": home / "journal",
        "WATCHER_SET_KIND": "Node",
        "FISSION_DEFAULT_NAMESPACE": "elsewhere",
        "HTTPS_PROXY": receiver.url,
    }
    before = set(home.rglob("*"))
    demo = python("-m", "tests.demo", "--svg", tmp_path / "demo.svg", env=settings)
    assert demo.wait(150) == 0

    assert re.findall(r"^  (created|modified|deleted) (\w+)$", demo.output.partition("kill -9")[2], re.M) == [
        ("modified", "web"),
        ("modified", "db"),
        ("deleted", "db"),
        ("created", "api"),
    ]
    assert drawn(tmp_path / "demo.svg") == drawn(ROOT / "docs" / "demo.svg"), (
        'draw it again: make demo ARGS="--svg docs/demo.svg"'
    )
    assert (demo.stderr, receiver.connections, set(home.rglob("*"))) == ([], 0, before)


def test_demo_fails_when_the_watcher_misses_changes(control_plane_programs, python):
    demo = python("-m", "tests.demo", "--no-journal")
    assert demo.wait(150) == 1
    assert "should have printed 'modified web'" in demo.stderr[-1]
    assert "OK" not in demo.output

"""`make demo`."""

import re

from tests.support.kubeconfig import write_kubeconfig


def test_demo_shows_each_event_and_the_call_and_ignores_the_users_settings(
    control_plane_programs, python, receiver, home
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
    demo = python("-m", "tests.demo", env=settings)
    assert demo.wait(150) == 0

    assert re.findall(r"logger \| (\w+) +default/web  Pending", demo.output) == [
        "created",
        "modified",
        "modified",
        "deleted",
    ]
    assert (
        "$ watcher watch create --name podwatch --function pod-logger --type pod --ns default" in demo.stdout
    )
    assert re.findall(r"echo \| (POST .*)", demo.output) == [
        "POST /fission-function/pod-logger  ADDED  Pod default/api",
        "POST /fission-function/pod-logger  MODIFIED  Pod default/api",
    ]
    assert (demo.stderr, receiver.connections, set(home.rglob("*"))) == ([], 0, before)

"""With no flag, `watcher run` and `watcher serve` keep a journal for each cluster, name and scope."""

import json
import re
import stat
import threading
from contextlib import closing

import pytest
import yaml

from tests.support.api import Api
from tests.support.journals import Place, rows
from tests.support.kubeconfig import write_kubeconfig
from tests.support.proxy import Proxy
from tests.support.rules import write_rules
from tests.support.scribe import told
from tests.support.waiting import wait_for
from watcher.testing import local_cluster
from watcher.triggers.definition import crd

SCRIBE = "tests.support.scribe"


@pytest.fixture
def state(home):
    return home / ".local/state/k8s-watcher"


@pytest.fixture
def watcher(python, cluster):
    """Starts the command, on the shared cluster unless `on` is another's kubeconfig."""
    return lambda *words, on=None: python(
        "-m", "watcher", *words, env={"KUBECONFIG": on or cluster.kubeconfig}
    )


@pytest.fixture
def scribe(watcher, namespace):
    def start(*flags, on=None):
        process = watcher("run", SCRIBE, "-n", namespace, *flags, on=on)
        process.start_line = json.loads(process.wait_for_stderr('"event": "watching"')[0])
        return process

    return start


@pytest.fixture(scope="module")
def other_cluster(control_plane_programs):
    with local_cluster() as started, closing(Api(started)) as api:
        yield started, api


def refusal(process):
    assert process.wait() == 2
    return process.output


def as_json(watcher, *words):
    process = watcher(*words, "-o", "json")
    assert process.wait() == 0, process
    return json.loads("\n".join(process.stdout))


def numbers_in(texts):
    return {int(number) for text in texts for number in re.findall(r"change-(\d+)-", text)}


@pytest.mark.parametrize("sort", ["class", "audit_log", "function_invoker", "rules", "serve", "manifests"])
def test_nothing_is_lost_across_kills_under_writes(sort, watcher, api, namespace, receiver, tmp_path):
    audit, processes = tmp_path / "audit.jsonl", []
    words, ready = ["run", SCRIBE, "-n", namespace, "--set=delay=0.02"], '"event": "watching"'
    if sort == "audit_log":
        words = ["run", "handlers.audit_log", "--kind=cm", "-n", namespace, f"--set=file={audit}"]
    elif sort == "function_invoker":
        words = [
            "run",
            "handlers.function_invoker",
            "--kind=cm",
            "-n",
            namespace,
            f"--set=url={receiver.url}",
        ]
    elif sort == "rules":
        pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")
        rule = {"name": "edit", "kind": "ConfigMap", "events": ["modified"], "message": "${object.data.n}"}
        words = ["run", write_rules(tmp_path, [rule | {"to": ["ops"]}], ops={"webhook": receiver.url})]
        words += ["-n", namespace]
    elif sort == "serve":
        api.exists(crd()) or api.create(crd())
        spec = {"type": "configmap", "namespace": namespace, "functionref": {"type": "name", "name": "f"}}
        trigger = {"apiVersion": "fission.io/v1", "kind": "KubernetesWatchTrigger", "spec": spec}
        api.create(trigger | {"metadata": {"name": "t", "namespace": namespace}})
        words = ["serve", "--router", receiver.url, "-n", namespace, "--allow-type=configmap"]
        ready = '"watcher": "trigger/.*"event": "watching"'
    elif sort == "manifests":
        printed = watcher("manifests", *words[1:], "--image=example")
        assert printed.wait() == 0
        deployment = list(yaml.safe_load_all("\n".join(printed.stdout)))[-1]["spec"]
        (container,) = deployment["template"]["spec"]["containers"]
        assert deployment["strategy"] == {"type": "Recreate"}
        volume = container["volumeMounts"][-1]["mountPath"]
        words = [w.replace(volume, str(tmp_path)).replace(":8080", "127.0.0.1:0") for w in container["args"]]

    def delivered():
        texts = [line for process in processes for line in process.stdout]
        texts += [request.body.decode() for request in receiver.requests]
        # Only new values count, or a later event's `old` would stand in for one that was lost.
        texts = [re.sub(r'"old": ?"[^"]*"', "", text) for text in (*texts, audit.read_text())]
        return numbers_in(texts)

    def start():
        processes.append(watcher(*words))
        processes[-1].wait_for_stderr(ready)

    audit.touch()
    objects, written, enough = (
        [api.create_configmap(namespace, name) for name in "abc"],
        set(),
        threading.Event(),
    )

    def write():
        while not enough.wait(0.015) and len(written) < 2000:
            api.patch(objects[len(written) % 3], {"data": {"n": f"change-{len(written)}-"}})
            written.add(len(written))

    start()
    (writer := threading.Thread(target=write, name="writer")).start()
    try:
        for _ in range(2):
            enough_seen = len(delivered()) + 5
            wait_for(lambda count=enough_seen: len(delivered()) > count)
            # A rollout ends the old Pod with SIGTERM, and starts the new one after it.
            processes[-1].stop() if sort == "manifests" else processes[-1].kill()
            start()
    finally:
        enough.set()
        writer.join()
    wait_for(lambda: delivered() == written, lambda: sorted(written - delivered()))


def test_start_says_where_the_private_journal_is_and_whether_it_resumed(scribe, watcher, state, cluster):
    first = scribe("--kind=cm")
    assert first.stop() == 0
    second = scribe("--kind=ConfigMap")
    (path,) = state.glob("*.db")
    assert [(each.start_line["journal"], each.start_line["resumed"]) for each in (first, second)] == [
        (str(path), False),
        (str(path), True),
    ]
    assert {stat.S_IMODE(each.stat().st_mode) for each in state.iterdir()} == {0o600}
    (status,) = as_json(watcher, "journal", "status")
    assert (status["journal"], status["server"], status["running"]) == (str(path), cluster.url, True)
    assert status["last_used"] > "2020"


@pytest.mark.parametrize(
    "target",
    [
        "handlers.pod_logger",
        "handlers.change_log --kind=cm",
        "handlers.replicator",
        f"{SCRIBE} --journal=:memory:",
    ],
)
def test_viewers_reconcilers_and_memory_write_no_file(target, watcher, namespace, state):
    (line, *_) = watcher("run", *target.split(), "-n", namespace).wait_for_stderr('"event": "watching"')
    assert (json.loads(line)["journal"], state.exists()) == (":memory:", False)


def test_two_selectors_do_not_disturb_each_other_at_once_or_in_turn(scribe, watcher, api, namespace, state):
    made = [api.label(api.create_configmap(namespace, name), team=name) for name in "ab"]
    runs = [scribe("-l", f"team={name}") for name in "ab"]
    assert [run.stop() for run in runs] == [0, 0]
    for obj in made:
        api.patch(obj, {"data": {"n": "1"}})
    for name in "ab":
        runs.append(run := scribe("-l", f"team={name}"))
        assert told(run, "type", "name", count=1) == [("modified", name)]
        assert run.stop() == 0
    assert sum(len(run.stdout) for run in runs) == 2

    assert "concerns 2 journals, so nothing was done" in refusal(watcher("journal", "reset", "scribe"))
    assert watcher("journal", "reset", "scribe", "--journal", runs[0].start_line["journal"]).wait() == 0
    assert [each["label_selector"] for each in as_json(watcher, "journal", "status")] == ["team=b"]
    assert len(list(state.glob("*.db"))) == 1


@pytest.fixture
def namesakes(cluster, api, other_cluster, namespace, tmp_path):
    """Two clusters behind one address. It yields each one's client, and a function that switches to it."""
    other_cluster[1].create_namespace(namespace)
    with Proxy(int(cluster.url.rpartition(":")[2])) as proxy:

        def side(target, client):
            def switch(token=target.token):
                proxy.lead_to(int(target.url.rpartition(":")[2]))
                url = f"https://127.0.0.1:{proxy.port}"
                return write_kubeconfig(tmp_path / "kubeconfig", url, target.ca_file, {"token": token})

            return client, switch

        yield side(cluster, api), side(*other_cluster)


def test_two_clusters_at_one_address_each_have_their_own_journal(scribe, namesakes, namespace):
    made = []
    for number, (api, switch) in enumerate(namesakes):
        made.append(api.create_configmap(namespace, f"on-{number}"))
        run = scribe(on=switch())
        assert (run.start_line["resumed"], run.stop(), run.stdout) == (False, 0, [])
    for obj, (api, switch) in zip(made, namesakes, strict=True):
        api.patch(obj, {"data": {"n": "1"}})
        run = scribe(on=switch())
        assert told(run, "type", "name", count=1) == [("modified", obj["metadata"]["name"])]
        assert (run.stop(), len(run.stdout)) == (0, 1)


def test_named_journal_refuses_a_namesake_even_with_the_least_rights(
    scribe, watcher, namesakes, namespace, postgres
):
    rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}]
    tokens = [api.create_account(namespace, rules).token for api, _ in namesakes]
    assert scribe("--journal", postgres.url, on=namesakes[0][1](tokens[0])).stop() == 0
    before = rows(Place(postgres.url))
    second = watcher("run", SCRIBE, "-n", namespace, "--journal", postgres.url, on=namesakes[1][1](tokens[1]))
    assert "written for another cluster at the address" in refusal(second)
    assert rows(Place(postgres.url)) == before
    assert scribe("--journal", postgres.url, on=namesakes[0][1]()).start_line["resumed"]


def test_fresh_start_that_would_leave_events_behind_is_refused_until_one_cure(
    scribe, watcher, api, namespace
):
    first = scribe()
    api.create_configmap(namespace, "a", {"do": "hold"})
    told(first, "name", count=1)
    assert scribe("-l", "beside=it").stop() == 0
    first.kill()

    error = refusal(watcher("run", SCRIBE, "-n", namespace, "-l", "!other"))
    for part in (
        "1 unfinished events",
        "label_selector (none), not !other",
        "adopt_journal",
        "reset",
        ":memory:",
    ):
        assert part in error
    assert [each["name"] for each in as_json(watcher, "pending", "list")] == ["a"]

    heir = scribe("-l", "!other", "--set=adopt_journal=true", "--set=obedient=false")
    assert told(heir, "type", "name", count=1) == [("created", "a")]
    assert heir.stop() == 0
    assert scribe("-l", "!other").start_line["journal"] == first.start_line["journal"]
    assert scribe().start_line["journal"] != first.start_line["journal"]


def test_named_journal_goes_back_to_the_scope_before_with_no_option(scribe, watcher, namespace, tmp_path):
    journal = f"--journal={tmp_path / 'j.db'}"
    assert scribe(journal, "-l", "v=1").stop() == 0
    assert scribe(journal, "-l", "v=2", "--set=adopt_journal=true").stop() == 0
    assert scribe(journal, "-l", "v=2", "--set=adopt_journal=true").stop() == 0
    assert "was written for label_selector" in refusal(
        watcher("run", SCRIBE, "-n", namespace, journal, "-l", "v=3")
    )
    assert scribe(journal, "-l", "v=1").start_line["resumed"]


def test_existing_on_a_resumed_journal_names_the_command_that_delivers_everything_again(
    scribe, watcher, api, namespace
):
    api.create_configmap(namespace, "a")
    assert scribe().stop() == 0
    resumed = scribe("--existing")
    advice = json.loads(resumed.wait_for_stderr("`existing` applies only to a first start")[0])
    assert (advice["level"], resumed.stop(), resumed.stdout) == ("warning", 0, [])
    assert watcher(*advice["command"].split()[1:]).wait() == 0
    assert told(scribe("--existing"), "type", "name", count=1) == [("created", "a")]


def test_resource_version_begins_there_even_if_the_watcher_has_a_journal(scribe, api, namespace):
    version = api.create_configmap(namespace, "before")["metadata"]["resourceVersion"]
    api.create_configmap(namespace, "after")
    assert scribe().stop() == 0
    assert told(scribe("--resource-version", version), "name", count=1) == [("after",)]


@pytest.mark.parametrize(
    "words", [("run", SCRIBE), ("serve", "--router=http://127.0.0.1:1")], ids=["run", "serve"]
)
def test_start_that_could_lose_changes_is_refused_with_the_cures(words, watcher, api, namespace, state):
    api.exists(crd()) or api.create(crd())
    words = (*words, "-n", namespace)
    assert re.search(
        "must share a journal(?s:.*)postgresql://.*:memory:", refusal(watcher(*words, "--lease=one"))
    )
    assert not state.exists()

    state.parent.mkdir(parents=True)
    state.write_text("in the way")
    assert re.search("cannot keep a journal in (?s:.*)XDG_STATE_HOME.*:memory:", refusal(watcher(*words)))
    state.unlink()

    first = watcher(*words)
    first.wait_for_stderr('"event": "watching"')
    assert re.search("in use by another watcher(?s:.*):memory:", refusal(watcher(*words)))
    assert first.running

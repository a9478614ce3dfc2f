"""With no flag, `watcher run` and `watcher serve` keep a journal for each cluster, name and scope."""

import json
import re
import stat
import threading
from contextlib import closing

import pytest
import yaml

from tests.support.api import Api
from tests.support.journals import Place, new_key, rows
from tests.support.kubeconfig import write_kubeconfig
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver
from tests.support.rules import heard, write_rules
from tests.support.scribe import told
from tests.support.waiting import wait_for
from watcher.testing import local_cluster
from watcher.triggers.definition import crd

SCRIBE = "tests.support.scribe"
TRIGGER_IS_WATCHING = '"watcher": "trigger/.*"event": "watching"'


@pytest.fixture
def state(home):
    return home / ".local/state/k8s-watcher"


@pytest.fixture
def watcher(python, cluster):
    """Starts the command, on the shared cluster unless `on` is another's kubeconfig."""
    return lambda *words, on=None, **variables: python(
        "-m", "watcher", *words, env={"KUBECONFIG": on or cluster.kubeconfig, **variables}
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


def logged(process, event):
    return json.loads(process.wait_for_stderr(f'"event": "[^"]*{event}')[0])


def create_trigger(api, namespace, kind="configmap"):
    api.exists(crd()) or api.create(crd())
    spec = {"type": kind, "namespace": namespace, "functionref": {"type": "name", "name": "f"}}
    trigger = {"apiVersion": "fission.io/v1", "kind": "KubernetesWatchTrigger", "spec": spec}
    api.create(trigger | {"metadata": {"name": "t", "namespace": namespace}})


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
        create_trigger(api, namespace)
        words = ["serve", "--router", receiver.url, "-n", namespace, "--allow-type=configmap"]
        ready = TRIGGER_IS_WATCHING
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


@pytest.mark.parametrize("sort", ["rules", "class", "function_invoker", "serve"])
def test_trial_with_another_file_or_destination_takes_none_of_the_real_events(
    sort, watcher, api, namespace, receiver, tmp_path, state
):
    def words(folder, url):
        (directory := tmp_path / folder).mkdir(exist_ok=True)
        if sort == "rules":
            pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")
            rule = {"name": "new", "kind": "ConfigMap", "events": ["created"], "to": ["ops"]}
            return ["run", write_rules(directory, [rule], ops={"webhook": url})]
        if sort == "class":
            (directory / "hello.py").write_text(HELLO.format(url=url))
            return ["run", directory / "hello.py"]
        if sort == "serve":
            return ["serve", "--router", url, "--allow-type=configmap"]
        return ["run", "handlers.function_invoker", "--kind=cm", f"--set=url={url}/hook-password"]

    def start(folder, url):
        process = watcher(*words(folder, url), "-n", namespace)
        process.wait_for_stderr(TRIGGER_IS_WATCHING if sort == "serve" else '"event": "watching"')
        return process

    if sort == "serve":
        create_trigger(api, namespace)
    assert start("prod", receiver.url).stop() == 0
    api.create_configmap(namespace, "while-down")
    with Receiver() as other:
        trial = start("try", other.url)
        assert re.match("source|destination", logged(trial, "starting afresh, beside")["written_for"])
        assert trial.stop() == 0
    start("prod", receiver.url)
    wait_for(lambda: any(b"while-down" in request.body for request in receiver.requests))
    assert not any(b"hook-password" in file.read_bytes() for file in state.iterdir())


HELLO = """
import httpx
from watcher import Watcher

class Hello(Watcher):
    kind = "ConfigMap"

    def handle_event(self, event_type, obj, state):
        httpx.post("{url}", json=obj)
"""


def test_rules_file_keeps_its_journal_in_a_volume_and_is_refused_once_moved_with_a_backlog(
    watcher, api, namespace, receiver, tmp_path
):
    pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")
    rule = {"name": "new", "kind": "cm", "events": ["created"], "message": "unsent", "to": ["ops"]}
    volume, receiver.default = tmp_path / "volume", 503
    (volume / "..1/team").mkdir(parents=True)
    write_rules(volume / "..1/team", [rule], ops={"webhook": receiver.url})
    (volume / "..data").symlink_to("..1")
    (volume / "team").symlink_to("..data/team")
    first = watcher("run", volume / "team/rules.yaml", "-n", namespace)
    logged(first, "watching")
    api.create_configmap(namespace, "a")
    receiver.wait_for(1)
    first.kill()

    (volume / "..1").rename(volume / "..2")
    (volume / "..data").unlink()
    (volume / "..data").symlink_to("..2")
    second = watcher("run", volume / "team/rules.yaml", "-n", namespace)
    assert logged(second, "watching")["resumed"]
    second.kill()

    moved = ("run", (volume / "team/rules.yaml").rename(tmp_path / "rules.yaml"), "-n", namespace)
    assert f"written for source {volume / 'team'}, not {tmp_path}" in refusal(watcher(*moved))
    receiver.default = 200
    receiver.requests.clear()
    assert logged(watcher(*moved, "--set=adopt_journal=true"), "watching")["resumed"]
    wait_for(lambda: heard(receiver) == ["unsent"])


def test_another_spelling_address_and_context_resume(scribe, api, cluster, namespace, tmp_path, state):
    def kubeconfig(url, context):
        path = write_kubeconfig(tmp_path / "kubeconfig", url, cluster.ca_file, {"token": cluster.token})
        contexts = [{"name": context, "context": {"cluster": "test", "user": "test"}}]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"contexts": contexts}))
        return path

    obj = api.label(api.create_configmap(namespace, "a"), x="1", y="2")
    assert scribe("-l", "x=1,y=2", "--all-contexts", on=kubeconfig(cluster.url, "old")).stop() == 0
    api.patch(obj, {"data": {"n": "1"}})
    with Proxy(int(cluster.url.rpartition(":")[2])) as proxy:
        url = f"https://127.0.0.1:{proxy.port}"
        run = scribe("-l", "y==2, x=1", "--all-contexts", on=kubeconfig(url, "new"))
        assert told(run, "type", "n", count=1) == [("modified", "1")]
    assert len(list(state.glob("*.db"))) == 1


def test_only_a_flag_adopts_a_default_journal_and_it_never_guesses(watcher, namespace, tmp_path):
    file = tmp_path / "hello.py"
    file.write_text(f"{HELLO}\n    adopt_journal = True\n")
    words = ("run", file, "-n", namespace)
    for flags in ((), ("-l", "debug=me")):
        run = watcher(*words, *flags)
        assert (logged(run, "watching")["resumed"], run.stop()) == (False, 0)
    error = refusal(watcher(*words, "-l", "third", WATCHER_SET_ADOPT_JOURNAL="true"))
    assert re.search(r"2 stopped journals.*\n  --journal .*debug=me.*\n  --journal .*\(none\)", error)


def test_failed_start_is_no_match_and_a_backlog_beside_a_resumed_journal_is_named(
    scribe, watcher, api, namespace, state
):
    assert scribe("-l", "resumes").stop() == 0
    first, powerless = scribe(), api.create_account(namespace, []).kubeconfig
    refusal(watcher("run", SCRIBE, "-n", namespace, "-l", "!x", on=powerless))
    api.create_configmap(namespace, "a", {"do": "hold"})
    told(first, "name", count=1)
    first.kill()

    resumed = scribe("-l", "resumes", "--set=adopt_journal=true")
    warning = logged(resumed, "adopt_journal takes nothing over")
    assert (warning["journal"], warning["pending"]) == (first.start_line["journal"], 1)
    heir = scribe("-l", "!x", "--set=adopt_journal=true", "--set=obedient=false")
    assert told(heir, "name", count=1) == [("a",)]
    assert logged(heir, "taking over")["written_for"] == "label_selector (none), not !x"
    assert len(list(state.glob("*.db"))) == 2


def test_serve_names_the_backlog_that_a_narrower_scope_leaves(watcher, api, namespace, receiver):
    create_trigger(api, namespace)
    words, receiver.default = ("serve", "--router", receiver.url, "--allow-type=configmap"), 503
    first = watcher(*words, "-n", namespace)
    first.wait_for_stderr(TRIGGER_IS_WATCHING)
    api.create_configmap(namespace, "a")
    receiver.wait_for(1)
    first.kill()
    narrower = watcher(*words, "-n", api.create_namespace(), "--set=adopt_journal=true")
    assert logged(narrower, "a trigger outside these namespaces")["pending"] == 1


def test_serve_is_refused_with_a_wrong_key(watcher, api, namespace, receiver):
    create_trigger(api, namespace, "secret")
    api.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db", "namespace": namespace}})
    words = ("serve", "--router", receiver.url, "--allow-type=secret", "-n", namespace)
    first = watcher(*words, WATCHER_JOURNAL_KEY=new_key())
    first.wait_for_stderr(TRIGGER_IS_WATCHING)
    assert first.stop() == 0
    assert "sealed with another key" in refusal(watcher(*words, WATCHER_JOURNAL_KEY=new_key()))

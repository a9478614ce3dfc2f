"""`watcher install` and `watcher watch`, and the starts that `watcher serve` refuses."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from tests.support.process import Process
from tests.support.triggers import Triggers, fissions_crd, trigger
from tests.support.waiting import wait_for
from watcher.triggers.definition import crd, policy


@pytest.fixture
def run(cluster, python):
    """Runs a command, checks its exit status, and returns what it printed."""

    def run(line, status=0, kubeconfig=cluster.kubeconfig):
        process = python("-m", "watcher", *shlex.split(line), env={"KUBECONFIG": kubeconfig})
        assert process.wait() == status
        assert "Traceback" not in process.output
        return process.output

    return run


@pytest.fixture
def triggers(cluster, api, receiver, python):
    return Triggers(cluster, api, receiver, python)


@pytest.fixture
def has_policies(api):
    return int(api.request("GET", "/version")["minor"]) >= 30


@pytest.fixture
def admits(api, namespace, has_policies):
    """Tells whether the server takes a trigger with this `spec.namespace`. Undoes `watcher install`."""

    def admits(watched):
        obj = trigger(namespace, "probe", namespace=watched)
        headers = {"Content-Type": "application/apply-patch+yaml"}
        reply = api.http.patch(f"{api.path(obj)}?fieldManager=test&dryRun=All", json=obj, headers=headers)
        assert reply.is_success or "must be empty or the trigger's own namespace" in reply.text
        return reply.is_success

    yield admits
    for obj in filter(api.exists, policy() if has_policies else ()):
        api.delete(obj)
    if api.exists(crd()):
        wait_for(lambda: admits("kube-system"), "the policy to go")
        api.delete(crd())


def test_install_adds_the_crd_and_a_policy_and_the_documented_command_then_works(
    cluster, api, namespace, receiver, python, run, admits, has_policies
):
    printed = run("install --dry-run", kubeconfig="/nonexistent")
    assert list(yaml.safe_load_all(printed)) == [crd(), *policy()]
    assert not api.exists(crd())

    installed = run("install")
    assert installed.splitlines()[0].endswith(": created")
    assert ("needs Kubernetes 1.30" not in installed) == has_policies
    created = run("watch create --name podwatch --function pod-logger --type pod --ns default")
    assert created == "trigger 'podwatch' created"
    if has_policies:
        wait_for(lambda: not admits("kube-system"), "the policy to be in force")
    assert [admits(watched) for watched in (namespace, "", None)] == [True] * 3

    python("-m", "watcher", "serve", "--router", receiver.url, env={"KUBECONFIG": cluster.kubeconfig})
    assert run("watch wait --name podwatch --for condition=Ready") == "trigger 'podwatch' condition met"
    api.create_pod("default", "web")
    assert receiver.wait_for(1)[0].path == "/fission-function/pod-logger"

    command = [
        cluster.program("kubectl"),
        "--kubeconfig",
        cluster.kubeconfig,
        "get",
        "kuberneteswatchtriggers",
    ]
    with Process(command) as kubectl:
        assert kubectl.wait() == 0
    assert [line.split()[:5] for line in kubectl.stdout] == [
        ["NAME", "TYPE", "FUNCTION", "READY", "DELIVERING"],
        ["podwatch", "pod", "pod-logger", "True", "True"],
    ]


@pytest.mark.parametrize("definition", [crd, fissions_crd])
def test_install_leaves_a_crd_that_exists_and_an_older_trigger_can_still_be_labelled(
    cluster, api, receiver, python, run, admits, has_policies, definition
):
    triggers = Triggers(cluster, api, receiver, python, definition())
    before, older = api.get(triggers.definition), triggers.create("older", namespace="kube-system")
    for _ in range(2):
        assert "exists, and is left as it is" in run("install")
    assert api.get(triggers.definition) == before
    if not has_policies:
        return
    wait_for(lambda: not admits("kube-system"), "the policy to be in force")
    api.label(older, team="a")
    with pytest.raises(AssertionError, match="must be empty or"):
        api.patch(older, {"spec": {"type": "Job"}})


def test_create_list_and_delete(triggers, api, run):
    home, other = triggers.namespace, api.create_namespace()
    api.set_status(
        triggers.create("elsewhere", other),
        conditions=[{"type": "Ready", "status": "False", "message": "why"}],
    )
    create = f"watch create --name jobs --function notify --type job --ns {home} --labels a=b,c=d"
    wanted = trigger(
        home,
        "jobs",
        type="job",
        labelselector={"a": "b", "c": "d"},
        functionref={"type": "name", "name": "notify"},
    )
    assert yaml.safe_load(run(f"{create} --dry")) == wanted
    assert not api.exists(wanted)
    run(create)
    assert "already exists" in run(create, 2)

    assert [line.split() for line in run(f"watch list --ns {home}").splitlines()] == [
        ["NAME", "NAMESPACE", "OBJTYPE", "LABELS", "FUNCTION_NAME", "READY"],
        ["jobs", home, "job", "a=b,c=d", "notify", "<none>"],
    ]
    rows = [line.split() for line in run("watch list -A -o wide").splitlines()]
    assert ["elsewhere", other, "Pod", "<none>", "elsewhere", "False", "<none>", "why"] in rows
    assert [each["spec"] for each in json.loads(run(f"watch list -n {home} -o json"))] == [wanted["spec"]]

    delete = f"watch delete --name jobs --ns {home}"
    assert run(delete) == "trigger 'jobs' deleted"
    assert "there is no trigger 'jobs'" in run(delete, 2)
    assert run(f"{delete} --ignorenotfound") == ""


def test_fissions_flags_work_and_its_crd_is_named_when_it_refuses_a_type(cluster, api, receiver, python, run):
    triggers = Triggers(cluster, api, receiver, python, fissions_crd())
    created, home = triggers.create("f"), triggers.namespace
    context = yaml.safe_load(Path(cluster.kubeconfig).read_text())["current-context"]
    assert "absent" in run(f"watch delete --name f -n {home} --kube-context absent", 2)
    run(f"watch delete --name f -n {home} --function f --kube-context {context} -v 2")
    assert not api.exists(created)
    assert "the cluster has Fission's CRD" in run(f"watch create --function f --type secret -n {home}", 2)


def test_wait_heeds_only_a_condition_of_the_present_spec(triggers, api, run):
    created, wait = triggers.create("f"), f"watch wait --name f --ns {triggers.namespace}"
    api.set_status(created, conditions=[{"type": "Ready", "status": "False", "message": "\x1b]0;title\x07"}])
    assert ".  ]0;title" in run(f"{wait} --timeout 0", 1)
    api.set_status(created, conditions=[{"type": "Ready", "status": "True", "observedGeneration": 1}])
    api.patch(created, {"spec": {"type": "Node"}})
    assert "Does `watcher serve` run" in run(f"{wait} --timeout 100ms", 1)
    triggers.serve()
    run(f"{wait} --for condition=ready=false")
    assert "'Node' is not allowed" in run(f"{wait} --timeout 0", 1)
    api.delete(created)
    assert "there is no trigger 'f'" in run(wait, 2)


def test_commands_name_the_cure_when_the_crd_is_missing(api, receiver, run):
    wait_for(lambda: "fission.io" not in api.http.get("/apis").text)
    for line in ("watch list", f"serve --router {receiver.url}"):
        assert "Run `watcher install`." in run(line, 2)


def test_commands_name_the_cure_when_they_are_refused(triggers, api, receiver, run):
    nobody = api.create_account(triggers.namespace, []).kubeconfig
    assert 'resources ["customresourcedefinitions"], verbs ["create"]' in run("install", 2, nobody)
    assert 'resources ["kuberneteswatchtriggers"], verbs ["list"]' in run("watch list", 2, nobody)
    assert "401" in run("watch delete --name f", 2, api.kubeconfig({"token": "wrong"}))
    assert "only namespaced kinds" in run(f"serve --router {receiver.url} --allow-type node", 2)
    assert '"absent" not found' in run("watch create --function f --ns absent", 2)

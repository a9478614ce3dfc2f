"""What `watcher manifests` prints. It needs no cluster for a built-in kind."""

import os
import sys

import pytest
import yaml

from tests.support.objects import rule
from tests.support.service import REPORTER
from watcher import ConfigError
from watcher.cli.manifests import command

DATABASE = "postgresql://me:hunter2@127.0.0.1/db"
LEASES = "coordination.k8s.io"


class Printed:
    def __init__(self, out, err):
        self.text, self.advice = out + err, err
        self.objects = list(yaml.safe_load_all(out))
        self.deployment = self.objects[-1]["spec"]
        (self.container,) = self.deployment["template"]["spec"]["containers"]
        self.rules = {
            obj["metadata"].get("namespace"): obj["rules"] for obj in self.objects if "rules" in obj
        }


@pytest.fixture
def manifests(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        command.main([*arguments, "--image=example"], standalone_mode=False)
        return Printed(*capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "rules"),
    [
        ("", {None: [rule("configmaps")]}),
        ("-n a -n b --kind deploy", {name: [rule("deployments", group="apps")] for name in "ab"}),
        ("-n a --kind nodes", {None: [rule("nodes")]}),
        (
            '-n a --set permissions={"pods/log":["get"]}',
            {"a": [rule("configmaps"), rule("pods/log", ["get"])]},
        ),
        (
            "-n a --lease b/one --journal :memory:",
            {
                "a": [rule("configmaps")],
                "b": [
                    rule("leases", ["create"], LEASES),
                    {**rule("leases", ["get", "update"], LEASES), "resourceNames": ["one"]},
                ],
            },
        ),
    ],
)
def test_rights_are_the_least_that_will_do(manifests, flags, rules):
    assert manifests(REPORTER, *flags.split()).rules == rules


def test_serve_may_read_triggers_and_their_kinds_and_write_only_status(manifests):
    printed = manifests("serve", "-n", "a", "--router=http://router", "--allow-type=cm")

    assert printed.rules == {
        "a": [
            rule("kuberneteswatchtriggers", group="fission.io"),
            rule("kuberneteswatchtriggers/status", ["patch"], "fission.io"),
            *map(rule, ("pods", "services", "replicationcontrollers")),
            rule("jobs", group="batch"),
            rule("configmaps"),
        ]
    }


@pytest.mark.parametrize(
    ("flags", "replicas", "strategy", "volume", "warned"),
    [
        ("", 1, "Recreate", True, False),
        ("--journal=:memory:", 1, "RollingUpdate", False, False),
        ("--journal=a.db", 1, "Recreate", True, False),
        ("--journal=/data/a.db --lease=one", 1, "Recreate", True, True),
        (f"--journal={DATABASE}", 1, "Recreate", False, False),
        (f"--journal={DATABASE} --lease=one", 2, "RollingUpdate", False, False),
        ("--lease=one --replicas=3 --journal=:memory:", 3, "RollingUpdate", False, True),
    ],
)
def test_two_processes_never_share_a_journal_without_a_lease(
    manifests, flags, replicas, strategy, volume, warned
):
    printed = manifests(REPORTER, *flags.split())

    assert (printed.deployment["replicas"], printed.deployment["strategy"]["type"]) == (replicas, strategy)
    assert any(obj["kind"] == "PersistentVolumeClaim" for obj in printed.objects) == volume
    assert ("handover" in printed.advice) == warned


@pytest.mark.parametrize(
    ("arguments", "has_volume"),
    [
        ("handlers.audit_log --kind cm", True),
        ("handlers.function_invoker --kind cm --set url=http://function", True),
        ("serve --router=http://router", True),
        ("handlers.pod_logger", False),
        ("handlers.change_log --kind cm", False),
        ("handlers.replicator", False),
        ("handlers.replicator --lease one", False),
    ],
)
def test_whatever_needs_a_journal_gets_one_on_a_volume(manifests, arguments, has_volume):
    printed = manifests(*arguments.split())

    mounts = [mount["mountPath"] for mount in printed.container["volumeMounts"]]
    assert ("--journal=/var/lib/watcher/journal.db" in printed.container["args"]) == has_volume
    assert ("/var/lib/watcher" in mounts, "handover" in printed.advice) == (has_volume, False)


def test_volume_has_the_class_and_size_that_were_asked_for(manifests):
    printed = manifests(REPORTER, "--storage-class=fast.ssd", "--storage-size=1.5Gi")

    (claim,) = (obj["spec"] for obj in printed.objects if obj["kind"] == "PersistentVolumeClaim")
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("fast.ssd", "1.5Gi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{REPORTER} --lease=one", "must share a journal"),
        ("serve --router=http://router --lease=one", "must share a journal"),
        (f"{REPORTER} --storage-size=10GB", "such as 500Mi"),
        (f"{REPORTER} --storage-size=10", "such as 500Mi"),
        (f"{REPORTER} --storage-size=0Gi", "such as 500Mi"),
        (f"{REPORTER} --storage-class=Fast", "name of a StorageClass"),
        ("handlers.pod_logger --storage-size=1Gi", "there is none"),
    ],
)
def test_journal_that_cannot_be_placed_is_refused(manifests, arguments, message):
    with pytest.raises(ConfigError, match=message):
        manifests(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "needs_key"),
    [
        (f"{REPORTER} --kind secret", True),
        (f"{REPORTER} --kind cm,secrets --journal={DATABASE}", True),
        ("serve --router=http://router --allow-type=secret", True),
        (f"{REPORTER} --kind secret --journal=:memory:", False),
        ("handlers.replicator", False),
        (REPORTER, False),
    ],
)
def test_journal_of_secrets_gets_its_key_from_a_secret_of_its_own(manifests, arguments, needs_key):
    printed = manifests(*arguments.split())

    variables = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in printed.container.get("env", [])}
    assert ("WATCHER_JOURNAL_KEY" in variables) == ("WATCHER_JOURNAL_KEY" in printed.advice) == needs_key
    if key := variables.pop("WATCHER_JOURNAL_KEY", None):
        assert key["name"] not in [other["name"] for other in variables.values()]
        assert f'{key["name"]} --from-literal={key["key"]}="$(openssl rand -base64 32)"\n' in printed.advice


def test_command_carries_the_flags_and_variables_that_were_given(manifests):
    os.environ["WATCHER_SET_NOTE"] = "$(HOME)"
    printed = manifests(REPORTER, "-n", "a", "--journal=a.db")

    assert printed.container["args"] == [
        "run",
        REPORTER,
        "--set=note=$$(HOME)",
        "--journal=/var/lib/watcher/a.db",
        "--namespace=a",
        "--listen=:8080",
    ]


@pytest.mark.parametrize(
    ("arguments", "variable"),
    [
        ([REPORTER, f"--journal={DATABASE}"], "WATCHER_JOURNAL"),
        ([REPORTER, "--journal=postgresql://127.0.0.1?password=hunter2"], "WATCHER_JOURNAL"),
        ([REPORTER, "--set=note=https://example.com/hook/hunter2"], "WATCHER_SET_NOTE"),
        ([REPORTER, "--set=note=host=db password=hunter2"], "WATCHER_SET_NOTE"),
        (["serve", "--router=http://me:hunter2@router"], "WATCHER_ROUTER"),
        (["serve", "--router=http://router", "--set=hmac_secret=hunter2"], "WATCHER_SET_HMAC_SECRET"),
    ],
)
def test_password_comes_from_a_secret_and_is_never_printed(manifests, arguments, variable):
    printed = manifests(*arguments)

    assert "hunter2" not in printed.text
    assert printed.container["env"][0]["valueFrom"]["secretKeyRef"]["key"] == variable
    assert f"--from-literal={variable}=..." in printed.advice


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas=2", "need --lease"),
        ("--replicas=2 --lease=one --journal=a.db", "a journal that is not SQLite"),
        ("--journal=/a.db", "directory of their own"),
        ("--journal=postgresql+psycopg://me:hunter2@127.0.0.1/db", "a postgresql:// URL"),
        ("--name=Mine", "--name must be"),
        ("--router=http://router", "manifests serve"),
        ("--kind=widgets", "cannot look up"),
    ],
)
def test_what_could_not_run_is_refused(manifests, flags, message):
    with pytest.raises(ConfigError, match=message):
        manifests(REPORTER, *flags.split())


ROUTER = "http://router-internal.fission:8889"


@pytest.mark.parametrize(
    "target",
    [
        f"serve --router {ROUTER}",
        f"handlers.function_invoker --kind pod --set router={ROUTER} --set function=f",
    ],
)
def test_pods_that_call_fissions_router_get_its_secret_and_the_label_that_it_admits(manifests, target):
    printed = manifests(*target.split(), "--deploy-namespace=fission")
    reference = {"name": "fission-internal-auth", "key": "secret", "optional": True}
    variable = {"name": "FISSION_INTERNAL_AUTH_SECRET", "valueFrom": {"secretKeyRef": reference}}
    assert (printed.container["env"], printed.advice) == ([variable], "")
    assert printed.deployment["template"]["metadata"]["labels"]["svc"] == "kubewatcher"
    assert "svc" not in printed.deployment["selector"]["matchLabels"]
    assert "Add --deploy-namespace fission." in manifests(*target.split()).advice


@pytest.mark.parametrize("mode", ["dynamic", "Cluster"])
def test_fissions_tenancy_and_its_own_name_for_the_secret_reach_the_deployment(manifests, monkeypatch, mode):
    monkeypatch.setenv("FISSION_TENANCY_MODE", mode)
    monkeypatch.setenv("FISSION_INTERNAL_AUTH_SECRET_NAME", "ours")
    printed = manifests("serve", "--router", ROUTER)
    assert ("--all-namespaces" in printed.container["args"], set(printed.rules)) == (True, {None})
    assert printed.container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "ours"
    assert set(manifests("serve", "--router", ROUTER, "-n", "a").rules) == {"a"}


def test_user_can_be_chosen_or_left_to_the_cluster(manifests):
    def identity(*flags):
        context = manifests(REPORTER, *flags).deployment["template"]["spec"]["securityContext"]
        assert context["runAsNonRoot"]
        return {context.get(name) for name in ("runAsUser", "runAsGroup", "fsGroup")}

    assert identity() == {65532}
    assert identity("--run-as-user=1000") == {1000}
    assert identity("--run-as-user=none") == {None}
    with pytest.raises(ConfigError, match="other than root"):
        identity("--run-as-user=0")


def test_shards_give_a_deployment_that_can_be_scaled(manifests):
    printed = manifests(REPORTER, "-n", "a", "--lease=w", "--shards=16", "--journal", DATABASE)
    assert {"--lease=w", "--shards=16"} <= set(printed.container["args"])
    assert (printed.deployment["replicas"], printed.deployment["strategy"]["type"]) == (2, "RollingUpdate")
    assert printed.rules["a"][-1]["verbs"] == ["create", "delete", "list", "update"]
    with pytest.raises(ConfigError, match="Pass --journal postgresql://"):
        manifests(REPORTER, "--lease=w", "--shards=16")
    with pytest.raises(ConfigError, match="Add --lease"):
        manifests(REPORTER, "--shards=16", "--journal", DATABASE)

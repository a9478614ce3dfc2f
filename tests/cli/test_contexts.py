"""From flags and variables to the clusters that are watched."""

import json
import os

import click
import pytest
from structlog.testing import capture_logs

from watcher import ConfigError, Watcher
from watcher.cli import main
from watcher.cli.contexts import supervisor_of
from watcher.cli.flags import clusters_flags, lease_flag

CONTEXTS = ("eu", "us", "my lab, old")


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, home):
    """Nothing here starts, so no address is ever called."""
    config = {
        "clusters": [
            {"name": n, "cluster": {"server": f"http://127.0.0.1/{len(n)}{n[0]}"}} for n in CONTEXTS
        ],
        "contexts": [{"name": name, "context": {"cluster": name}} for name in CONTEXTS],
    }
    path = tmp_path / "kubeconfig"
    path.write_text(json.dumps(config))
    os.environ["KUBECONFIG"] = str(path)
    return path


def watchers(arguments, variables=(), **options):
    os.environ.update({f"WATCHER_{name}": value for name, value in dict(variables).items()})

    @click.command()
    @clusters_flags
    @lease_flag
    def read(**flags):
        return supervisor_of(flags, lambda c: [Watcher.child_spec(cluster=c, kind="po", name="w", **options)])

    made = read.main(arguments, standalone_mode=False)
    specs = [child.spec for each in getattr(made, "supervisors", [made]) for child in each._tree.children()]
    assert {spec._base_name for spec in specs} == {"w"}
    return {spec.name: spec.cluster.name for spec in specs}


BOTH = {"w@eu": "eu", "w@us": "us"}
ALL = {f"w@{name}": name for name in CONTEXTS}


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ([], {}, {"w": None}),
        (["--context="], {}, {"w": None}),
        (["--context=eu"], {}, {"w": "eu"}),
        (["--context=eu", "--context=eu"], {}, {"w": "eu"}),
        (["--context=eu", "--context=us"], {}, BOTH),
        (["--context=eu,us"], {}, BOTH),
        ([], {"CONTEXT": "eu,us"}, BOTH),
        ([], {"CONTEXT": "eu, us"}, BOTH),
        ([], {"CONTEXT": "eu us"}, BOTH),
        ([], {"CONTEXT": "my lab, old"}, {"w": "my lab, old"}),
        (["--all-contexts"], {"CONTEXT": "eu"}, ALL),
        ([], {"ALL_CONTEXTS": "true"}, ALL),
        (["--context=eu"], {"ALL_CONTEXTS": "true"}, {"w": "eu"}),
    ],
)
def test_each_context_gets_a_watcher_named_after_it_unless_it_is_alone(arguments, variables, expected):
    assert watchers(arguments, variables) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["--context=eu", "--context=uss"], {}, 'no context "uss".*Did you mean us'),
        (["--context=eu", "--context="], {}, 'no context ""'),
        (["--context=eu", "--all-contexts"], {}, "not both"),
        (["--all-contexts", "--server=http://127.0.0.1"], {}, "--server is one cluster's"),
        (["--all-contexts"], {"resource_version": 5}, "'resource_version' belongs to one cluster"),
        (["--all-contexts", f"--kubeconfig={os.devnull}"], {}, f"no contexts in {os.devnull}"),
    ],
)
def test_what_cannot_work_is_refused_by_name(arguments, options, message):
    with pytest.raises(ConfigError, match=message):
        watchers(arguments, **options)


def test_two_contexts_of_one_cluster_get_a_warning_and_may_not_share_a_lease(kubeconfig):
    kubeconfig.write_text(kubeconfig.read_text().replace('{"cluster": "us"}', '{"cluster": "eu"}'))

    with capture_logs() as logs:
        watchers(["--all-contexts"])
    assert [line["contexts"] for line in logs] == [["eu", "us"]]
    with pytest.raises(ConfigError, match="eu and us are one cluster"):
        watchers(["--all-contexts", "--lease=feed"])


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (
            ["journal", "status", "--journal=first.db", "--journal=last"],
            "warning: --journal was given 2 times",
        ),
        (["run", "last", "-l", "a=b", "--selector=c=d"], '{"event": "--selector was given 2 times'),
        (["run", "last", "-n", "a", "-n", "b", "--context=eu", "--context=us"], "error:"),
    ],
)
def test_flag_that_cannot_repeat_keeps_its_last_value_and_warns(arguments, warning, capsys, monkeypatch):
    monkeypatch.setattr("watcher.cli.run.exit_on_signal", lambda: None)
    with pytest.raises(SystemExit):
        main(arguments)

    error = capsys.readouterr().err
    assert error.startswith(warning)
    assert "last" in error.partition("error:")[2]

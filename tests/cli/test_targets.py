"""From a target to the watchers that it names."""

import sys

import pytest

from watcher import ConfigError
from watcher.cli.targets import specs_of

APP = """
from abc import ABC, abstractmethod
from watcher import FunctionInvoker, Watcher, option

class Base(Watcher):
    def handle_event(self, event_type, obj, state): pass

class Abstract(Base, ABC):
    kind = "Pod"
    @abstractmethod
    def act(self): pass

class _Private(Base):
    kind = "Pod"

class Pods(Base):
    kind = "Pod"
    colour: str = option("red")

class Jobs(Base):
    kind = "Job"

Alias = Pods
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {
        "shop/__init__.py": "",
        "shop/app.py": APP,
        "scripts/solo.py": "from beside import Base\nclass Solo(Base): kind = 'Pod'",
        "scripts/beside.py": APP,
        "scripts/json.py": APP,
        "borrower.py": "from shop.app import Pods",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("shop", "shop.app", "solo", "beside", "borrower"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        ("shop.app", ["shop.app.Pods", "shop.app.Jobs"]),
        ("shop.app:Jobs", ["shop.app.Jobs"]),
        ("borrower:Pods", ["shop.app.Pods"]),
        ("scripts/solo.py", ["solo.Solo"]),
        ("scripts/beside.py:Jobs scripts/beside.py:Pods", ["beside.Jobs", "beside.Pods"]),
        ("shop.app:Jobs scripts/solo.py shop.app", ["shop.app.Jobs", "solo.Solo", "shop.app.Pods"]),
    ],
)
def test_targets_give_each_concrete_watcher_once_and_in_order(targets, names):
    assert [spec.name for spec in specs_of(targets.split(), {}, None)] == names


def test_option_goes_to_each_watcher_that_has_it():
    pods, jobs = specs_of(["shop.app"], {"colour": "blue", "workers": 2}, None)

    assert (pods.options["colour"], pods.options["workers"], jobs.options["workers"]) == ("blue", 2, 2)
    assert "colour" not in jobs.options


@pytest.mark.parametrize("name", ["color", "cluster", "restart", "arg"])
def test_option_that_none_has_is_refused(name):
    with pytest.raises(ConfigError, match=f"no option '{name}'"):
        specs_of(["shop.app"], {name: "x"}, None)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("shop.absent", "no module shop.absent"),
        ("absent.app", "no module absent.app"),
        ("borower", "Did you mean borrower"),
        ("borrower", "defines no watcher"),
        ("shop.app:Pod", "Did you mean Pods"),
        ("shop.app:option", "no Watcher subclass named option"),
        ("shop.app:Base", "needs the option 'kind'"),
        ("absent.py", "no Python file absent.py"),
        ("shop/", "no Python file shop"),
        ("scripts/json.py", "Rename the file"),
        (".app", "not a module's name"),
        ("", "not a module's name"),
    ],
)
def test_wrong_target_is_explained(target, message):
    with pytest.raises(ConfigError, match=message):
        specs_of([target], {}, None)

"""From a trigger to the options of its invoker."""

import pytest

from tests.support.triggers import trigger
from watcher import ConfigError
from watcher.triggers.plan import FISSION_TYPES, Plan
from watcher.triggers.runner import TriggerInvoker

ROUTED = Plan("trigger", "http://router", None, FISSION_TYPES, {})


def templated(template):
    return Plan("trigger", None, template, FISSION_TYPES, {})


def options_for(plan, function=(), **spec):
    obj = trigger("team-a", "t", functionref={"type": "name", "name": "f", **dict(function)}, **spec)
    obj["metadata"]["uid"] = "1234"
    return plan.options_for(obj)


@pytest.mark.parametrize("namespace", [None, "", "team-a"])
def test_trigger_watches_its_own_namespace_under_a_name_that_holds_its_uid(namespace):
    spec = TriggerInvoker.child_spec(**options_for(ROUTED, namespace=namespace))
    assert (spec.name, spec.settings.namespaces) == ("trigger/team-a/t/1234", ("team-a",))
    assert spec.options["timeout"] == 60 * 60


@pytest.mark.parametrize("part", ["name", "alias", "version"])
@pytest.mark.parametrize("value", ["a.b", "a/b", "a@b", "a:1", "A", "a\n", "-a", "a" * 64, "{namespace}"])
def test_nothing_but_a_dns_label_gets_into_a_url(part, value):
    with pytest.raises(ConfigError, match=rf"spec\.functionref\.{part} must be a DNS label"):
        options_for(templated("http://{function}.{namespace}.svc/{alias}{version}"), {part: value})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ({"name": ""}, "name must be a DNS label"),
        ({"alias": "a", "version": "b"}, "an alias or a version, and not both"),
        ({"version": "b"}, "the URL template has no {version}"),
    ],
)
def test_reference_that_cannot_be_followed_as_written_is_rejected(function, message):
    with pytest.raises(ConfigError, match=message):
        options_for(templated("http://{function}.{namespace}.svc/{alias}"), function)


def test_template_is_filled_from_the_trigger():
    plan = templated("http://{function}.{namespace}.svc/{alias}")
    assert options_for(plan, {"alias": "prod"})["url"] == "http://f.team-a.svc/prod"


@pytest.mark.parametrize("placeholder", ["{name}", "{}", "{", "{function[a]}", "{function[5]}", "{alias[0]}"])
def test_template_takes_only_plain_placeholders(placeholder):
    with pytest.raises(ConfigError, match="takes only the placeholders"):
        templated(f"http://functions/{placeholder}")

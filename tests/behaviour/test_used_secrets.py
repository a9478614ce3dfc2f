"""Which Secrets are hidden in what is said about an object."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import structlog

from tests.support.script import captured_logs
from watcher import BatchWatcher, Owned, Reconciler, Reject, Related, Retry, Watcher
from watcher.behaviour import used_secrets
from watcher.testing import Harness


def secret(key, /, **values):
    namespace, name = key.split("/")
    data = {name: base64.b64encode(value.encode()).decode() for name, value in values.items()}
    metadata = {"namespace": namespace, "name": name}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def value_of(obj):
    return base64.b64decode(obj["data"]["key"]).decode()


@pytest.fixture
def logs():
    with captured_logs() as lines:
        yield lines


class Reporting(Reconciler):
    """Reads the Secret that its object names, and says what its object says."""

    kind = "ConfigMap"
    workers = 1
    secrets = Related("Secret")

    def reconcile(self, obj):
        if name := obj["data"].get("read"):
            self.read(*reversed(name.split("/")))
        text = obj["data"].get("say", "")
        self.set_condition("Ready", True, "Ready", text)
        self.set_status(last={"errors": [text], "conditions": [{"type": "Ready", "status": "True"}]})
        self.record("Ready", text)
        self.log.info("said", text=text)

    def read(self, name, namespace):
        return self.secrets.get(name, namespace)


class Keeping(Reporting):
    def read(self, name, namespace):
        self.kept = super().read(name, namespace)


def said(harness, logs, key, text, **data):
    """Return what became of a text, which must be the same wherever it went."""
    harness.create(key, data={"say": text, **data})
    status = harness.get("ConfigMap", key)["status"]
    (condition,) = status["conditions"]
    (event,) = [it for it in harness.list("Event") if key.endswith(f"/{it['involvedObject']['name']}")]
    assert (condition["type"], condition["reason"], event["reason"]) == ("Ready",) * 3
    assert status["last"]["conditions"] == [{"type": "Ready", "status": "True"}]
    logged = [line["text"] for line in logs if line["event"] == "said"][-1]
    (shown,) = {condition["message"], *status["last"]["errors"], event["message"], logged}
    return shown


TENANT = secret("a/login", key="sunshine", pin="8080", word="Ready", token="a-t0ken-of-tenant-a")
TEXT = "Ready in the sunshine on 8080 with a-t0ken-of-tenant-a"


@pytest.mark.parametrize(("cls", "other"), [(Reporting, "a/two"), (Reporting, "b/two"), (Keeping, "b/two")])
def test_one_tenants_values_are_hidden_for_its_object_and_never_mark_another(logs, cls, other):
    with Harness(cls, objects=[TENANT]) as harness:
        assert said(harness, logs, "a/one", TEXT, read="a/login") == (
            "[hidden] in the [hidden] on [hidden] with [hidden]"
        )
        assert said(harness, logs, other, TEXT) == TEXT


@pytest.mark.parametrize(("first", "other"), [("a/one", "a/two"), ("b/one", "c/two")])
def test_secret_that_an_instance_may_have_kept_is_hidden_for_other_objects_but_for_words(logs, first, other):
    with Harness(Keeping, objects=[TENANT]) as harness:
        said(harness, logs, first, "", read="a/login")
        assert said(harness, logs, other, TEXT) == "Ready in the sunshine on 8080 with [hidden]"


def test_secret_that_was_kept_for_cascade_orphan_marks_no_other_object(logs):
    class Copying(Reporting):
        copies = Owned("Secret", namespace=None)

        def read(self, name, namespace):
            self.copies.apply(TENANT)

    with Harness(Copying) as harness:
        harness.create("b/one", data={"read": "a/login"})
        harness.delete("b/one", orphan=True)
        assert harness.get("Secret", "a/login")["metadata"]["annotations"]["k8s-watcher/digest"] == "orphaned"
        assert said(harness, logs, "c/other", TEXT) == TEXT


def test_secret_that_an_earlier_pass_read_stays_hidden_for_that_object(logs):
    with Harness(Reporting, objects=[TENANT]) as harness:
        said(harness, logs, "a/one", "", read="a/login")
        harness.modify("a/one", data={"read": None, "say": "sunshine"})
        assert "sunshine" not in f"{logs} {harness.get('ConfigMap', 'a/one')['status']}"


def test_first_secret_that_was_kept_stays_hidden_while_memory_stays_bounded(logs, monkeypatch):
    monkeypatch.setattr(used_secrets, "_SHELF_BYTES", 500)
    others = [secret(f"b/s{number}", key=f"value-{number}") for number in range(30)]
    with Harness(Keeping, objects=[TENANT, *others]) as harness:
        said(harness, logs, "b/first", "", read="a/login")
        for number in range(30):
            said(harness, logs, f"b/o{number}", "", read=f"b/s{number}")
        text = "a-t0ken-of-tenant-a value-10 value-29"
        assert said(harness, logs, "b/last", text) == "[hidden] value-10 [hidden]"


def test_value_is_hidden_before_a_message_is_shortened():
    with Harness(Reporting, objects=[TENANT]) as harness:
        harness.create("a/one", data={"read": "a/login", "say": "." * 1020 + "sunshine"})
        assert harness.list("Event")[0]["message"].endswith(".[hid")


@pytest.mark.parametrize("how", ["directly", "in a task", "in a thread", "to_thread"])
def test_secret_is_known_wherever_the_hook_reads_it_and_logs(logs, how):
    class Reading(Watcher):
        kind = "Secret"

        def work(self):
            self.log.info(value := value_of(self.cache.get("login", "a")))
            return value

        async def as_task(self):
            return self.work()

        async def handle_event(self, event_type, obj, state):
            if how == "in a thread":
                with ThreadPoolExecutor(1) as pool:
                    raise Reject(pool.submit(self.work).result())
            if how == "to_thread":
                raise Reject(await asyncio.to_thread(self.work))
            raise Reject(self.work() if how == "directly" else await asyncio.create_task(self.as_task()))

    with Harness(Reading, objects=[TENANT]) as harness:
        harness.create("b/other")
        assert (logs[0]["event"], harness.dead_letters[0].reason) == ("[hidden]", "[hidden]")


def test_value_from_an_event_that_the_state_has_kept_is_hidden_in_a_later_message(logs):
    class Collecting(Watcher):
        kind = "Secret"

        def handle_event(self, event_type, obj, state):
            return [value_of(obj)]

        def handle_info(self, message, state):
            if message == "fail":
                raise ValueError(state)

        def terminate(self, reason, state):
            self.log.info("ending", reason=reason)

    with Harness(Collecting) as harness:
        harness.create(secret("a/login", key="hunter2"))
        harness.send("fail")
        assert harness.status.error == "ValueError: ['[hidden]']"
    assert "hunter2" not in str(logs)


@pytest.mark.parametrize("failure", [ValueError, Reject, lambda why: Retry(1, why=why)])
def test_batch_hides_the_values_of_all_its_events(logs, failure):
    class Storing(BatchWatcher):
        kind = "Secret"
        existing = True

        def handle_batch(self, events, state):
            self.log.info("storing", values=(values := [value_of(event.obj) for event in events]))
            raise failure(str(values))

    objects = [secret("a/x", key="sunshine"), secret("b/y", key="moonshine")]
    with Harness(Storing, objects=objects, retry_for=2) as harness:
        harness.advance(60)
        assert len(harness.dead_letters) == 2
        assert "shine" not in f"{logs} {[letter.reason for letter in harness.dead_letters]} {harness.status}"


@pytest.mark.parametrize("renderer", [structlog.processors.JSONRenderer(), lambda *line: 1 / 0])
def test_hooks_own_log_lines_hide_values_in_any_field_and_in_tracebacks(capsys, renderer):
    class Logging(Watcher):
        kind = "Secret"

        def handle_event(self, event_type, obj, state):
            value = value_of(obj)
            log = self.log.bind(bound=value)
            log.info("got %s", value, obj=obj, raw=self.event.raw, other=SimpleNamespace(it={value}), count=3)
            try:
                int(value)
            except ValueError as error:
                log.exception("failed", error=error)

    structlog.configure(processors=[structlog.processors.format_exc_info, renderer])
    with Harness(Logging) as harness:
        harness.create(obj := secret("a/sunshine-login", key='sunshine"é'))
    out, err = capsys.readouterr()
    assert (out + err).count("[hidden]") >= 7
    assert "sunshine" not in (out + err).replace("sunshine-login", "")
    assert obj["data"]["key"] not in out + err
    assert not out or json.loads(out.splitlines()[0])["count"] == 3


def test_values_are_not_read_until_there_is_a_text_and_then_only_once(monkeypatch, logs):
    class Listing(Watcher):
        kind = "Secret"

        def handle_info(self, message, state):
            for obj in self.cache:
                if message == "log":
                    self.log.info(value_of(obj))

    read, values_of = [], used_secrets.values_of
    monkeypatch.setattr(used_secrets, "values_of", lambda obj: read.append(obj) or values_of(obj))
    with Harness(Listing, objects=[secret(f"a/s{n}", key=f"value-{n}") for n in range(50)]) as harness:
        assert read == []
        harness.send("log")
        assert (len(read), {line["event"] for line in logs}) == (50, {"[hidden]"})

"""No journal holds a Secret's values in the clear, and none opens with the wrong key."""

import base64
import os
import stat

import pytest
from structlog.testing import capture_logs

from tests.support.journal_commands import as_json, command
from tests.support.journals import (
    bury,
    new_key,
    query,
    rows,
    seen,
    stored_bytes,
    watch,
)
from watcher import ConfigError
from watcher.journal.records import Finished
from watcher.model.notes import Notes

VALUE = "correct-horse-battery-staple"
ENCODED = base64.b64encode(VALUE.encode()).decode()
SECRETS = {"subject": {"kind": "secrets"}}
OLD, NEW = new_key(), new_key()


def secret(name, version):
    return seen(name, version, kind="Secret", data={"password": ENCODED}, note=VALUE)


def use_keys(*keys):
    os.environ["WATCHER_JOURNAL_KEY"] = ",".join(keys)


def fill(place):
    """Put the value in the index, the backlog, a dead letter, a memo and a `once` key."""
    journal = place.start(secret("a", 1), secret("b", 2), **SECRETS)
    notes = Notes(journal.memos.read)
    notes.memo("uid-a")["last"] = VALUE
    notes.close(keep=True)
    journal.finish([Finished(*watch(journal, secret("a", 11)))], {VALUE: None}, notes)
    bury(journal, secret("b", 12))
    watch(journal, secret("a", 13))
    place.shut(journal)


def assert_whole(place):
    assert command(place.location, "dead-letters", "replay", "--all").status == 0
    journal = place.open(**SECRETS)
    assert [journal.bodies(entry) for entry in journal.recovered + journal.replay()] == [
        (secret("a", 13).raw, secret("a", 11).raw),
        (secret("b", 12).raw, secret("b", 2).raw),
    ]
    assert (VALUE in journal.memos.read("uid-a"), journal.marks("uid-a")) == (True, {VALUE: None})


def has_value(place):
    stored = stored_bytes(place.location)
    return any(
        form in stored for text in (VALUE, ENCODED) for form in (text.encode(), text.encode().hex().encode())
    )


def test_nothing_is_stored_in_the_clear_and_all_comes_back_whole(durable):
    use_keys(NEW)
    fill(durable)
    assert not has_value(durable)
    assert as_json(durable.location, "pending", "show", "a")["object"]["data"] == {"password": "[hidden]"}
    assert as_json(durable.location, "dead-letters", "show", "b")["old"]["metadata"]["resourceVersion"] == "2"
    assert_whole(durable)


def test_other_kinds_need_no_key_and_are_sealed_once_secrets_join_them(durable, home):
    durable.shut(durable.start(seen("x", 1, note=VALUE)))
    assert has_value(durable) and not (home / ".config").exists()
    use_keys(NEW)
    journal = durable.open(subject={"kind": "configmaps,secrets"}, adopt_journal=True)
    assert not has_value(durable) and VALUE.encode() in journal.newest("configmaps//a/x")


def test_old_key_can_go_after_one_start_with_both(durable):
    use_keys(OLD)
    fill(durable)
    use_keys(NEW, f" {OLD}\n")
    with capture_logs() as logs:
        durable.shut(durable.open(**SECRETS))
        durable.shut(durable.open(**SECRETS))
    assert [line["watcher"] for line in logs if line["event"].startswith("sealing")] == ["w"]
    use_keys(NEW)
    assert_whole(durable)


def test_dead_letters_that_follow_each_other_are_still_current_after_a_rotation(durable):
    use_keys(OLD)
    journal = durable.start(secret("a", 1), **SECRETS)
    bury(journal, secret("a", 11))
    bury(journal, secret("a", 12))
    durable.shut(journal)
    query(durable, "UPDATE watcher_letters SET superseded = NULL")
    use_keys(NEW, OLD)
    durable.shut(durable.open(**SECRETS))
    assert [each["outdated"] for each in as_json(durable.location, "dead-letters", "list")] == [False, False]


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        (NEW, "sealed with another key"),
        ("", "is empty"),
        ("not base64!", "is not base64"),
        ("é" * 44, "is not base64"),
        (base64.b64encode(b"short").decode(), "has 5 bytes"),
        (f"{OLD},", "key 2 of WATCHER_JOURNAL_KEY is empty"),
        (None, "a key that is missing|WATCHER_JOURNAL_KEY is not set"),
    ],
    ids=["wrong", "empty", "malformed", "not ASCII", "short", "stray comma", "missing"],
)
def test_key_that_does_not_fit_is_refused_and_changes_nothing(durable, home, variable, message):
    use_keys(OLD)
    fill(durable)
    before = rows(durable)
    del os.environ["WATCHER_JOURNAL_KEY"]
    if variable is not None:
        use_keys(variable)
    with pytest.raises(ConfigError, match=message) as refusal:
        durable.open(**SECRETS)
    assert OLD not in str(refusal.value) and NEW not in str(refusal.value)
    assert (rows(durable), (home / ".config").exists()) == (before, False)
    assert command(durable.location, "dead-letters", "show", "b").status == 2
    assert len(as_json(durable.location, "dead-letters", "list")) == 1


def test_lost_key_is_no_obstacle_after_a_reset(durable):
    use_keys(OLD)
    fill(durable)
    use_keys(NEW)
    assert command(durable.location, "journal", "reset", "w").status == 0
    assert len(durable.start(secret("a", 1), **SECRETS)) == 1


def test_sealed_row_that_was_changed_is_never_delivered(place_at, path):
    fill(place := place_at(path))
    query(place, "UPDATE watcher_bodies SET json = CAST(json || x'00' AS BLOB)")
    journal = place.open(**SECRETS)
    with pytest.raises(ConfigError, match="corrupt"):
        journal.bodies(journal.recovered[0])


def test_key_file_is_made_once_and_is_private(place_at, path, home):
    fill(place := place_at(path))
    (file,) = (home / ".config/k8s-watcher").iterdir()
    key = file.read_text()
    assert (stat.S_IMODE(file.stat().st_mode), has_value(place)) == (0o600, False)
    place_at(path.with_name("other.db")).start(secret("a", 1), **SECRETS)
    file.unlink()
    use_keys(key)
    assert_whole(place)


def test_key_file_is_not_relied_on_in_a_pod_or_with_postgres(durable, home):
    if not durable.location.startswith("postgres"):
        os.environ["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    with pytest.raises(ConfigError, match=r"WATCHER_JOURNAL_KEY is not set(.|\n)*openssl rand"):
        durable.open(**SECRETS)
    assert not (home / ".config").exists()


def test_key_file_that_cannot_be_made_is_refused(place_at, path, home):
    (home / ".config").write_text("in the way")
    with pytest.raises(ConfigError, match=r"journal\.key.*\nSet XDG_CONFIG_HOME"):
        place_at(path).open(**SECRETS)


def test_sealing_leaves_no_old_row_in_postgresqls_table_files(postgres, place_at):
    def files():
        postgres.execute("CHECKPOINT")
        ((content,),) = postgres.execute("SELECT pg_read_binary_file(pg_relation_filepath('watcher_bodies'))")
        return content

    use_keys(OLD)
    place = place_at(postgres.url)
    place.shut(place.start(seen("x", 1, data={"key": VALUE})))
    assert VALUE.encode() in files()
    place.open(subject={"kind": "configmaps,secrets"}, adopt_journal=True)
    assert VALUE.encode() not in files()

"""Real Secrets through a durable journal: hooks get them whole, and the journal's bytes have none."""

import base64
import os

import pytest

from tests.support.journal_commands import as_json, command
from tests.support.journals import new_key, stored_bytes
from tests.support.waiting import wait_for
from watcher import ConfigError, Reject, Retry, Supervisor, Watcher

VALUES = [f"the-{word}-password-of-this-secret" for word in ("first", "second", "third")]


def password_in(secret):
    return secret and base64.b64decode(secret["data"]["password"]).decode()


class Vault(Watcher):
    kind = "Secret"
    name = "vault"

    def handle_event(self, event_type, secret, seen):
        if (password := password_in(secret)) == VALUES[1] and "mended" not in seen:
            raise Reject(f"cannot use {password!r}")
        if password == VALUES[2] and "mended" not in seen:
            raise Retry(why=f"cannot use {secret['data']} yet")
        self.event.memo["password"] = password
        self.once(password)
        seen.append((password_in(self.event.old), password))


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_journal_has_no_value_after_events_retries_and_dead_letters(
    request, database, cluster, api, namespace, tmp_path
):
    journal = tmp_path / "journal.db"
    if database == "postgres":
        journal, os.environ["WATCHER_JOURNAL_KEY"] = request.getfixturevalue("postgres").url, new_key()
    options, seen = {"cluster": cluster, "namespace": namespace, "journal": journal}, []

    def holding(value):
        return {"metadata": {"annotations": {"copy": value}}, "stringData": {"password": value}}

    with Vault.start_link(seen, **options):
        secret = {"apiVersion": "v1", "kind": "Secret", **holding(VALUES[0])}
        secret["metadata"] |= {"name": "db", "namespace": namespace}
        secret = api.create(secret)
        for value in VALUES[1:]:
            api.patch(secret, holding(value))
        wait_for(lambda: any(each["error"] for each in as_json(journal, "pending", "list")))
        stored = stored_bytes(journal)
    stored += stored_bytes(journal)
    forms = [form for value in VALUES for form in (value.encode(), base64.b64encode(value.encode())[:-4])]
    assert [form for form in forms if form in stored or form.hex().encode() in stored] == []

    assert command(journal, "dead-letters", "replay", "--all", "--force").status == 0
    seen.append("mended")
    with Vault.start_link(seen, **options):
        wait_for(lambda: len(seen) == 4)
    assert set(seen) == {"mended", *zip([None, *VALUES], VALUES, strict=False)}


def test_standby_without_the_key_is_refused_before_it_could_take_over(postgres):
    with pytest.raises(ConfigError, match="WATCHER_JOURNAL_KEY is not set"):
        Supervisor([Vault.child_spec(journal=postgres.url)], lease="one")

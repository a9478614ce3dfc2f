"""Journals that releases wrote, what each holds, and a cluster for them to go on with."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx

from tests.support.api import Api
from tests.support.environment import ROOT
from tests.support.objects import Object
from tests.support.postgres import Database
from watcher.testing import LocalCluster
from watcher.triggers.definition import crd

FIXTURES = ROOT / "tests/journal/fixtures"
_STORED_UNDER = {"KubernetesWatchTrigger": "fission.io/kuberneteswatchtriggers"}


class Released:
    """A pair of fixtures, such as "format-2". The README beside them describes `contents`."""

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.contents = json.loads((FIXTURES / f"{stem}.json").read_text(encoding="utf-8"))

    def watchers(self, database: str) -> dict[str, Any]:
        """Return what "sqlite" or "postgres" holds by name, with each `object` and `old` filled in."""

        def filled(row: Object) -> Object:
            objects = self.contents["objects"]
            return row | {field: objects[row[field]] for field in ("object", "old") if row.get(field)}

        lists = ("index", "backlog", "letters", "outbox")
        return {
            name: held | {part: [filled(row) for row in held[part]] for part in lists}
            for name, held in self.contents["journals"][database].items()
        }

    def copy_to(self, path: Path, server: str | None = None) -> str:
        """Return the location of a copy of the SQLite file. With `server`, it belongs to that address."""
        shutil.copyfile(FIXTURES / f"{self.stem}.sqlite", path)
        if server:
            with closing(sqlite3.connect(path, isolation_level=None)) as connection:
                connection.execute(
                    "UPDATE watcher_names SET progress = replace(progress, ?, ?)",
                    (self.contents["server"], server),
                )
        return str(path)

    def load_into(self, database: Database, server: str | None = None) -> str:
        """The same for the PostgreSQL dump, and an empty database."""
        dump, written_for = (FIXTURES / f"{self.stem}.sql").read_text("utf-8"), self.contents["server"]
        database.execute(dump.replace(written_for, server or written_for))
        return database.url

    def values_in(self, data: bytes) -> set[str]:
        """Return the Secrets' values that occur, as text or base64, also within a dump's hexadecimal."""

        def occurs(value: str) -> bool:
            # The last few characters of base64 depend on what follows.
            forms = (value.encode(), base64.b64encode(value.encode())[:-4])
            return any(form in data or form.hex().encode() in data for form in forms)

        return {
            value for values in self.contents["secret_values"].values() for value in values if occurs(value)
        }

    def restore(self, cluster: LocalCluster) -> None:
        """Give a new cluster the objects that the journal's cluster had at the end, each at a later version.

        They go straight into etcd, since the API server would give them other UIDs.
        """
        objects = [self.contents["objects"][name] for name in self.contents["cluster"]]
        with closing(Api(cluster)) as api, httpx.Client(base_url=cluster.etcd_url, trust_env=False) as etcd:

            def put(key: str, value: object) -> int:
                fields = {"key": key, "value": json.dumps(value)}
                encoded = {name: base64.b64encode(text.encode()).decode() for name, text in fields.items()}
                reply = etcd.post("/v3/kv/put", json=encoded).raise_for_status()
                return int(reply.json()["header"]["revision"])

            if not api.exists(crd()):
                api.create(crd())
            for namespace in sorted({obj["metadata"]["namespace"] for obj in objects}):
                api.create_namespace(namespace)
            while put("/filler", "") < int(self.contents["resource_version"]):
                pass
            for obj in objects:
                kind, metadata = obj["kind"], obj["metadata"] | {"resourceVersion": ""}
                collection = _STORED_UNDER.get(kind, f"{kind.lower()}s")
                key = f"/registry/{collection}/{metadata['namespace']}/{metadata['name']}"
                put(key, obj | {"metadata": metadata})


FORMAT_1_SECRETS = Released("format-1-secrets")
FORMAT_2 = Released("format-2")

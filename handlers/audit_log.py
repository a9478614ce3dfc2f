"""Writes one JSON line for each change to any kind, with the changed fields and who changed them.

python -m watcher.run handlers.audit_log --set file=audit.jsonl
"""

import contextlib
import errno
import json
import os
import stat
import sys
import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from watcher import BatchWatcher, ConfigError, Event, Retry, Stop, option

# The watchers of several clusters share one output.
_writing = threading.Lock()


class AuditLog(BatchWatcher[None]):
    kind = "*"
    batch_size = 500
    file: Path | None = option(None)

    def init(self, arg: None) -> None:
        try:
            append(self.file, b"")
        except OSError as error:
            raise ConfigError(f"cannot write to {self.file}: {error.strerror}. Set another file.") from None

    def handle_batch(self, events: list[Event], state: None) -> None:
        lines = (json.dumps(describe(event, self.cluster.name)) + "\n" for event in events)
        try:
            append(self.file, "".join(lines).encode())
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                # Returning Stop here would mark the events done.
                self.send("the reader has gone")
            self.log.warning("cannot write; events wait", file=str(self.file or "-"), error=error.strerror)
            raise Retry(why=error.strerror, counted=False) from None

    def handle_info(self, message: object, state: None) -> Stop[None] | None:
        return Stop("normal", state) if message == "the reader has gone" else None


def describe(event: Event, cluster: str | None) -> dict[str, Any]:
    obj, metadata = event.obj, event.obj["metadata"]
    return {
        "id": event.id,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "cluster": cluster,
        "change": event.type,
        "origin": event.origin,
        "apiVersion": obj["apiVersion"],
        "kind": obj["kind"],
        **{field: metadata.get(field) for field in ("namespace", "name", "uid", "resourceVersion")},
        "manager": None if event.type == "deleted" else manager(event.old or {}, obj),
        "changes": [change._asdict() for change in event.redacted().changes],
    }


def manager(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Whoever changes a field comes to own it. Who removes one shows at most in a newer time."""
    before, after = (obj.get("metadata", {}).get("managedFields") or [] for obj in (old, new))
    times = {(entry.get("manager"), entry.get("time")) for entry in before}
    active = {
        entry.get("manager") for entry in after if (entry.get("manager"), entry.get("time")) not in times
    }
    owners = {entry.get("manager") for entry in after if owns_a_change(entry.get("fieldsV1") or {}, old, new)}
    found = owners & active or owners or active
    return found.pop() if len(found) == 1 else None


def owns_a_change(fields: dict[str, Any], old: Any, new: Any) -> bool:
    for step, below in fields.items():
        if step == ".":
            changed = old is None and new is not None
        else:
            was, now = part(old, step), part(new, step)
            changed = was != now and (not below or owns_a_change(below, was, now))
        if changed:
            return True
    return False


def part(value: Any, step: str) -> Any:
    """Follow one step of FieldsV1: f: names a field, k: a list's item by its keys, v: one by its value."""
    how, _, what = step.partition(":")
    if how == "f":
        return value.get(what) if isinstance(value, dict) else None
    wanted = json.loads(what)
    for item in value if isinstance(value, list) else ():
        if item == wanted or (how == "k" and isinstance(item, dict) and wanted.items() <= item.items()):
            return item
    return None


def append(file: Path | None, data: bytes) -> None:
    """Return once the data would survive a power cut. The file is opened each time, so it can be rotated."""
    if file and file.resolve().is_fifo():
        # Opening one blocks until it has a reader, and each close tells that reader to stop.
        raise OSError(errno.ESPIPE, "it is a named pipe, which works only as standard output")
    target, private = file or sys.stdout.fileno(), partial(os.open, mode=0o600)
    with _writing, open(target, "ab", closefd=file is not None, opener=private) as output:
        found = os.fstat(output.fileno())
        if file and stat.S_ISREG(found.st_mode) and found.st_mode & stat.S_IRWXO:
            # Objects hold passwords too, as in a Pod's environment. Only its owner can change a mode.
            with contextlib.suppress(PermissionError):
                os.fchmod(output.fileno(), 0o600)
        if file and found.st_size:
            with file.open("rb") as written:
                # A kill or a full disk may have cut the last line short.
                data = data if os.pread(written.fileno(), 1, found.st_size - 1) == b"\n" else b"\n" + data
        output.write(data)
        output.flush()
        if stat.S_ISREG(found.st_mode):
            os.fsync(output.fileno())
            if file and not found.st_size:
                directory = os.open(file.parent, os.O_RDONLY)
                try:
                    os.fsync(directory)
                finally:
                    os.close(directory)

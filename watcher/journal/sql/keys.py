"""Where the keys that seal Secrets come from: a variable, or else a file that is made once."""

import base64
import contextlib
import os
import tempfile
from pathlib import Path

from watcher.model.errors import ConfigError

KEY_VARIABLE = "WATCHER_JOURNAL_KEY"
NEW_KEY = "openssl rand -base64 32"
_KEY_BYTES = 32


def in_a_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def key_file() -> Path:
    import platformdirs

    return platformdirs.user_config_path("k8s-watcher") / "journal.key"


def given_keys() -> list[bytes] | None:
    """Return the variable's keys, newest first, or None if it is not set."""
    text = os.environ.get(KEY_VARIABLE)
    return None if text is None else _parse(text, KEY_VARIABLE)


def check_keys(is_file: bool, has_secrets: bool) -> None:
    """Raise what can be known to be wrong without opening the journal."""
    if given_keys() is None and has_secrets and (in_a_pod() or not is_file):
        where = "in a Pod" if is_file else "with PostgreSQL"
        raise ConfigError(
            f"a journal seals Secrets with a key, and {KEY_VARIABLE} is not set. "
            f"A key file would not last {where}.\n"
            f"Set it to the key that the journal has used so far, or else make one with `{NEW_KEY}`. "
            "Give every replica the same."
        )


def find_keys(is_file: bool, create: bool) -> list[bytes]:
    """Return the keys, newest first. There are none if the file is missing, unless `create` makes it."""
    check_keys(is_file, has_secrets=True)
    if keys := given_keys():
        return keys
    path = key_file()
    try:
        if create and not path.exists():
            _create(path)
        return _parse(path.read_text(errors="replace"), str(path)) if path.exists() else []
    except OSError as error:
        raise ConfigError(
            f"cannot use {path}, the key that seals Secrets in a journal: {error.strerror}.\n"
            f"Set XDG_CONFIG_HOME to a directory that this user can write to, or set {KEY_VARIABLE}."
        ) from None


def _create(path: Path) -> None:
    """It is on the disk before anything is sealed with it. Of two processes, the first one's stays."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as new:
        new.write(base64.b64encode(os.urandom(_KEY_BYTES)) + b"\n")
        new.flush()
        os.fsync(new.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(new.name, path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _parse(text: str, source: str) -> list[bytes]:
    keys = []
    for number, word in enumerate(words := text.split(","), 1):
        try:
            key = base64.b64decode(word.strip(), validate=True)
            problem = "" if len(key) == _KEY_BYTES else f"has {len(key)} bytes" if key else "is empty"
        except ValueError:
            problem = "is not base64"
        if problem:
            raise ConfigError(
                f"{f'key {number} of ' if len(words) > 1 else ''}{source} {problem}. "
                f"A key is {_KEY_BYTES} bytes in base64, and several have commas between them.\n"
                f"Copy it again, or make a first one with `{NEW_KEY}`."
            )
        keys.append(key)
    return keys

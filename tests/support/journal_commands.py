"""Running `watcher journal` and `watcher dead-letters` in this process."""

import contextlib
import io
import json
import re
from typing import NamedTuple

import pytest

from watcher.cli.app import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def table(self):
        return [re.split(r" {3,}", line) for line in self.out.splitlines()]


def command(journal, *words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([*words, "--journal", str(journal)])
    return Result(end.value.code or 0, out.getvalue(), err.getvalue())


def as_json(journal, *words):
    result = command(journal, *words, "-o", "json")
    assert result.status == 0, result
    return json.loads(result.out)

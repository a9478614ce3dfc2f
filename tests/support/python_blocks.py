"""Loading what a block of Python from the manual defines, without running what it does."""

import ast
import runpy
from pathlib import Path

from structlog.testing import capture_logs

from watcher import Cluster, Event, EventType, Watcher
from watcher.model.options import declared, option

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_EVENT = Event(EventType.CREATED, b"{}", None, (), 1, "watch")


def definitions(code: str) -> str:
    """Keep imports, classes, functions and constants. A value that takes a call to make becomes a mock."""
    compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    kept = []
    for node in ast.parse(code).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            if any(isinstance(part, ast.Call | ast.Attribute | ast.Await) for part in ast.walk(node)):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names = [target.id for target in targets if isinstance(target, ast.Name)]
                kept += [f"import unittest.mock; {name} = unittest.mock.MagicMock()" for name in names]
            else:
                kept.append(f"import contextlib\nwith contextlib.suppress(NameError): {ast.unparse(node)}")
        elif isinstance(node, _DEFINITIONS):
            kept.append(ast.unparse(node))
    return "\n".join(kept)


def check_python(code: str) -> None:
    """Examples that it imports must be on the path."""
    file = Path("block.py")
    file.write_text(definitions(code))
    defined = runpy.run_path(str(file), run_name="block")
    for node in ast.parse(code).body:
        if isinstance(node, ast.ClassDef) and issubclass(defined[node.name], Watcher):
            _check_options_and_hooks(defined[node.name])
            _check_attributes(defined[node.name], node)


def _check_options_and_hooks(cls: type[Watcher]) -> None:
    missing = {name for name, (_, value) in declared(cls).items() if value is option().default}
    # What the reader would give on the command line.
    given = {"kind": "Pod"} if "kind" in missing else {}
    for name in missing - {"kind"}:
        setattr(cls, name, option(None))
    with capture_logs() as warnings:
        cls.child_spec(journal=cls.journal or "state.db", **given)
    assert not warnings, warnings


def _check_attributes(cls: type[Watcher], node: ast.ClassDef) -> None:
    """The bodies of hooks do not run here, so look for uses of `self` that could not work."""
    attributes = [part for part in ast.walk(node) if isinstance(part, ast.Attribute)]
    assigned = {part.attr for part in attributes if isinstance(part.ctx, ast.Store)}
    known = {"self": [*dir(cls), *assigned, "event"], "self.event": dir(_EVENT), "self.cluster": dir(Cluster)}
    for part in attributes:
        owner = ast.unparse(part.value)
        assert part.attr in known.get(owner, [part.attr]), f"there is no {owner}.{part.attr}"

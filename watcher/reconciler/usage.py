"""Which methods a reconciler's code can call, read from that code without running it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_OURS = Path(__file__).parents[1]
_FRAMEWORK = ("watcher", "typing", "builtins")


def names_used(cls: type) -> set[str]:
    """Return the attribute names in the class's methods, and in the project's code that those refer to.

    The project is the top-level packages, or the folders, in which the class and its bases are written.
    """
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _FRAMEWORK]
    roots = {root for base in bases for root in _roots(base.__module__)}
    names: set[str] = set()
    seen: dict[int, object] = {}
    waiting: list[object] = [value for base in bases for value in vars(base).values()]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        waiting += _wrapped_by(value)
        if isinstance(value, FunctionType) and _is_within(value.__code__.co_filename, roots):
            names |= (own := set(_names_in(value.__code__)))
            waiting += _referred_to(value.__globals__, own, set())
        elif isinstance(value, type) and _is_within(_file_of(value.__module__), roots):
            waiting += (member for base in value.__mro__ for member in vars(base).values())
    return names


def _roots(module: str) -> Iterator[Path]:
    if paths := getattr(sys.modules.get(module.partition(".")[0]), "__path__", None):
        yield from map(Path, paths)
    elif file := _file_of(module):
        yield Path(file).parent


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _is_within(file: str, roots: set[Path]) -> bool:
    """A virtual environment may lie in the project's folder, and so may this package."""
    path = Path(file)
    return not path.is_relative_to(_OURS) and any(
        path.is_relative_to(root) and "site-packages" not in path.relative_to(root).parts for root in roots
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _referred_to(scope: dict[str, object], names: set[str], entered: set[str]) -> Iterator[object]:
    """Yield what the names can mean: `report` itself, and also `helpers.report`."""
    for value in (scope[name] for name in names & scope.keys()):
        if not isinstance(value, ModuleType):
            yield value
        elif value.__name__ not in entered:
            entered.add(value.__name__)
            yield from _referred_to(vars(value), names, entered)


def _wrapped_by(value: object) -> Iterator[object]:
    """Yield what a decorator, a partial or a table of functions holds."""
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
    elif isinstance(value, functools.partial | functools.partialmethod | functools.cached_property):
        yield value.func
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, dict | list | tuple):
        yield from filter(callable, value.values() if isinstance(value, dict) else value)
    yield inspect.getattr_static(value, "__wrapped__", None)

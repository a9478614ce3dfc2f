import importlib.util
import textwrap

import pytest

from watcher.model.errors import ConfigError


@pytest.fixture
def write(tmp_path):
    def write(text, name="rules.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def problems(write):
    """Returns what is wrong with a file, each as `LINE: TEXT`."""
    from watcher.rules.file import load

    def problems(text):
        path = write(text)
        with pytest.raises(ConfigError) as refusal:
            load(path)
        return [line.removeprefix(f"{path}:") for line in str(refusal.value).splitlines()[1:]]

    return problems


def pytest_pycollect_makemodule(module_path, parent):
    if importlib.util.find_spec("cel_expr_python") is None:
        return _Skipped.from_parent(parent, path=module_path)
    return None


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("the CEL library has no build for this platform", allow_module_level=True)

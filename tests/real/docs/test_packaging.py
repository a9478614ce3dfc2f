"""The package as a user installs it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.environment import ROOT

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def files_in(root):
    paths = (path for name in ("watcher", "handlers") for path in (root / name).rglob("[!.]*"))
    return {path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"}


def from_wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def from_git(source):
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "-", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_installed_pod_logger_runs_anywhere(python, cluster, api, namespace, tmp_path, requirement):
    source, site, empty, own = (tmp_path / name for name in ("source", "site", "empty", "own"))
    for name in ("watcher", "handlers", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--use-pep517", *OFFLINE, "--target", site]
    call(*install, requirement(source), cwd=tmp_path)
    shutil.rmtree(source)
    assert files_in(site) == files_in(ROOT), "name each data file under options.package_data in setup.cfg"
    empty.mkdir()
    (own / "handlers").mkdir(parents=True)
    (own / "handlers" / "__init__.py").touch()
    (own / "handlers" / "mine.py").write_text(
        "from watcher import Watcher\n"
        "class Mine(Watcher):\n"
        "    kind, existing = 'Pod', True\n"
        "    def handle_event(self, event_type, pod, state): self.log.info('mine saw it')"
    )
    api.create_pod(namespace, "web")

    # With -S no .pth file is read, so the editable install of the checkout is out of sight.
    env = {"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}", "KUBECONFIG": cluster.kubeconfig}
    arguments = ["handlers.pod_logger", "-n", namespace]
    module = python("-S", "-m", "watcher.run", *arguments, env=env, cwd=empty)
    script = python("-S", site / "bin" / "watcher", "run", *arguments, "handlers.mine", env=env, cwd=own)

    script.wait_for_stderr("mine saw it")
    for process in (module, script):
        process.wait_for_stdout()
        assert process.stop() == 0
        assert [(line["change"], line["name"]) for line in process.json_lines()] == [("created", "web")]
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "handlers", "watcher"}
    assert not (site / "handlers" / "__init__.py").exists()

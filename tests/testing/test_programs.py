import hashlib
import io
import os
import platform
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.receiver import Reply
from watcher.model.errors import ConfigError
from watcher.testing import conda, envtest
from watcher.testing.cache import InstallFailed
from watcher.testing.envtest import archive_for_this_machine
from watcher.testing.programs import PROGRAMS, find_program

INSTALLER = """
echo "$@" >> "$0.calls"
echo solving
/bin/mkdir -p "$4/bin"
for name in etcd kube-apiserver kubectl; do echo conda > "$4/bin/$name"; done
"""


def script(path: Path, text: str = "") -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o755)
    return path


def archive_of(names) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(f"controller-tools/envtest/{name}")
            member.size = len(b"envtest")
            tar.addfile(member, io.BytesIO(b"envtest"))
    return packed.getvalue()


@pytest.fixture(autouse=True)
def publish(monkeypatch, tmp_path, receiver):
    """Start from a bare machine, whose envtest archive comes from the receiver."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)

    def publish(content: bytes) -> None:
        archive = envtest.Archive(f"{receiver.url}/envtest.tar.gz", hashlib.sha512(content).hexdigest())
        monkeypatch.setattr(envtest, "archive_for_this_machine", lambda: archive)
        receiver.default = Reply(body=content)

    publish(archive_of(PROGRAMS))
    return publish


def test_assets_come_before_path_and_path_before_the_cache(monkeypatch, tmp_path):
    assert find_program("etcd").is_relative_to(tmp_path / "cache")
    on_path = script(tmp_path / "bin" / "etcd")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "assets"))
    assert find_program("etcd") == on_path
    asset = script(tmp_path / "assets" / "etcd")
    assert find_program("etcd") == asset


@pytest.mark.parametrize("tool", ["micromamba", "mamba", "conda"])
def test_conda_forge_comes_before_the_archive_and_reports_on_stderr(tool, tmp_path, receiver, capfd):
    script(tmp_path / "bin" / tool, INSTALLER)
    assert find_program("kubectl").read_text() == "conda\n"
    assert "--override-channels --channel conda-forge" in (tmp_path / "bin" / f"{tool}.calls").read_text()
    assert not receiver.requests
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "Installing" in printed.err
    assert "solving" in printed.err


def test_silent_installer_is_reported_on_while_it_runs(tmp_path, monkeypatch):
    go_on, reports = tmp_path / "go-on", []
    script(tmp_path / "bin" / "micromamba", f"until [ -e {go_on} ]; do /bin/sleep 0.01; done{INSTALLER}")

    def report(line):
        reports.append(line)
        if len(reports) == 3:
            go_on.touch()

    monkeypatch.setattr(conda, "PROGRESS_INTERVAL", 0.01)
    monkeypatch.setattr(conda, "report", report)
    assert find_program("kubectl").read_text() == "conda\n"
    assert all("still installing" in line for line in reports[1:3])


def test_download_says_how_much_has_come(monkeypatch, publish, capfd):
    publish(archive_of(PROGRAMS).ljust(2**20, b"\0"))
    monkeypatch.setattr(envtest, "PROGRESS_INTERVAL", 0)
    find_program("etcd")
    progress = [line for line in capfd.readouterr().err.splitlines() if line.endswith(" of 1.0 MiB")]
    assert len(set(progress)) > 1
    assert progress[-1] == "  1.0 of 1.0 MiB"


def test_callers_at_the_same_time_share_one_install(tmp_path):
    script(tmp_path / "bin" / "micromamba", INSTALLER)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(find_program, ["etcd"] * 8))) == 1
    assert len((tmp_path / "bin" / "micromamba.calls").read_text().splitlines()) == 1


def test_archive_replaces_what_a_failed_conda_install_left(tmp_path, receiver):
    script(tmp_path / "bin" / "micromamba", f"{INSTALLER}exit 1")
    receiver.reply_next(Reply(302, headers={"Location": f"{receiver.url}/moved"}))
    for name in PROGRAMS:
        assert find_program(name).read_text() == "envtest"
        assert os.access(find_program(name), os.X_OK)
    assert [request.path for request in receiver.requests] == ["/envtest.tar.gz", "/moved"]


def test_archive_with_another_hash_is_not_unpacked(tmp_path, receiver):
    receiver.reply_next(Reply(body=archive_of([*PROGRAMS, "extra"])))
    with pytest.raises(ConfigError, match="SHA-512"):
        find_program("etcd")
    assert not list(tmp_path.rglob("etcd"))


@pytest.mark.parametrize(("reply", "cause"), [(404, "HTTP 404"), (Reply(drop=True), "not be downloaded")])
def test_failed_download_names_the_cause_and_the_cure(receiver, reply, cause):
    receiver.reply_next(reply)
    with pytest.raises(ConfigError, match=f"(?s)none of micromamba.*{cause}.*KUBEBUILDER_ASSETS"):
        find_program("etcd")


def test_half_finished_install_is_done_again(publish):
    publish(archive_of(["etcd"]))
    with pytest.raises(ConfigError, match="holds no kube-apiserver"):
        find_program("etcd")
    publish(archive_of(PROGRAMS))
    assert find_program("kubectl").exists()


def test_unknown_program_is_named_with_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean kubectl"):
        find_program("kubctl")


@pytest.mark.parametrize(
    ("system", "machine", "target"),
    [
        ("Linux", "x86_64", "linux-amd64"),
        ("Linux", "aarch64", "linux-arm64"),
        ("Darwin", "x86_64", "darwin-amd64"),
        ("Darwin", "arm64", "darwin-arm64"),
    ],
)
def test_each_platform_has_a_pinned_archive(monkeypatch, system, machine, target):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    archive = archive_for_this_machine()
    assert archive.url.endswith(f"/envtest-v1.34.1/envtest-v1.34.1-{target}.tar.gz")
    assert len(bytes.fromhex(archive.sha512)) == 64


def test_platform_without_an_archive_is_named(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(InstallFailed, match="riscv64"):
        archive_for_this_machine()

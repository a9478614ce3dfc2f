"""Finding the programs of the control plane, and installing them when they are missing."""

import os
import shutil
from pathlib import Path

from watcher.model.errors import ConfigError, suggestion
from watcher.testing import conda, envtest
from watcher.testing.cache import InstallFailed, cached, report

PROGRAMS = ("etcd", "kube-apiserver", "kubectl")

_VERSION = "1.34.3"
_PACKAGES = (f"kubernetes-server={_VERSION}", f"kubernetes-client={_VERSION}", "etcd")


def find_program(name: str) -> Path:
    """Look in `KUBEBUILDER_ASSETS`, on `PATH` and in the user's cache, and install there as a last resort."""
    if name not in PROGRAMS:
        raise ConfigError(f"{name} is not a program of the control plane.{suggestion(name, PROGRAMS)}")
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    if found := (assets and shutil.which(name, path=assets)) or shutil.which(name):
        return Path(found).absolute()
    try:
        directory = cached("control-plane-1.34", _install)
    except (InstallFailed, OSError) as error:
        raise ConfigError(
            f"{name} was not found, and could not be installed: {error}.\n"
            "Installing needs a cache directory that can be written (XDG_CACHE_HOME), and a connection to "
            "conda-forge (with micromamba on PATH) or to github.com. Behind a proxy, set HTTPS_PROXY.\n"
            f"With no network, set KUBEBUILDER_ASSETS to a directory that has {', '.join(PROGRAMS)}."
        ) from None
    program = directory / "bin" / name
    if not program.is_file():
        raise ConfigError(f"{program} is missing. Remove {directory} to have it installed again.")
    return program


def _install(directory: Path) -> None:
    try:
        conda.install(directory, _PACKAGES)
    except InstallFailed as first:
        report(f"Falling back to the envtest archive: {first}")
        shutil.rmtree(directory, ignore_errors=True)
        try:
            envtest.install(directory, PROGRAMS)
        except InstallFailed as second:
            raise InstallFailed(f"{first}, and {second}") from second

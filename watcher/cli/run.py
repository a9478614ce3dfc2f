"""`watcher run`."""

from typing import Any

import click

from watcher.cli.flags import cluster_flags, cluster_of, options_of, process_flags, version, watcher_flags
from watcher.cli.logs import configure_logs
from watcher.cli.process import exit_on_signal, run_until_stopped
from watcher.cli.targets import specs_of
from watcher.supervision.supervisor import Supervisor


@click.command("run")
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...")
@watcher_flags
@cluster_flags
@process_flags
@version
def command(targets: tuple[str, ...], **flags: Any) -> None:
    """Run watchers until SIGTERM or Ctrl-C.

    A TARGET is a module, module:Class or a .py file. Try handlers.pod_logger.
    """
    exit_on_signal()
    configure_logs(flags["log_level"], flags["log_format"])
    specs = specs_of(targets, options_of(flags), cluster_of(flags))
    run_until_stopped(Supervisor(specs, lease=flags["lease"]), flags["listen"])

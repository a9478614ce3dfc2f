"""`watcher run`."""

from typing import Any

import click

from watcher.cli.contexts import supervisor_of
from watcher.cli.default_journal import default_journal
from watcher.cli.flags import clusters_flags, options_of, process_flags, version, watcher_flags
from watcher.cli.logs import configure_logs
from watcher.cli.process import exit_on_signal, run_until_stopped
from watcher.cli.targets import specs_of


@click.command("run")
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...")
@watcher_flags
@clusters_flags
@process_flags
@version
def command(targets: tuple[str, ...], **flags: Any) -> None:
    """Run watchers until SIGTERM or Ctrl-C.

    A TARGET is a module, module:Class, a .py file or a rules file. Try handlers.pod_logger.

    \b
    Examples:
      watcher run handlers.pod_logger -n default
      watcher run my_watcher.py --set max_attempts=5
      watcher run rules.yaml --journal /var/lib/alerts/journal.db
    """
    exit_on_signal()
    configure_logs(flags["log_level"], flags["log_format"])
    options = options_of(flags)
    options = {"journal": default_journal(options), **options}
    supervisor = supervisor_of(flags, lambda cluster: specs_of(targets, options, cluster))
    run_until_stopped(supervisor, flags["listen"])

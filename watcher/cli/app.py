"""The commands, and how an error becomes a message and an exit status."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from watcher.cli.flags import version
from watcher.model.errors import ConfigError, WatcherError
from watcher.model.logs import format_traceback

_COMMANDS = ("run", "serve", "install", "watch", "echo", "journal", "pending", "dead-letters", "manifests")
_CALLERS = ("watcher", "click", "importlib", "concurrent")


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"watcher.cli.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands)
@version
def commands() -> None:
    """React to changes in a Kubernetes cluster without losing any."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    execute(commands, "watcher", arguments)


def execute(command: click.Command, name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        looks: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
        sys.exit(command.main(arguments, prog_name=name, standalone_mode=False, **looks))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:
        # click takes any EOFError for the end of a prompt, even one from the user's code.
        cause = error.__cause__
        click.echo(_traceback(cause) if isinstance(cause, EOFError) else "Aborted!", err=True)
        sys.exit(1)
    except WatcherError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except Exception as error:
        click.echo(_traceback(error), err=True)
        sys.exit(1)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            # The interpreter flushes once more as it exits, and would change the status if that failed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _traceback(error: BaseException) -> str:
    """Begin at the user's own code, if the error passed through any."""
    step = error.__traceback__
    while step and step.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _CALLERS:
        step = step.tb_next
    # A syntax error has no frame in the user's file, and names the place itself.
    return format_traceback(error.with_traceback(step) if step or isinstance(error, SyntaxError) else error)

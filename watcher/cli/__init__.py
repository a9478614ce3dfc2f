"""The `watcher` command."""

from watcher.cli.app import main

__all__ = ["main"]

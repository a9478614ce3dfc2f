"""`python -m watcher.run TARGET...`, the same as `watcher run`."""

from watcher.cli.app import execute
from watcher.cli.run import command

if __name__ == "__main__":
    execute(command, "python -m watcher.run")

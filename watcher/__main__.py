"""`python -m watcher`, the same as `watcher`."""

from watcher.cli import main

if __name__ == "__main__":
    main()

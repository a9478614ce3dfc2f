"""The `Watcher` behaviour, and the threads and rules that run it."""

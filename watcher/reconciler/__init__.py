"""Reconcilers, and the caches of other kinds that any watcher can have."""

"""One watcher for each destination, whose events are the notifications in its outbox."""

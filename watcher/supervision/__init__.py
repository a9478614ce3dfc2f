"""Starting, restarting and stopping watchers, and saying how they are."""

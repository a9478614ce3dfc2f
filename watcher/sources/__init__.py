"""Where changes come from: kinds and namespaces, the outbox, and the caches of other kinds."""

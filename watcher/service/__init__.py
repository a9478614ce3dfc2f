"""Health, metrics and manifests, all read from status and options."""

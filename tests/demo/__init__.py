"""`make demo`: what the project promises, shown and checked on a control plane that lasts for one run."""

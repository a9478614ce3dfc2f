"""The journal: known objects, undelivered events and the position, over memory or SQL."""

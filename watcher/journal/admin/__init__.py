"""Finding, inspecting and mending journals from outside their watchers."""

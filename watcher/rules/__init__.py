"""Alerts from a YAML file, with conditions in CEL. See docs/rules.md."""

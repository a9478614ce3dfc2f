"""The journal in SQLite and PostgreSQL."""

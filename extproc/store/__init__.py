"""SQL storage, the same on SQLite and PostgreSQL."""

"""Alembic's scripts. `registry.database` applies them whenever it opens a registry."""

"""Run by Alembic, inside the transaction that `registry.database` has begun."""

if __name__ == "env_py":  # Alembic's name for it; any other import must do nothing
    from alembic import context

    context.configure(connection=context.config.attributes["connection"])
    context.run_migrations()

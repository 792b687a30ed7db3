"""Opens the registry's database, SQLite or PostgreSQL, and brings its schema up to date."""

import functools
from pathlib import Path

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from conf.errors import InputError

AWAY = sql.exc.OperationalError, sql.exc.InterfaceError  # what a query raises while the database cannot be reached

# Two processes that open a new registry at once must not both create it.
_LOCKS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(5347)"}


@functools.cache
def connect(url: str) -> sql.Engine:
    try:
        address = sql.make_url(url)
        backend = address.get_backend_name()
    except sql.exc.ArgumentError:
        backend = None
    if backend not in _LOCKS:
        raise InputError("SEATRIAL_REGISTRY must be a sqlite:/// or a postgresql:// URL.")
    try:
        if backend == "sqlite":
            Path(address.database or "").parent.mkdir(parents=True, exist_ok=True)
            engine = sql.create_engine(address, connect_args={"timeout": 60})
        else:
            engine = sql.create_engine(address, pool_pre_ping=True)
        with engine.begin() as connection:
            connection.exec_driver_sql(_LOCKS[backend])
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "registry:migrations")
            command.upgrade(config, "head")
    except ImportError:
        raise InputError("A PostgreSQL registry needs Seatrial's postgres extra: install it.") from None
    except CommandError as error:
        raise InputError(f"The registry {address} is from a newer release ({error}): upgrade.") from None
    except sql.exc.DBAPIError as error:
        raise InputError(f"The registry {address} does not open: {str(error.orig).splitlines()[0]}.") from None
    return engine


def insert(engine: sql.Engine, table: sql.Table) -> sqlite.Insert | postgresql.Insert:
    """Returns an INSERT that takes an ON CONFLICT clause."""
    return (sqlite if engine.dialect.name == "sqlite" else postgresql).insert(table)

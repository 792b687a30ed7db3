"""Locks that work across machines, and that a killed holder gives up by falling silent."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

import sqlalchemy as sql

from registry.database import insert
from registry.tables import leases

TTL_S = 20.0


@contextlib.contextmanager
def lease(engine: sql.Engine, name: str, wait: bool = True, ttl_s: float = TTL_S) -> Iterator[bool]:
    """Yields whether the lease is held, which with `wait` it always is."""
    holder, released = secrets.token_hex(8), threading.Event()
    mine = leases.c.name == name, leases.c.holder == holder

    def take() -> bool:
        values = {"holder": holder, "expires_at": time.time() + ttl_s}
        statement = insert(engine, leases).values(name=name, **values)
        statement = statement.on_conflict_do_update(
            index_elements=["name"], set_=values, where=leases.c.expires_at < time.time()
        )
        with engine.begin() as connection:
            return connection.execute(statement.returning(leases.c.name)).first() is not None

    def renew() -> None:
        while not released.wait(ttl_s / 5):
            with contextlib.suppress(sql.exc.OperationalError), engine.begin() as connection:
                connection.execute(leases.update().where(*mine).values(expires_at=time.time() + ttl_s))

    while not take():
        if not wait:
            yield False
            return
        time.sleep(0.25)
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield True
    finally:
        released.set()
        with engine.begin() as connection:
            connection.execute(leases.delete().where(*mine))

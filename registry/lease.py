"""Locks that work across machines, and that a killed holder gives up by falling silent.

They are fenced: each write to the registry first proves, in the same transaction, that the writer's leases are still
its own. So a holder that paused, and was replaced meanwhile, changes nothing when it wakes.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import sqlalchemy as sql

from conf.errors import CheckError
from registry.database import AWAY, insert
from registry.tables import leases

TTL_S = 20.0


class LeaseLostError(CheckError):
    pass


@dataclass(frozen=True)
class _Lease:
    engine: sql.Engine
    name: str
    holder: str
    ttl_s: float

    def take(self) -> bool:
        values = {"holder": self.holder, "expires_at": time.time() + self.ttl_s}
        statement = insert(self.engine, leases).values(name=self.name, **values)
        statement = statement.on_conflict_do_update(
            index_elements=["name"], set_=values, where=leases.c.expires_at < time.time()
        )
        with self.engine.begin() as connection:
            return connection.execute(statement.returning(leases.c.name)).first() is not None

    def renew(self, connection: sql.Connection) -> None:
        """Extends the lease. Its row then stays locked until the transaction ends, so no one can take it over."""
        if not connection.execute(
            leases.update().filter(self._own).values(expires_at=time.time() + self.ttl_s)
        ).rowcount:
            raise LeaseLostError(f"This process paused for too long, and another has taken over {self.name}.")

    def keep(self, released: threading.Event) -> None:
        with contextlib.suppress(LeaseLostError):
            while not released.wait(self.ttl_s / 5):
                with contextlib.suppress(*AWAY), self.engine.begin() as connection:
                    self.renew(connection)

    def release(self) -> None:
        with contextlib.suppress(*AWAY), self.engine.begin() as connection:  # or it runs out by itself
            connection.execute(leases.delete().where(self._own))

    @property
    def _own(self) -> sql.ColumnElement[bool]:
        return (leases.c.name == self.name) & (leases.c.holder == self.holder)


_held: ContextVar[tuple[_Lease, ...]] = ContextVar("held", default=())


@contextlib.contextmanager
def lease(engine: sql.Engine, name: str, wait: bool = True, ttl_s: float | None = None) -> Iterator[bool]:
    """Yields whether the lease is held, which with `wait` it always is."""
    mine, released, outer = _Lease(engine, name, secrets.token_hex(8), ttl_s or TTL_S), threading.Event(), _held.get()
    while not mine.take():
        if not wait:
            yield False
            return
        time.sleep(0.25)
    threading.Thread(target=mine.keep, args=[released], daemon=True).start()
    _held.set((*outer, mine))
    try:
        yield True
    finally:
        _held.set(outer)
        released.set()
        mine.release()


@contextlib.contextmanager
def fenced(engine: sql.Engine) -> Iterator[sql.Connection]:
    """Yields a transaction. Raises LeaseLostError if a lease that this thread took is no longer its own."""
    with engine.begin() as connection:
        for held in _held.get():
            held.renew(connection)
        yield connection


def check_leases() -> None:
    """Raises LeaseLostError like `fenced`. It goes before a change outside the registry, and gives it a full term."""
    if held := _held.get():
        with fenced(held[0].engine):
            pass


def held_names(engine: sql.Engine, prefix: str) -> set[str]:
    """Returns what follows `prefix` in the names of the leases that anyone holds now."""
    query = sql.select(leases.c.name).where(leases.c.name.startswith(prefix), leases.c.expires_at >= time.time())
    with engine.connect() as connection:
        return {name.removeprefix(prefix) for name in connection.execute(query).scalars()}

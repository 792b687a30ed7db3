"""The text behind preference votes. An exchange is kept for a day; a pair that a vote made of two stays."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sql

from registry.database import insert
from registry.tables import exchanges, pairs

KEPT_S = 24 * 3600
PAGE = 500  # rows read at a time, so that an export holds no lock while its client reads


class Preferences:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def keep(self, request: str, submission: str, messages: Sequence[Mapping[str, object]], reply: str) -> None:
        row = {"request": request, "submission": submission, "messages": messages, "reply": reply}
        with self._engine.begin() as connection:
            connection.execute(exchanges.insert().values(**row, time=time.time()))

    def pair(self, key: str, name: str, winner: str | None, loser: str | None) -> bool:
        """Returns whether both requests were kept, and had the same messages."""
        with self._engine.begin() as connection:
            query = exchanges.select().where(exchanges.c.request.in_([winner, loser]))
            found = {row.request: row for row in connection.execute(query)}
            if len(found) < 2 or found[winner].messages != found[loser].messages:
                return False
            sides = {"chosen": found[winner].reply, "rejected": found[loser].reply}
            row = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
            values = {"name": name, "row": {"prompt": found[winner].messages} | row}
            statement = insert(self._engine, pairs).values(key=key, **values)
            connection.execute(statement.on_conflict_do_update(index_elements=["key"], set_=values))
        return True

    def lines(self, name: str) -> Iterator[str]:
        query, last = pairs.select().where(pairs.c.name == name).order_by(pairs.c.key).limit(PAGE), ""
        while True:
            with self._engine.connect() as connection:
                rows = connection.execute(query.where(pairs.c.key > last)).all()
            if not rows:
                return
            yield from (json.dumps(found.row, ensure_ascii=False) + "\n" for found in rows)
            last = rows[-1].key

    def forget_old(self, now: float) -> None:
        with self._engine.begin() as connection:
            connection.execute(exchanges.delete().where(exchanges.c.time < now - KEPT_S))

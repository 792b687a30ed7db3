"""The wanted state and its history. A status never changes without a stored reason."""

import logging
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, Unpack

import sqlalchemy as sql

from conf.errors import InputError
from conf.load import flatten
from conf.schema import Settings, StoredSettings
from registry.database import connect, insert
from registry.lease import fenced
from registry.submission import NEXT, Cause, Event, Status, Submission, SubmissionUpdate
from registry.tables import entries, events, submissions, votes

log = logging.getLogger("seatrial")

SUBMISSION_SECTIONS = "quant", "engine", "chat", "serve", "stress", "quality", "slo", "rollout", "decision"

ANNOUNCED = "status", "flag"  # the types of event that the webhook hears

Evidence = Mapping[str, object]  # the figures behind an event
_EVENTS = sql.select(*(events.c[field.name] for field in fields(Event)))


class UnknownSubmissionError(InputError):
    pass


def stored_form(settings: Settings) -> StoredSettings:
    return {key: value for key, value in flatten(settings).items() if key.split(".")[0] in SUBMISSION_SECTIONS}


class Registry:
    def __init__(self, url: str) -> None:
        self.engine = connect(url)

    def create(self, model: str, name: str, precision: str, settings: Settings, confined: bool = False) -> Submission:
        now, id = time.time(), f"{name}-{precision}-{secrets.token_hex(4)}"
        row = {"id": id, "name": name, "precision": precision, "kind": settings.kind, "model": model}
        row |= {"status": Status.PENDING, "reason": "Submitted."}
        with fenced(self.engine) as connection:
            connection.execute(
                submissions.insert()
                .values(**row, confined=confined, stored_settings=stored_form(settings), figures={})
                .values(ramp=1.0, strikes=0, attempts=0, created_at=now, changed_at=now)
            )
            connection.execute(_event(id, "status", Status.PENDING, "Submitted."))
        return self.get(id)

    def get(self, id: str) -> Submission:
        if not (found := self._select(submissions.c.id == id) if id.isprintable() else []):
            raise UnknownSubmissionError(f"There is no submission {id!r}: `seatrial status` lists their ids.")
        return found[0]

    def find(
        self, statuses: Collection[Status] = tuple(Status), name: str | None = None, newest: int | None = None
    ) -> list[Submission]:
        """Returns the matching submissions, oldest first."""
        named = [submissions.c.name == name] if name else []
        return self._select(submissions.c.status.in_(statuses), *named, newest=newest)

    def counts(self) -> dict[str, int]:
        """Returns the number of submissions of each status."""
        query = sql.select(submissions.c.status, sql.func.count()).group_by(submissions.c.status)
        with self.engine.connect() as connection:
            return dict(connection.execute(query).tuples().all())

    def _select(self, *conditions: sql.ColumnElement[bool], newest: int | None = None) -> list[Submission]:
        query = submissions.select().where(*conditions).order_by(submissions.c.created_at.desc()).limit(newest)
        with self.engine.connect() as connection:
            rows = connection.execute(query).mappings()
            return [Submission(**{**row, "status": Status(row["status"])}) for row in rows][::-1]

    def update(self, id: str, **values: Unpack[SubmissionUpdate]) -> None:
        """Changes anything but the status. `figures` are added to those already there."""
        with fenced(self.engine) as connection:
            if "figures" in values:
                values["figures"] = _locked(connection, id, "figures") | values["figures"]
            connection.execute(submissions.update().where(submissions.c.id == id).values(**values))

    def move(
        self, id: str, status: Status, reason: str, figures: Evidence | None = None, ramp: float | None = None
    ) -> bool:
        """Changes the status, if the present one allows it. Of two racing callers, one gets True."""
        sources = [source for source, targets in NEXT.items() if status in targets]
        change = (
            submissions.update()
            .where(submissions.c.id == id, submissions.c.status.in_(sources))
            .values(status=status, reason=reason, changed_at=time.time(), flags={}, strikes=0)
            .values(ramped_at=time.time(), is_paused=False)
        )
        if ramp is not None:
            change = change.values(ramp=ramp)
        with fenced(self.engine) as connection:
            if moved := bool(connection.execute(change).rowcount):
                connection.execute(_event(id, "status", status, reason, figures=figures))
        return moved

    def flag(self, id: str, cause: Cause, message: str | None, figures: Evidence | None = None) -> None:
        """Raises or rewords a flag, or with no `message` clears it. Raising and clearing each leave an event."""
        with fenced(self.engine) as connection:
            flags = _locked(connection, id, "flags")
            before = flags.pop(cause, None)
            if message:
                flags[cause] = message
            connection.execute(submissions.update().where(submissions.c.id == id).values(flags=flags))
            if bool(before) != bool(message):
                name, text = ("flagged", message) if message else ("cleared", f"This no longer holds: {before}")
                connection.execute(_event(id, "flag", name, text, figures={"cause": cause, **(figures or {})}))

    def log(
        self, id: str, type: str, name: str, message: str, seconds: float | None = None, figures: Evidence | None = None
    ) -> None:
        with fenced(self.engine) as connection:
            connection.execute(_event(id, type, name, message, seconds, figures))

    def events(self, id: str, most: int = 200) -> list[Event]:
        """Returns the submission's history, oldest first. Of its checks, only the latest `most` are there."""
        mine = _EVENTS.where(events.c.submission == id)
        checks = mine.where(events.c.type == "check").order_by(events.c.id.desc()).limit(most)
        with self.engine.connect() as connection:
            rows = [row for q in (mine.where(events.c.type != "check"), checks) for row in connection.execute(q)]
        return [Event(*row) for row in sorted(rows, key=lambda row: row.id)]

    def unsent_events(self, most: int) -> list[Event]:
        """Returns the oldest events that the webhook is yet to hear."""
        with self.engine.connect() as connection:
            return [
                Event(*row)
                for row in connection.execute(_EVENTS.where(events.c.is_unsent).order_by(events.c.id).limit(most))
            ]

    def mark_sent(self, ids: Collection[int]) -> None:
        with fenced(self.engine) as connection:
            connection.execute(events.update().where(events.c.id.in_(ids)).values(is_unsent=False))

    def vote(self, key: str, name: str, winner: str | None, loser: str | None) -> None:
        values = {"name": name, "winner": winner, "loser": loser, "time": time.time()}
        statement = insert(self.engine, votes).values(key=key, **values)
        with fenced(self.engine) as connection:
            connection.execute(statement.on_conflict_do_update(index_elements=["key"], set_=values))

    def tallies(self) -> dict[str, dict[tuple[str | None, str | None], int]]:
        """Returns, for each name, the number of votes for each pair of winner and loser."""
        columns = votes.c.name, votes.c.winner, votes.c.loser
        result: dict[str, dict[tuple[str | None, str | None], int]] = {}
        with self.engine.connect() as connection:
            for name, winner, loser, count in connection.execute(
                sql.select(*columns, sql.func.count()).group_by(*columns)
            ):
                result.setdefault(name, {})[winner, loser] = count
        return result

    def statuses_of_voted(self) -> dict[str, str]:
        """Returns the status of each submission whose name has votes."""
        query = sql.select(submissions.c.id, submissions.c.status).where(
            submissions.c.name.in_(sql.select(votes.c.name))
        )
        with self.engine.connect() as connection:
            return dict(connection.execute(query).tuples().all())

    def entry(self, key: str) -> Any:
        """Returns the JSON value that is stored under `key`, or None."""
        with self.engine.connect() as connection:
            return connection.execute(sql.select(entries.c.value).where(entries.c.key == key)).scalar()

    def set_entry(self, key: str, value: object) -> None:
        """Stores a JSON value under `key`. None removes it."""
        upsert = insert(self.engine, entries).values(key=key, value=value)
        upsert = upsert.on_conflict_do_update(index_elements=["key"], set_={"value": value})
        with fenced(self.engine) as connection:
            connection.execute(entries.delete().where(entries.c.key == key) if value is None else upsert)

    def secret(self) -> str:
        """Signs request ids, and lets Seatrial's own stress checks past the gateway."""
        statement = insert(self.engine, entries).values(key="secret", value=f"s{secrets.token_hex(32)}")
        with fenced(self.engine) as connection:
            connection.execute(statement.on_conflict_do_nothing())
        return self.entry("secret")


def _locked(connection: sql.Connection, id: str, name: str) -> Any:
    """Returns a JSON column of the submission, and locks its row. That takes a write, as SQLite has no FOR UPDATE."""
    column = submissions.c[name]
    touch = submissions.update().where(submissions.c.id == id).values({name: column})
    return connection.execute(touch.returning(column)).scalar_one()


def _event(
    id: str, type: str, name: str, message: str, seconds: float | None = None, figures: Evidence | None = None
) -> sql.Insert:
    if type != "stage":  # whoever runs a stage logs it
        log.debug(f"{id}: {type} {name}: {message}")
    details = {"seconds": seconds, "figures": figures or {}, "is_unsent": type in ANNOUNCED}
    return events.insert().values(submission=id, time=time.time(), type=type, name=name, message=message, **details)

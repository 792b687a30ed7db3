"""Adds a flag for each cause, rollouts that can pause, and the queue of events for the webhook."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, column, false, select, table

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("submissions", Column("flags", JSON, nullable=False, server_default="{}"))
    op.add_column("submissions", Column("is_paused", Boolean, nullable=False, server_default=false()))
    op.add_column("submissions", Column("ramped_at", Double, nullable=False, server_default="0"))
    op.add_column("events", Column("is_unsent", Boolean, nullable=False, server_default=false(), index=True))

    rows = table("submissions", column("flags", JSON), *map(column, ("id", "flag", "ramped_at", "changed_at")))
    op.execute(rows.update().values(ramped_at=rows.c.changed_at))
    for id, flag in op.get_bind().execute(select(rows.c.id, rows.c.flag).where(rows.c.flag.is_not(None))).all():
        op.execute(rows.update().where(rows.c.id == id).values(flags={"checks": flag}))
    op.drop_column("submissions", "flag")

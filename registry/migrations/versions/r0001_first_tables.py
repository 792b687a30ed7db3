"""The first tables."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "submissions",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        Column("precision", Text, nullable=False),
        Column("kind", Text),
        Column("status", Text, nullable=False, index=True),
        Column("reason", Text, nullable=False),
        Column("flag", Text),
        Column("model", Text, nullable=False),
        Column("confined", Boolean, nullable=False),
        Column("stored_settings", JSON, nullable=False),
        Column("artifact_hash", Text),
        Column("figures", JSON, nullable=False),
        Column("ramp", Double, nullable=False),
        Column("strikes", Integer, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("changed_at", Double, nullable=False),
        Column("checked_at", Double),
    )
    op.create_table(
        "events",
        Column("id", Integer, primary_key=True),
        Column("submission", Text, ForeignKey("submissions.id"), nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("type", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("message", Text, nullable=False),
        Column("seconds", Double),
        Column("figures", JSON, nullable=False),
    )
    op.create_table(
        "votes",
        Column("key", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        Column("winner", Text, ForeignKey("submissions.id")),
        Column("loser", Text, ForeignKey("submissions.id")),
        Column("time", Double, nullable=False),
    )
    op.create_table(
        "exchanges",
        Column("request", Text, primary_key=True),
        Column("submission", Text, ForeignKey("submissions.id"), nullable=False),
        Column("messages", JSON, nullable=False),
        Column("reply", JSON, nullable=False),
        Column("time", Double, nullable=False, index=True),
    )
    op.create_table(
        "pairs",
        Column("key", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        Column("row", JSON, nullable=False),
    )
    op.create_table(
        "leases",
        Column("name", Text, primary_key=True),
        Column("holder", Text, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "entries",
        Column("key", Text, primary_key=True),
        Column("value", JSON, nullable=False),
    )

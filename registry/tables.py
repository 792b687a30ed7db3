"""The registry's tables. Every change to them needs a revision in `migrations/versions`."""

from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, MetaData, Table, Text, false

metadata = MetaData()

submissions = Table(
    "submissions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("precision", Text, nullable=False),
    Column("kind", Text),
    Column("status", Text, nullable=False, index=True),
    Column("reason", Text, nullable=False),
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
    Column("flags", JSON, nullable=False, server_default="{}"),
    Column("is_paused", Boolean, nullable=False, server_default=false()),
    Column("ramped_at", Double, nullable=False, server_default="0"),
)

events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("submission", Text, ForeignKey("submissions.id"), nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("type", Text, nullable=False),  # see `registry.submission.Event`
    Column("name", Text, nullable=False),  # which status, stage or verdict
    Column("message", Text, nullable=False),
    Column("seconds", Double),
    Column("figures", JSON, nullable=False),
    Column("is_unsent", Boolean, nullable=False, server_default=false(), index=True),  # the webhook is yet to hear it
)

votes = Table(
    "votes",
    metadata,
    Column("key", Text, primary_key=True),  # its request ids: a second vote on them replaces the first
    Column("name", Text, nullable=False, index=True),
    Column("winner", Text, ForeignKey("submissions.id")),  # NULL for a thumb down
    Column("loser", Text, ForeignKey("submissions.id")),  # NULL for a thumb up
    Column("time", Double, nullable=False),
)

exchanges = Table(  # kept for a while, where chat.keep_text is on
    "exchanges",
    metadata,
    Column("request", Text, primary_key=True),
    Column("submission", Text, ForeignKey("submissions.id"), nullable=False),
    Column("messages", JSON, nullable=False),
    Column("reply", JSON, nullable=False),
    Column("time", Double, nullable=False, index=True),
)

pairs = Table(  # two exchanges that a vote compared, under the vote's key
    "pairs",
    metadata,
    Column("key", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("row", JSON, nullable=False),
)

leases = Table(
    "leases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)

entries = Table(
    "entries",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)

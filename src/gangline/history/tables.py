"""The tables as the latest migration leaves them. model/history.py describes the columns."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text

REVISION = "1"

metadata = MetaData()

# SQLite stores rows by their key only if its type is spelled INTEGER, which has 64 bits there.
_ID = BigInteger().with_variant(Integer, "sqlite")


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _partial(name: str, column: Column[Any], condition: Any) -> Index:
    return Index(name, column, sqlite_where=condition, postgresql_where=condition)


jobs = Table(
    "jobs",
    metadata,
    Column("id", _ID, primary_key=True, autoincrement=False),
    *_required(Text, "namespace", "name", "alias", "kind", "queue"),
    *_required(BigInteger, "priority"),
    *_required(Double, "submitted", "stated_seconds", "as_of"),
    Column("ended", Double),
    Index("jobs_by_name", "name"),
    Index("jobs_by_alias", "alias"),
    Index("jobs_by_submission", "submitted"),
    Index("jobs_by_end", "ended"),
)

runs = Table(
    "runs",
    metadata,
    Column("uid", Text, primary_key=True),
    *_required(BigInteger, "job"),
    *_required(Text, "pod", "node", "queue", "namespace", "model", "devices", "outcome", "reason"),
    *_required(Double, "gpus", "claimed_gpus", "started"),
    *_required(Boolean, "estimated"),
    Column("claims", Text),
    Column("ended", Double),
    Column("lost_from", Double),
    Index("runs_by_job", "job"),
    # It has all that `usage` reads, in the order of its groups, so that report never sorts.
    Index("runs_for_usage", "queue", "namespace", "model", "ended", "started", "gpus", "lost_from"),
)
_partial("runs_open", runs.c.uid, runs.c.ended.is_(None))
_partial("runs_by_claims", runs.c.claims, runs.c.claims.is_not(None))

events = Table(
    "events",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("key", Text, primary_key=True),
    *_required(Double, "at"),
    *_required(Text, "reason", "message", "pod", "beneficiary"),
)

# Its one row says until when a scheduler has recorded. Running pods count until then.
progress = Table("progress", metadata, *_required(Double, "recorded_until"))

# No scheduler recorded in these spans, or one dropped records.
gaps = Table(
    "gaps",
    metadata,
    Column("since", Double, primary_key=True),
    *_required(Double, "until"),
    *_required(BigInteger, "dropped"),
)

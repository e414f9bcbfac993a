"""Create the first tables. A released migration is never edited."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    job_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "jobs",
        sa.Column("id", job_id, primary_key=True, autoincrement=False),
        *_required(sa.Text, "namespace", "name", "alias", "kind", "queue"),
        *_required(sa.BigInteger, "priority"),
        *_required(sa.Double, "submitted", "stated_seconds", "as_of"),
        sa.Column("ended", sa.Double),
    )
    op.create_index("jobs_by_name", "jobs", ["name"])
    op.create_index("jobs_by_alias", "jobs", ["alias"])
    op.create_index("jobs_by_submission", "jobs", ["submitted"])
    op.create_index("jobs_by_end", "jobs", ["ended"])

    op.create_table(
        "runs",
        sa.Column("uid", sa.Text, primary_key=True),
        *_required(sa.BigInteger, "job"),
        *_required(sa.Text, "pod", "node", "queue", "namespace", "model"),
        *_required(sa.Text, "devices", "outcome", "reason"),
        *_required(sa.Double, "gpus", "claimed_gpus", "started"),
        *_required(sa.Boolean, "estimated"),
        sa.Column("claims", sa.Text),
        sa.Column("ended", sa.Double),
        sa.Column("lost_from", sa.Double),
    )
    op.create_index("runs_by_job", "runs", ["job"])
    summed = ["queue", "namespace", "model", "ended", "started", "gpus", "lost_from"]
    op.create_index("runs_for_usage", "runs", summed)
    for name, column, where in (
        ("runs_open", "uid", sa.text("ended IS NULL")),
        ("runs_by_claims", "claims", sa.text("claims IS NOT NULL")),
    ):
        op.create_index(name, "runs", [column], sqlite_where=where, postgresql_where=where)

    op.create_table(
        "events",
        sa.Column("job", sa.BigInteger, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        *_required(sa.Double, "at"),
        *_required(sa.Text, "reason", "message", "pod", "beneficiary"),
    )
    op.create_table("progress", *_required(sa.Double, "recorded_until"))
    op.execute("INSERT INTO progress VALUES (0)")
    op.create_table(
        "gaps",
        sa.Column("since", sa.Double, primary_key=True),
        *_required(sa.Double, "until"),
        *_required(sa.BigInteger, "dropped"),
    )

"""Merges records into the tables.

A record that comes twice changes nothing, and two replicas' records agree in either order, to
within half a second.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy.dialects import postgresql, sqlite

from gangline.history.tables import events, gaps, jobs, progress, runs
from gangline.model.history import Batch, Census, Outcome

_SHORTEST_GAP = 10.0  # seconds
_STAMP_SECONDS = 0.5  # a time from an object's stamp may be off by this, so it corrects only more
_KEYS_AT_ONCE = 2000


def least(a: Any, b: Any) -> sa.ColumnElement[Any]:
    return sa.case((a < b, a), else_=b)


def greatest(a: Any, b: Any) -> sa.ColumnElement[Any]:
    return sa.case((a > b, a), else_=b)


def store(connection: sa.Connection, batch: Batch) -> None:
    dialect = connection.dialect.name
    if dialect == "postgresql":  # or a replica that is paused while it has the lock stops the other
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
    # Replicas take turns at this row, so they cannot deadlock over the others.
    before = connection.execute(sa.select(progress).with_for_update()).scalar_one()
    if batch.census:
        _close_missing(connection, batch.census, before, batch.at)
    merges = _merges(dialect)
    for table, records in ((jobs, batch.jobs), (runs, batch.runs), (events, batch.events)):
        if records:
            connection.execute(merges[table], [asdict(record) for record in records])
    connection.execute(merges[progress], {"at": batch.at})


def expire(connection: sa.Connection, before: float) -> bool:
    """This deletes some of the jobs that ended before a time. It says whether more may remain."""
    connection.execute(sa.select(progress).with_for_update())
    query = sa.select(jobs.c.id).where(jobs.c.ended < before).limit(_KEYS_AT_ONCE)
    old = connection.scalars(query).all()
    for column in (runs.c.job, events.c.job, jobs.c.id) if old else ():
        connection.execute(column.table.delete().where(column.in_(old)))
    connection.execute(gaps.delete().where(gaps.c.until < before))
    return len(old) == _KEYS_AT_ONCE


@cache
def _merges(dialect: str) -> dict[sa.Table, Any]:
    insert: Any = postgresql.insert if dialect == "postgresql" else sqlite.insert
    job, run, gap, at = (
        insert(jobs),
        insert(runs),
        insert(gaps),
        sa.bindparam("at", type_=sa.Double),
    )
    latest = ("queue", "priority", "stated_seconds", "as_of", "ended")
    return {
        jobs: job.on_conflict_do_update(
            index_elements=["id"],
            set_={name: job.excluded[name] for name in latest},
            where=job.excluded.as_of >= jobs.c.as_of,
        ),
        runs: run.on_conflict_do_update(index_elements=["uid"], set_=_merged_run(run.excluded)),
        events: insert(events).on_conflict_do_nothing(),
        gaps: gap.on_conflict_do_nothing(),
        progress: progress.update().where(progress.c.recorded_until < at).values(recorded_until=at),
    }


def _merged_run(new: Any) -> dict[str, Any]:
    """A replica can only see things late, so the earlier time wins. Any time beats an estimate."""
    old = runs.c
    open_or_guessed = old.ended.is_(None) | old.estimated
    ends = ~new.estimated & (open_or_guessed | (new.ended < old.ended - _STAMP_SECONDS))
    # One replica may have seen the eviction, and the other only that the pod had gone.
    explains = (new.outcome == Outcome.EVICTED.value) | (old.outcome == Outcome.DELETED.value)
    explains = ~new.estimated & (open_or_guessed | (explains & new.ended.is_not(None)))
    # A pod's claims can arrive after the pod, and one that is found finished has none left.
    holds_more = new.gpus > old.gpus
    taken_if = {
        ("ended", "estimated"): ends,
        ("outcome", "reason"): explains,
        ("gpus", "model", "devices", "claims", "claimed_gpus"): holds_more,
        ("started",): new.started < old.started - _STAMP_SECONDS,
        ("lost_from",): old.lost_from.is_(None),
        ("job", "queue"): (old.job < 0) & (new.job >= 0),
    }
    return {
        name: sa.case((condition, new[name]), else_=old[name])
        for names, condition in taken_if.items()
        for name in names
    }


def _close_missing(connection: sa.Connection, census: Census, before: float, now: float) -> None:
    """What went while nothing was recorded ends when it was last known to be there."""
    last = min(before, now)
    running = connection.scalars(sa.select(runs.c.uid).where(runs.c.ended.is_(None))).all()
    close = runs.update().where(runs.c.ended.is_(None))
    close = close.values(
        ended=greatest(runs.c.started, last), estimated=True, outcome=Outcome.UNKNOWN.value
    )
    for some in _parts([uid for uid in running if uid not in census.pods]):
        connection.execute(close.where(runs.c.uid.in_(some)))
    unfinished = connection.scalars(sa.select(jobs.c.id).where(jobs.c.ended.is_(None))).all()
    close = jobs.update().values(ended=greatest(jobs.c.submitted, last))
    for some in _parts([job for job in unfinished if job not in census.jobs]):
        connection.execute(close.where(jobs.c.id.in_(some)))
    if census.dropped or (census.after_gap and 0 < before < now - _SHORTEST_GAP):
        gap = {"since": last, "until": now, "dropped": census.dropped}
        connection.execute(_merges(connection.dialect.name)[gaps], gap)


def _parts(keys: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))

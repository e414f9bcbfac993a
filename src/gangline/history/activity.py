"""The latest starts and evictions of all jobs, and the jobs that have part of a name."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from gangline.history.tables import events, jobs, runs
from gangline.scheduler.recent import TOGETHER_SECONDS, Entry, Happened

_JOBS = 100  # of each kind of entry


def activity(connection: sa.Connection) -> list[Entry]:
    """What happens to the pods of one job at about one time makes one entry."""
    # No index has the runs by their start, so the jobs that ended long ago are left out first.
    over = jobs.c.ended.is_not(None)
    last = sa.select(jobs.c.id).where(over).order_by(jobs.c.ended.desc()).limit(2 * _JOBS)
    lately = sa.union_all(sa.select(jobs.c.id).where(~over), sa.select(last.subquery()))
    started = _of_latest_jobs(
        connection, runs.c.started, runs.c.job.in_(lately), runs.c.ended, runs.c.node
    )
    details = events.c.beneficiary, events.c.message
    evicted = _of_latest_jobs(connection, events.c.at, events.c.pod != "", *details)
    names = own_names(connection, {row.beneficiary for row in evicted})
    return [*_starts(started), *_evictions(evicted, names)]


def _of_latest_jobs(
    connection: sa.Connection, at: sa.Column[Any], wanted: Any, *columns: sa.Column[Any]
) -> Sequence[Any]:
    job = at.table.c.job
    latest = sa.select(job).where(wanted).group_by(job).order_by(sa.func.max(at).desc())
    ids = connection.scalars(latest.limit(_JOBS)).all()
    query = sa.select(job, at.label("at"), *columns, *_NAMING).join(jobs, jobs.c.id == job)
    return connection.execute(query.where(job.in_(ids), wanted).order_by(job, at)).all()


def _starts(rows: Sequence[Any]) -> Iterator[Entry]:
    """A pod that starts after another has ended belongs to a new attempt."""
    for _, pods in groupby(rows, key=lambda row: row.job):
        entry, until = None, 0.0
        for row in pods:
            if entry is None or row.at > until:
                yield (entry := Entry(row.at, Happened.PLACED, _own_name(row), 0, row.node, "", ""))
                until = row.at + TOGETHER_SECONDS
            entry.pods += 1
            until = min(until, row.ended or until)


def _evictions(rows: Sequence[Any], names: dict[str, str]) -> Iterator[Entry]:
    for _, pods in groupby(rows, key=lambda row: (row.job, row.beneficiary)):
        entry = None
        for row in pods:
            if entry is None or row.at > entry.at + TOGETHER_SECONDS:
                whom = names.get(row.beneficiary, row.beneficiary)
                entry = Entry(row.at, Happened.EVICTED, _own_name(row), 0, "", whom, row.message)
                yield entry
            entry.pods += 1


_NAMING = jobs.c.namespace, jobs.c.name, jobs.c.alias, jobs.c.kind


def _own_name(job: Any) -> str:
    """A group that was derived from a workload has that workload's name as its alias."""
    derived = job.alias and job.kind not in ("Pod", "PodGroup")
    return f"{job.namespace}/{job.alias if derived else job.name}"


def own_names(connection: sa.Connection, groups: Collection[str]) -> dict[str, str]:
    """An eviction names the group that it was for, which may be called `podgroup-<uid>`."""
    names = [group.partition("/")[2] for group in groups if group]
    query = sa.select(*_NAMING).where(jobs.c.name.in_(names) | jobs.c.alias.in_(names))
    found = connection.execute(query.limit(20 * _JOBS))
    return {
        f"{job.namespace}/{job.alias if job.kind == 'PodGroup' else job.name}": _own_name(job)
        for job in found
    }


def ended_jobs(connection: sa.Connection, text: str, limit: int) -> list[dict[str, Any]]:
    """These are the latest that have the text in their name."""
    namespace, _, part = text.rpartition("/")
    named = (column.contains(part, autoescape=True) for column in (jobs.c.name, jobs.c.alias))
    query = sa.select(*_NAMING, jobs.c.queue, jobs.c.ended).where(sa.or_(*named), jobs.c.ended > 0)
    query = query.where(jobs.c.namespace == namespace) if namespace else query
    found = connection.execute(query.order_by(jobs.c.ended.desc()).limit(limit))
    return [{"job": _own_name(job), "queue": job.queue, "ended": job.ended} for job in found]

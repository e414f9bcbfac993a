"""The jobs that ran to their end, as a workload to replay."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa

from gangline.history.database import Database, UnavailableError
from gangline.history.tables import jobs, runs
from gangline.model.errors import InvalidError


class FinishedJob(NamedTuple):
    """Times are in seconds, and `submit` is Unix time."""

    name: str
    namespace: str
    queue: str
    priority: int
    submit: float
    run_time: float  # at its full size, without the work that it lost
    stated_time: float  # 0 if it stated none
    gpus: float  # the most that it held at once
    pods: int  # that held them
    model: str


def finished_jobs(
    location: str, since: float = -math.inf, until: float = math.inf
) -> Iterator[FinishedJob]:
    """This yields, in order, the jobs that were submitted in a span, have run, and have ended.

    `location` is a file or a URL. Raises InvalidError.
    """
    of_job = (jobs.c[name] for name in ("id", "name", "namespace", "queue", "priority"))
    of_run = (runs.c[name] for name in ("started", "ended", "lost_from", "gpus", "model"))
    query = (
        sa.select(*of_job, jobs.c.submitted, jobs.c.stated_seconds, *of_run)
        .add_columns(runs.c.claims, runs.c.claimed_gpus)
        .join_from(jobs, runs, runs.c.job == jobs.c.id)
        .where(jobs.c.ended.is_not(None), runs.c.ended.is_not(None))
        .where(jobs.c.submitted >= since, jobs.c.submitted < until)
        .order_by(jobs.c.submitted, jobs.c.id)
        .execution_options(yield_per=5000)
    )
    with _reading(location) as connection:
        for _, rows in groupby(connection.execute(query), key=lambda row: row[0]):
            if job := _replayable(list(rows)):
                yield job


def unfinished_jobs(location: str, since: float, until: float) -> tuple[int, int]:
    """Of the span's other jobs, so many have not ended, and so many ended before they started."""
    count = sa.select(sa.func.count()).select_from(jobs)
    count = count.where(jobs.c.submitted >= since, jobs.c.submitted < until)
    # A negative ID with no runs was only a stand-in for a job whose group was not known.
    unstarted = jobs.c.id >= 0, ~sa.exists().where(runs.c.job == jobs.c.id)
    with _reading(location) as connection:
        return (
            connection.execute(count.where(jobs.c.ended.is_(None))).scalar_one(),
            connection.execute(count.where(jobs.c.ended.is_not(None), *unstarted)).scalar_one(),
        )


@contextmanager
def _reading(location: str) -> Iterator[sa.Connection]:
    try:
        with Database(location, "the history").reading() as connection:
            yield connection
    except UnavailableError as error:
        raise InvalidError("", str(error)) from None


def peak(pods: Sequence[Any]) -> tuple[float, int]:
    """These are the most GPUs that some runs held at once, and how many pods ran then."""
    ends = ((math.inf if run.ended is None else run.ended, -1, run) for run in pods)
    steps = [*((run.started, 1, run) for run in pods), *ends]
    users, gpus, count, most = Counter[str | None](), 0.0, 0, (0.0, 0)
    for _, sign, run in sorted(steps, key=lambda step: step[:2]):
        others = users[run.claims] - (sign < 0)
        users[run.claims] += sign
        gpus += sign * (run.gpus - run.claimed_gpus * bool(others))
        count += sign
        most = max(most, (round(gpus, 6), count))
    return most


def _replayable(rows: list[Any]) -> FinishedJob | None:
    pods = [run for run in rows if run.gpus] or rows  # a launcher would dilute the workers
    gpus, count = peak(pods)
    kept = sum((run.lost_from or run.ended) - run.started for run in pods)
    # A job whose every attempt was evicted ran for at least its longest one.
    seconds = kept / count if kept and count else max(run.ended - run.started for run in pods)
    if not count:
        return None
    job, model = rows[0], Counter(run.model for run in pods).most_common(1)[0][0]
    named = job.name, job.namespace, job.queue, job.priority
    return FinishedJob(*named, job.submitted, seconds, job.stated_seconds, gpus, count, model)

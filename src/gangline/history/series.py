"""GPUs in use and jobs waiting over time, by GPU model. The database does the summing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, groupby
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from gangline.history.storing import greatest
from gangline.history.tables import events, gaps, jobs, progress, runs

STEPS = 96


class Series(Struct):
    """Each list has the means over equal steps. The empty model stands for any, or none."""

    since: float
    until: float
    used: dict[str, list[float]]  # GPUs
    waiting: dict[str, list[float]]  # jobs of which no pod runs
    gaps: list[tuple[float, float]]  # when nothing was recorded


class _Sums:
    """This adds up amounts that come and go, as a mean for each step."""

    def __init__(self, since: float, until: float) -> None:
        self.since, self.until, self.step = since, until, (until - since) / STEPS
        self._changes = defaultdict[str, list[float]](lambda: [0.0] * (STEPS + 2))

    def change(self, model: str, at: float | None, amount: float) -> None:
        if at is not None and at < self.until:
            whole, part = divmod(max(at - self.since, 0.0) / self.step, 1)
            self._changes[model][int(whole)] += amount * (1 - part)
            self._changes[model][int(whole) + 1] += amount * part

    def means(self) -> dict[str, list[float]]:
        return {
            model: [max(round(mean, 2), 0.0) for mean in accumulate(changes[:STEPS])]
            for model, changes in sorted(self._changes.items())
        }


def series(
    connection: sa.Connection,
    seconds: float,
    queues: Collection[str] | None = None,
    asked: Mapping[int, str] | None = None,
) -> Series:
    """This covers the last recorded seconds.

    A wait counts for the model that the job then ran on. For a job that still waits, `asked`
    may give the model, by its id.
    """
    until = connection.execute(sa.select(progress)).scalar_one()
    used, waiting = _Sums(since := until - seconds, until), _Sums(since, until)
    _add_use(connection, used, queues)
    for job, model, began, ended in _waits(connection, since, until, queues):
        model = (ended >= until and asked and asked.get(job)) or model or ""
        waiting.change(model, began, 1)
        waiting.change(model, ended, -1)
    lost = connection.execute(sa.select(gaps.c.since, gaps.c.until).where(gaps.c.until > since))
    return Series(since, until, used.means(), waiting.means(), [(a, b) for a, b in lost])


def _add_use(connection: sa.Connection, sums: _Sums, queues: Collection[str] | None) -> None:
    wanted = [runs.c.gpus > 0, sa.func.coalesce(runs.c.ended, sums.until) > sums.since]
    wanted += [] if queues is None else [runs.c.queue.in_(queues)]
    for column, sign in ((runs.c.started, 1), (runs.c.ended, -1)):
        at = greatest(column, sums.since)
        steps = (at - sums.since) / sums.step
        # PostgreSQL rounds in a cast, and SQLite may have been built without `floor`.
        step = sa.func.floor(steps) if connection.dialect.name == "postgresql" else steps
        rows = sa.select(runs.c.model, sa.cast(step, sa.Integer).label("step"), runs.c.gpus)
        each = rows.add_columns(at.label("at")).where(*wanted, column < sums.until).subquery()
        gpus = sa.func.sum(each.c.gpus)
        # The changes within one step have the effect of one change at their mean time.
        query = sa.select(each.c.model, sa.func.sum(each.c.gpus * each.c.at) / gpus, gpus)
        for model, mean_at, amount in connection.execute(query.group_by("model", "step")):
            sums.change(model, float(mean_at), sign * amount)
    spans = runs.c.claims, runs.c.model, runs.c.claimed_gpus, runs.c.started, runs.c.ended
    named = sa.select(*spans).where(runs.c.claims.is_not(None), *wanted)
    rows_by_claim = connection.execute(named.order_by(runs.c.claims, runs.c.started))
    for _, users in groupby(rows_by_claim, key=lambda run: run.claims):
        held_until = 0.0
        for run in users:  # a claim that several pods use at once counts once
            ended = run.ended or sums.until
            if run.started < held_until:
                sums.change(run.model, run.started, -run.claimed_gpus)
                sums.change(run.model, min(ended, held_until), run.claimed_gpus)
            held_until = max(held_until, ended)


def _waits(
    connection: sa.Connection, since: float, until: float, queues: Collection[str] | None
) -> Iterator[Any]:
    """A wait lasts from the first reason given until the job's next start, or its end."""
    own = runs.c.job == events.c.job
    next_start = sa.select(sa.func.min(runs.c.started)).where(own, runs.c.started >= events.c.at)
    ended = sa.func.coalesce(next_start.scalar_subquery(), jobs.c.ended, until)
    wanted = [events.c.pod == "", sa.func.coalesce(jobs.c.ended, until) > since]
    wanted += [] if queues is None else [jobs.c.queue.in_(queues)]
    reasons = sa.select(events.c.job, events.c.at, ended.label("ended"))
    each = reasons.join(jobs, jobs.c.id == events.c.job).where(*wanted).subquery()
    began = sa.func.min(each.c.at).label("began")
    waits = sa.select(each.c.job, began, each.c.ended).group_by("job", "ended").subquery()
    own = runs.c.job == waits.c.job
    model = sa.select(sa.func.max(runs.c.model)).where(own).scalar_subquery()
    throughout = sa.func.coalesce(runs.c.ended, until) >= waits.c.ended
    ran = sa.exists().where(own, runs.c.started < waits.c.began, throughout)
    query = sa.select(waits.c.job, model, waits.c.began, waits.c.ended)
    return iter(connection.execute(query.where(waits.c.ended > since, ~ran)))

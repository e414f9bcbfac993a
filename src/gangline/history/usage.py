"""GPU-hours over a span."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from gangline.history.storing import greatest, least
from gangline.history.tables import gaps, progress, runs

DIMENSIONS = ("queue", "namespace", "model")

Labels = tuple[str, ...]


class Row(Struct):
    labels: dict[str, str]
    gpu_hours: float
    lost_gpu_hours: float  # a part of `gpu_hours`


class Gap(Struct):
    since: float
    until: float
    dropped: int


class Usage(Struct):
    rows: list[Row]  # the largest first
    recorded_until: float
    gaps: list[Gap]


def usage(
    connection: sa.Connection,
    since: float,
    until: float,
    by: Sequence[str] = DIMENSIONS,
    only: Mapping[str, str] | None = None,
) -> Usage:
    """A run counts for the part of it that lies in the span."""
    recorded = connection.execute(sa.select(progress)).scalar_one()
    labels = [runs.c[name] for name in DIMENSIONS]
    start = greatest(runs.c.started, since)
    last = sa.func.coalesce(runs.c.ended, recorded)
    end = least(last, until)
    wanted = [runs.c.gpus > 0, last > since, runs.c.started < end]
    wanted += [runs.c[name] == value for name, value in (only or {}).items()]
    lost_from = greatest(since, runs.c.lost_from)
    lost = sa.case((lost_from < end, runs.c.gpus * (end - lost_from)), else_=0.0)
    sums = sa.func.sum(runs.c.gpus * (end - start)), sa.func.sum(lost)
    found = connection.execute(sa.select(*labels, *sums).where(*wanted).group_by(*labels)).all()

    named = runs.c.claims.is_not(None)
    shared = (
        sa.select(runs.c.claims).where(named).group_by(runs.c.claims).having(sa.func.count() > 1)
    )
    spans = runs.c.claims, runs.c.claimed_gpus, start, end, runs.c.lost_from
    query = sa.select(*spans, *labels).where(named, runs.c.claims.in_(shared), *wanted)
    excess = list(counted_twice(connection.execute(query.order_by(runs.c.claims))))

    totals = defaultdict[Labels, list[float]](lambda: [0.0, 0.0])
    for *values, used, wasted in (*found, *excess):
        total = totals[tuple(values[DIMENSIONS.index(name)] for name in by)]
        total[0] += used / 3600
        total[1] += wasted / 3600
    ordered = sorted(totals.items(), key=lambda item: (-item[1][0], item[0]))
    rows = [Row(dict(zip(by, key, strict=True)), *total) for key, total in ordered]
    query = sa.select(gaps).where(gaps.c.until > since, gaps.c.since < until).order_by(gaps.c.since)
    return Usage(rows, recorded, [Gap(*gap) for gap in connection.execute(query)])


def counted_twice(users: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Pods that use the same claims at once divide them.

    A user is its claims, their GPUs, its start, end and `lost_from`, and any labels. They come in
    order of their claims. For each, this yields its labels and the GPU-seconds, used and lost,
    that correct its full count.
    """
    for _, alike in groupby(users, key=lambda user: user[0]):
        yield from _divided(list(alike))


def _divided(users: list[Any]) -> Iterator[tuple[Any, ...]]:
    steps = defaultdict[float, int](int)
    for _, _, start, end, lost_from, *_ in users:
        steps[start] += 1
        steps[end] -= 1
        steps[min(max(lost_from or end, start), end)] += 0
    # At each moment: the seconds so far that a pod using the claims throughout does not pay for.
    moments, count = sorted(steps), 0
    spared = {moments[0]: 0.0}
    for before, after in pairwise(moments):
        count += steps[before]
        spared[after] = spared[before] + (after - before) * (1 - 1 / max(count, 1))
    for _, gpus, start, end, lost_from, *labels in users:
        lost_from = min(max(lost_from or end, start), end)
        yield (
            *labels,
            gpus * (spared[start] - spared[end]),
            gpus * (spared[lost_from] - spared[end]),
        )

"""Each job's life, put together from its records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from gangline.history.finished import peak
from gangline.history.tables import events, jobs, progress, runs
from gangline.history.usage import counted_twice
from gangline.model.history import Outcome, Wanted

_TOGETHER_SECONDS = 30.0  # alike things that happen to a job's pods within this are one step
_KEYS_AT_ONCE = 2000
_ORDER = ("Submitted", "Waiting", "Started", "Evicted", "Ended")


class Placement(Struct, rename="camel"):
    pod: str
    node: str = ""
    gpus: float = 0.0
    model: str = ""
    devices: list[str] = []


class Step(Struct, rename="camel"):
    at: float
    event: str  # one of _ORDER
    reason: str = ""
    message: str = ""
    beneficiary: str = ""
    pods: list[Placement] = []


class Life(Struct, rename="camel", kw_only=True):
    namespace: str
    name: str
    kind: str
    queue: str
    priority: int
    state: str  # Waiting, Running, or an Outcome
    submitted: float
    started: float | None
    ended: float | None
    gpus: float  # the most that it held at once
    gpu_hours: float
    lost_gpu_hours: float
    evictions: int  # of pods
    events: list[Step]


def lives(connection: sa.Connection, wanted: Wanted) -> list[Life]:
    """These are the latest jobs that existed during the span, oldest first."""
    recorded = connection.execute(sa.select(progress)).scalar_one()
    found = _jobs(connection, wanted)
    of_runs, of_events = defaultdict[int, list[Any]](list), defaultdict[int, list[Any]](list)
    for start in range(0, len(found), _KEYS_AT_ONCE):
        ids = [job.id for job in found[start : start + _KEYS_AT_ONCE]]
        for table, rows in ((runs, of_runs), (events, of_events)):
            for row in connection.execute(sa.select(table).where(table.c.job.in_(ids))):
                rows[row.job].append(row)
    return [_life(job, of_runs[job.id], of_events[job.id], recorded) for job in reversed(found)]


def _jobs(connection: sa.Connection, wanted: Wanted) -> Sequence[Any]:
    query = (
        sa.select(jobs).order_by(jobs.c.submitted.desc(), jobs.c.name.desc()).limit(wanted.limit)
    )
    # Written as sums, these use no index, which leaves the planner the name or the order.
    ended = sa.func.coalesce(jobs.c.ended, wanted.since)
    query = query.where(jobs.c.submitted + 0 < wanted.until, ended >= wanted.since)
    # A stand-in for a job whose group was not known may have been left with no runs.
    query = query.where((jobs.c.id + 0 >= 0) | sa.exists().where(runs.c.job == jobs.c.id))
    for name, value in (("namespace", wanted.namespace), ("queue", wanted.queue)):
        query = query.where(jobs.c[name] == value) if value else query
    if not wanted.name:
        return connection.execute(query).all()
    named = (jobs.c.name == wanted.name) | (jobs.c.alias == wanted.name)
    by_pod = jobs.c.id.in_(sa.select(runs.c.job).where(runs.c.pod == wanted.name))
    return (
        connection.execute(query.where(named)).all()
        or connection.execute(query.where(by_pod)).all()
    )


def _life(job: Any, pods: list[Any], happened: list[Any], recorded: float) -> Life:
    spans = [(run, run.ended or max(recorded, run.started)) for run in pods]
    used = sum(run.gpus * (end - run.started) for run, end in spans)
    lost = sum(run.gpus * (end - run.lost_from) for run, end in spans if run.lost_from)
    users = [
        (r.claims, r.claimed_gpus, r.started, end, r.lost_from) for r, end in spans if r.claims
    ]
    for less_used, less_lost in counted_twice(sorted(users, key=lambda user: user[0])):
        used, lost = used + less_used, lost + less_lost
    steps = [Step(job.submitted, "Submitted", message=f"to queue {job.queue}")]
    steps += _merged(sorted(_steps(pods, happened), key=lambda step: step.at))
    steps.sort(key=lambda step: (max(step.at, job.submitted), _ORDER.index(step.event)))
    if job.ended and not pods:
        steps.append(Step(job.ended, "Ended", Outcome.DELETED.value, "it never started"))
    return Life(
        namespace=job.namespace,
        name=job.name,
        kind=job.kind,
        queue=job.queue,
        priority=job.priority,
        state=_state(job, pods),
        submitted=job.submitted,
        started=min((run.started for run in pods), default=None),
        ended=job.ended,
        gpus=peak(pods)[0],
        gpu_hours=used / 3600,
        lost_gpu_hours=lost / 3600,
        evictions=sum(run.outcome == Outcome.EVICTED for run in pods),
        events=steps,
    )


def _state(job: Any, pods: list[Any]) -> str:
    if any(run.ended is None for run in pods):
        return "Running"
    if job.ended is None:
        return "Waiting"
    last_start = max((run.started for run in pods), default=0.0)
    outcomes = {run.outcome for run in pods if run.ended > last_start or run.started == last_start}
    return next((each.value for each in Outcome if each in outcomes), Outcome.DELETED.value)


def _steps(pods: list[Any], happened: list[Any]) -> Iterator[Step]:
    explained = {event.key: event for event in happened if event.pod}
    for run in sorted(pods, key=lambda run: run.pod):
        place = Placement(
            run.pod, run.node, run.gpus, run.model, list(filter(None, run.devices.split(",")))
        )
        yield Step(run.started, "Started", pods=[place])
        if event := explained.get(run.uid):
            at = min(event.at, run.ended or event.at)
            yield Step(at, "Evicted", event.reason, event.message, event.beneficiary, [place])
        elif run.outcome == Outcome.EVICTED:
            yield Step(run.ended, "Evicted", run.reason, pods=[place])
        if run.ended is not None and run.outcome != Outcome.EVICTED:
            guess = "this time is an estimate" * run.estimated
            yield Step(run.ended, "Ended", run.outcome, guess, pods=[place])
    for event in happened:
        if not event.pod:
            yield Step(event.at, "Waiting", event.reason, event.message)


def _merged(steps: list[Step]) -> Iterator[Step]:
    """A gang's pods make one step. So does a reason that was recorded again by another replica."""
    for event, stretch in groupby(steps, key=lambda step: step.event):
        latest: dict[tuple[str, ...], Step] = {}
        for step in stretch:
            key = () if event == "Waiting" else (step.reason, step.message, step.beneficiary)
            last = latest.get(key)
            if last and event == "Waiting" and last.reason == step.reason:
                continue
            if last and step.pods and step.at <= last.at + _TOGETHER_SECONDS:
                last.pods += step.pods
            else:
                latest[key] = step
                yield step

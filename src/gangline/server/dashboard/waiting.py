"""The dashboard's list of waiting jobs."""

from collections import Counter

from gangline.model.api import Json
from gangline.model.overview import JobFilter, JobName, JobRow, JobState
from gangline.scheduler.core import Core
from gangline.scheduler.overview.jobs import Workload, list_jobs
from gangline.scheduler.overview.slices import Sliced
from gangline.scheduler.recent import Entry, Happened

_SHOWN = 200
_ALIKE_SHOWN = 3  # so that one sweep of a thousand pods does not hide everyone else
_WAITING = frozenset([JobState.WAITING])


def waiting(core: Core, find: str = "") -> Sliced[Json]:
    """These are the first jobs in line, or the first with `find` in their name or queue."""
    engine, by_queue, seen = core.engine, Counter[str](), Counter[object]()
    last_of: dict[JobName, object] = {}

    def shown(each: Workload) -> bool:
        by_queue[each.queue] += 1
        if find:
            found = find in each.name.key or find in each.queue
            seen[find] += found
            return found
        alike = engine.alike(each.jobs[0])
        seen[kind := alike[0][1] if alike else each.name] += 1
        if seen[kind] == _ALIKE_SHOWN:
            last_of[each.name] = kind
        return seen[kind] <= _ALIKE_SHOWN

    listed = yield from list_jobs(engine, JobFilter(states=_WAITING), _SHOWN, shown=shown)
    refused, rows = {each.beneficiary or each.job: each for each in refusals(core)}, []
    for row in listed.jobs:
        kind = last_of.get(JobName(row.namespace, row.kind, row.name))
        rows.append(_row(row, max(seen[kind] - _ALIKE_SHOWN, 0), refused))
    return {"jobs": rows, "total": seen.total(), "by_queue": by_queue}


def refusals(core: Core) -> list[Entry]:
    return core.recent.entries(Happened.BIND_REFUSED, Happened.EVICTION_REFUSED)


def _row(row: JobRow, alike: int, refused: dict[str, Entry]) -> Json:
    name = f"{row.namespace}/{row.name}"
    refusal = refused.get(name)
    evicting = refusal and refusal.event is Happened.EVICTION_REFUSED and refusal.at >= row.created
    return {
        "job": name,
        "kind": row.kind,
        "queue": row.queue,
        "place": row.place,
        "alike": alike,
        "pods": row.waiting_pods,
        "gpus": row.waiting_gpus,
        "since": row.created,
        "reason": row.reason,
        "message": row.message,
        "start": row.expected_start,
        "refusedEviction": refusal if evicting else None,
    }

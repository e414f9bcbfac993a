"""The dashboard's list of waiting jobs. The ledger may change at every `await`."""

import heapq
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator

from msgspec import Struct

from gangline.engine import Engine, Job, accelerators_in
from gangline.model.api import Json
from gangline.model.policy import Order
from gangline.scheduler.status.reports import describe
from gangline.server.pace import Pace

_SHOWN = 200
_ALIKE_SHOWN = 3  # so that one sweep of a thousand pods does not hide everyone else
_AT_ONCE = 500


class Waiting(Struct):
    jobs: list[Json]
    total: int  # of those that match
    by_queue: Counter[str]


async def waiting(engine: Engine, pace: Pace, find: str = "") -> Waiting:
    """The first jobs in line, or the first with `find` in their name or queue."""
    places = dict(engine.places)
    everyone = list(places)

    async def batches() -> AsyncIterator[list[tuple[Order, Job]]]:
        for start in range(0, len(everyone), _AT_ONCE):
            await pace.rest()
            yield [(places[job][1], job) for job in everyone[start : start + _AT_ONCE]]

    def leads(order: Order, job: Job) -> bool:
        alike = engine.alike(job)
        return len(alike) <= _ALIKE_SHOWN or order <= alike[_ALIKE_SHOWN - 1][0]

    result, first = Waiting([], 0, Counter()), list[tuple[Order, Job]]()
    async for batch in batches():
        result.by_queue.update(job.queue for _, job in batch)
        found = [(o, job) for o, job in batch if find in job.name or find in job.queue]
        result.total += len(found)
        first = heapq.nsmallest(_SHOWN, first + [each for each in found if find or leads(*each)])
    # For each queue, how many of its jobs fall before each shown job and after the previous one.
    orders, gaps = [order for order, _ in first], Counter[tuple[str, int]]()
    async for batch in batches():
        gaps.update((job.queue, bisect_right(orders, order)) for order, job in batch)
    for i, (_, job) in enumerate(first):
        await pace.rest()
        if job in engine.places and engine.refusal(job):
            alike = () if find else engine.alike(job)
            last = len(alike) > _ALIKE_SHOWN and alike[_ALIKE_SHOWN - 1][1] is job
            place = 1 + sum(gaps[job.queue, gap] for gap in range(i + 1))
            result.jobs.append(_row(engine, job, place, (len(alike) - _ALIKE_SHOWN) * last))
    return result


def _row(engine: Engine, job: Job, place: int, alike: int) -> Json:
    refusal, infos = engine.refusal(job), [e for e in job.waiting() if not e.pod.placeholder]
    assert refusal
    start = job.reservation.start if job.reservation else math.inf
    return {
        "job": job.name,
        "queue": job.queue,
        "place": place,
        "alike": alike,
        "pods": len(infos),
        "gpus": sum(accelerators_in(engine.ledger.policy, info.charge) for info in infos),
        "since": job.created,
        "reason": refusal.reason,
        "message": describe(refusal, job),
        "start": start if start < math.inf else None,
    }

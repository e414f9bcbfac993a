"""Places a gang in reserved room, if it says that it will end before the room is needed."""

import math
from collections.abc import Collection

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.fair_order import goes_first
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.state import ClusterState
from gangline.model.runs import least_time

# Pods end before their stated times, so backfill that only just fits still delays the holder. A job
# that is behind the holder by past use must fit this many times over.
MARGIN = 2


def run(attempt: Attempt) -> Decision | None:
    if attempt.gang.satisfied:
        return None
    if not attempt.holders:
        return None
    job, now, seconds = attempt.job, attempt.cycle.now, run_seconds(attempt.state, attempt.kinds)
    patient = [
        holder
        for holder in attempt.holders
        if ends_in_time(holder, MARGIN * seconds, now)
        or (ends_in_time(holder, seconds, now) and not goes_first(attempt.state, holder, job))
    ]
    with attempt.without(patient):
        if patient and attempt.place():
            attempt.decision.backfilled_until = now + seconds
            return attempt.decision
    return None


def run_seconds(state: ClusterState, infos: Collection[PodInfo]) -> float:
    """This says how long the pods will hold their room, as far as anybody can hold them to it.

    A stated run time counts only if we could evict the pods once it has passed, or if their
    kubelet will end them.
    """
    if not state.ledger.run_seconds(next(iter(infos))):
        return math.inf
    stated = max(state.ledger.run_seconds(info) or math.inf for info in infos)
    if stated == math.inf or not any(is_protected(state, info, stated) for info in infos):
        return stated
    return enforced_seconds(state, infos)


def enforced_seconds(state: ClusterState, infos: Collection[PodInfo]) -> float:
    """The pods' kubelets will end them after this long."""
    enforced = (least_time(e.pod.deadline_seconds, state.ledger.rules.time_limit(e)) for e in infos)
    return max(seconds or math.inf for seconds in enforced)


def is_protected(state: ClusterState, info: PodInfo, seconds: float) -> bool:
    """This says whether a veto may keep the pod from being evicted after it has run this long."""
    queues = state.queues.paths.get(info.job.queue, ())
    return (
        not info.evictable
        or info.pod.cooldown_seconds > seconds
        or not all(queue.reclaimable for queue in queues)
        or bool(state.running.current_budgets().of(info.pod))
    )


def ends_in_time(holder: Job, seconds: float, now: float) -> bool:
    """This says whether work of this length would be gone before a reservation needs its room."""
    return holder.reservation is not None and now + seconds <= holder.reservation.start < math.inf

"""Holds a job to the run time that it stated, if that is what put it ahead of another job."""

from collections.abc import Iterator
from itertools import chain

from gangline.engine.actions.backfill import enforced_seconds, run_seconds
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.fair_order import goes_first
from gangline.engine.ledger.records import Job
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.pending.seniority import owes_place_to_run_time
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.state import ClusterState
from gangline.model.reasons import Reason

_STARTUP_SECONDS = 300.0  # a job is not held to its run time for the time that it takes to start
_RIVALS = 32  # with more than this to look at, one of them is taken to have wanted the room


def hold_to_run_time(
    state: ClusterState, pending: PendingQueue, decision: Decision, reserved: bool, now: float
) -> None:
    """Such a job has backfilled, in effect. `reserved` says that it had held a reservation."""
    if decision.backfilled_until or not decision.placed:
        return
    if seconds := decision.job.seniority.promised_seconds:
        if (other := _passed(state, pending, decision, reserved)) is None:
            return
        if _waits_for_quota(other) and other in pending.parked:  # it learns when the time is up
            pending.rouse(pending.parked[other])
    elif not (seconds := _of_later_pods(state, decision)):
        return
    decision.backfilled_until = now + seconds + _STARTUP_SECONDS


def _passed(
    state: ClusterState, pending: PendingQueue, decision: Decision, reserved: bool
) -> Job | None:
    job = decision.job
    rivals = chain(
        decision.displaced,
        pending.next_after(job, _RIVALS + 1),
        _of_other_queues(state, pending, job) if reserved else (),
    )
    behind = (other for other in rivals if owes_place_to_run_time(job, other))
    for count, other in enumerate(behind):
        if count == _RIVALS or _competes(state, decision, other):
            return other
    return None


def _of_other_queues(state: ClusterState, pending: PendingQueue, job: Job) -> Iterator[Job]:
    """Where past use has no say, the order of jobs decides between queues who holds the room."""
    for other in pending.heads():
        if other.queue != job.queue and goes_first(state, job, other) is None:
            yield other


def _competes(state: ClusterState, decision: Decision, other: Job) -> bool:
    """A job that waits for another GPU model has lost nothing, unless the two share a limit."""
    queue, untried = decision.job.queue, other.refusal is None
    if other.queue == queue and (
        _waits_for_quota(other) or (untried and state.queues.limits(queue))
    ):
        return True
    rows = [info.booking.row for info in decision.placed if info.booking]
    shapes = {info.pod.shape for info in other.waiting()}
    return any(selected(state.ledger.nodes, shape)[rows].any() for shape in shapes)


def _waits_for_quota(job: Job) -> bool:
    reasons = Reason.QUEUE_QUOTA, Reason.QUEUE_ORDER
    return job.refusal is not None and job.refusal.reason in reasons


def _of_later_pods(state: ClusterState, decision: Decision) -> float:
    """Or a job would go ahead with one pod that is held to its time, and add any number more."""
    job, pods = decision.job, decision.placed
    if job.placed == len(pods) or not state.ledger.policy.order_by_size:
        return 0.0
    if (seconds := run_seconds(state, pods)) >= enforced_seconds(state, pods):
        return 0.0
    terms = (info.pod.terms for info in job.pods.values() if info.placed)
    return seconds * any(each and each.backfilled_until and not each.borrowed for each in terms)

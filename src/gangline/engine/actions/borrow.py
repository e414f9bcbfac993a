"""Lends spare nodes to single pods that can be evicted at any moment."""

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.records import Job
from gangline.engine.state import ClusterState


def run(attempt: Attempt) -> Decision | None:
    ledger, job, gang = attempt.ledger, attempt.job, attempt.gang
    if not (ledger.spares and may_borrow(attempt.state, job)):
        return None
    spares = [info for info in ledger.spares if info.booking and info.job.priority >= job.priority]
    # The spares are still paid for, although they are off the ledger for a moment.
    gang.extra_limits = gang.limits()
    try:
        with attempt.lifted(spares):
            attempt.decision.borrowed = bool(spares) and attempt.place()
    finally:
        gang.extra_limits = []
    return attempt.decision if attempt.decision.borrowed else None


def may_borrow(state: ClusterState, job: Job) -> bool:
    """A gang may not, as one failure elsewhere would then end all its pods."""
    if len(job.pods) != 1 or job.minimum != 1:
        return False
    (info,) = job.pods.values()
    pod, queues = info.pod, state.queues.paths.get(job.queue, ())
    return (
        info.evictable
        and not (pod.cooldown_seconds or pod.leads)
        and all(queue.reclaimable for queue in queues)
        and not state.running.current_budgets().of(pod)
    )

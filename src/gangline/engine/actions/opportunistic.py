"""Places a gang in reserved room that stands idle, if it agrees to go when the holder can start."""

from collections.abc import Collection

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.backfill import is_protected
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.overruns import can_enforce
from gangline.engine.actions.precedence import allows_evicting
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.state import ClusterState


def run(attempt: Attempt) -> Decision | None:
    state, job = attempt.state, attempt.job
    if attempt.gang.satisfied or not (attempt.holders and is_willing(state, job, attempt.kinds)):
        return None
    lenders = [holder for holder in attempt.holders if _could_evict(state, holder, job)]
    with attempt.without(lenders):
        if lenders and attempt.place():
            # Its time in that room is up at once, so it goes as an overrun backfill does.
            attempt.decision.borrowed, attempt.decision.backfilled_until = True, attempt.cycle.now
            return attempt.decision
    return None


def is_willing(state: ClusterState, job: Job, infos: Collection[PodInfo]) -> bool:
    """This says whether all the pods have opted in, and could be evicted at any moment.

    A gang that has placed pods has not: losing the new ones would end those too.
    """
    policy, default = state.ledger.policy, state.ledger.rules(job.queue).opportunistic
    return (
        all(default if (own := info.options.opportunistic) is None else own for info in infos)
        and can_enforce(policy)
        and not job.placed
        and not any(is_protected(state, info, 0.0) for info in infos)
    )


def _could_evict(state: ClusterState, holder: Job, job: Job) -> bool:
    return (
        holder.reservation is not None
        and holder.priority >= job.priority
        and holder.queue in state.queues.paths
        and not any(queue.guarantee for queue in state.queues.apart(job.queue, holder.queue))
        and allows_evicting(state.ledger, holder, state.ledger.nominations.get(holder, ()))
    )

"""The order in which queues and jobs get their turn."""

from gangline.engine.ledger.members import has_begun, is_partial
from gangline.engine.ledger.records import Job
from gangline.engine.pending.queue import URGENT
from gangline.engine.state import ClusterState
from gangline.model.policy import Order


def place_in_line(state: ClusterState, job: Job) -> tuple[str, Order]:
    share = _dominant_share(state, job) if job.placed else None
    order = state.ledger.policy.job_order(
        job.priority, job.ranks, share, job.seniority.order, job.key
    )
    resumes = job.hold is not None and job.hold.key in state.ledger.held
    return URGENT if resumes or (has_begun(job) and is_partial(job)) else job.queue, order


def _dominant_share(state: ClusterState, job: Job) -> float:
    used = job.members.used
    capacity = state.queues.capacity
    return max((n / capacity[name] for name, n in used.items() if name in capacity), default=0)

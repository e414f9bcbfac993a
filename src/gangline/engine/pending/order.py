"""The order in which queues and jobs get their turn, and the room that is held."""

from collections.abc import Collection

from gangline.engine.ledger.members import is_partial
from gangline.engine.ledger.records import Job
from gangline.engine.pending.queue import URGENT, Order
from gangline.engine.state import ClusterState
from gangline.model.quantity import Resources, add


def patience(state: ClusterState, job: Job) -> float:
    """How long the job waits before room is held for it."""
    own = job.group.max_wait_seconds if job.group else 0.0
    return own or state.ledger.policy.reserve_after_seconds


def seniority(state: ClusterState, job: Job) -> tuple[float, str]:
    return job.created + patience(state, job), job.key


def is_senior(state: ClusterState, job: Job, holder: Job) -> bool:
    """Whether an overdue job has the older claim to room that another has reserved."""
    equals = holder.reservation is not None and holder.priority == job.priority
    return equals and seniority(state, job) < seniority(state, holder)


def outranks(state: ClusterState, job: Job, holder: Job, charge: Resources, overdue: bool) -> bool:
    """Whether the job, which would pay `charge`, may take the room that is held for another."""
    queues, senior = state.queues, overdue and is_senior(state, job, holder)
    if holder.queue in (job.queue, "") or holder.queue not in queues.paths:
        return holder.priority < job.priority or senior
    if holder.reservation is None:  # the room that a reclaim freed is its queue's due
        return False
    if holder.priority < job.priority:
        return True
    entitled = queues.entitled(job.queue, charge)
    borrows = queues.borrows(holder.queue, job.queue, charge, nominated=True)
    # Age decides unless just one of the two would stay within its queue's share.
    return entitled if entitled == borrows else senior


def place_in_line(state: ClusterState, job: Job) -> tuple[str, Order]:
    policy, begun = state.ledger.policy, job.placed > 0
    share = _dominant_share(state, job) if begun and policy.order_by_share else 0.0
    priority = job.priority if policy.order_by_priority else 0
    order = -priority, begun, share, *seniority(state, job)
    return URGENT if is_partial(job) else job.queue, order


def _dominant_share(state: ClusterState, job: Job) -> float:
    used: dict[str, int] = {}
    for info in job.pods.values():
        if info.booking and info.placed:
            add(used, info.booking.charge)
    capacity = state.queues.capacity
    return max((n / capacity[name] for name, n in used.items() if name in capacity), default=0)


def next_line(state: ClusterState, lines: Collection[str]) -> str:
    if URGENT in lines:
        return URGENT
    return next(iter(lines)) if len(lines) == 1 else min(lines, key=state.queues.order)

"""The order in which queues and jobs get their turn, and the room that is held."""

from collections.abc import Collection

from gangline.engine.ledger.members import is_partial
from gangline.engine.ledger.records import Job
from gangline.engine.pending.queue import URGENT, Order
from gangline.engine.state import View
from gangline.model.quantity import Resources, add


def patience(view: View, job: Job) -> float:
    """How long the job waits before room is held for it."""
    own = job.group.max_wait_seconds if job.group else 0.0
    return own or view.ledger.policy.reserve_after_seconds


def seniority(view: View, job: Job) -> tuple[float, str]:
    return job.created + patience(view, job), job.key


def is_senior(view: View, job: Job, holder: Job) -> bool:
    """Whether an overdue job has the older claim to room that another has reserved."""
    equals = holder.reservation is not None and holder.priority == job.priority
    return equals and seniority(view, job) < seniority(view, holder)


def outranks(view: View, job: Job, holder: Job, charge: Resources, overdue: bool) -> bool:
    """Whether the job, which would pay `charge`, may take the room that is held for another."""
    queues, senior = view.queues, overdue and is_senior(view, job, holder)
    if holder.queue in (job.queue, "") or holder.queue not in queues.paths:
        return holder.priority < job.priority or senior
    if holder.reservation is None:  # the room that a reclaim freed is its queue's due
        return False
    if holder.priority < job.priority:
        return True
    entitled = queues.entitled(job.queue, charge)
    borrows = queues.borrows(holder.queue, job.queue, charge, promised=True)
    # Age decides unless just one of the two would stay within its queue's share.
    return entitled if entitled == borrows else senior


def place_in_line(view: View, job: Job) -> tuple[str, Order]:
    policy, begun = view.ledger.policy, job.placed > 0
    share = _dominant_share(view, job) if begun and policy.order_by_share else 0.0
    priority = job.priority if policy.order_by_priority else 0
    order = -priority, begun, share, *seniority(view, job)
    return URGENT if is_partial(job) else job.queue, order


def _dominant_share(view: View, job: Job) -> float:
    used: dict[str, int] = {}
    for entry in job.entries.values():
        if entry.booking and entry.placed:
            add(used, entry.booking.charge)
    capacity = view.queues.capacity
    return max((n / capacity[name] for name, n in used.items() if name in capacity), default=0)


def next_line(view: View, lines: Collection[str]) -> str:
    if URGENT in lines:
        return URGENT
    return next(iter(lines)) if len(lines) == 1 else min(lines, key=view.queues.order)

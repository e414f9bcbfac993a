"""The order in which queues, and the jobs in a queue, get their turn."""

from collections.abc import Collection

from gangline.engine.agenda import URGENT, Order
from gangline.engine.members import is_partial
from gangline.engine.records import Job
from gangline.engine.view import View
from gangline.model.quantity import add


def patience(view: View, job: Job) -> float:
    """How long the job waits before room is held for it."""
    own = job.group.max_wait_seconds if job.group else 0.0
    return own or view.ledger.policy.reserve_after_seconds


def place_in_line(view: View, job: Job) -> tuple[str, Order]:
    policy, begun = view.ledger.policy, job.placed > 0
    share = _dominant_share(view, job) if begun and policy.order_by_share else 0.0
    priority = job.priority if policy.order_by_priority else 0
    order = -priority, begun, share, job.created + patience(view, job), job.key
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

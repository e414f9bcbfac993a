"""Holds nodes for a gang that has waited long enough, as the pods on them end."""

import math
from collections.abc import Iterable

from gangline.engine.actions.attempt import REPLAN_SECONDS, Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.in_time import is_open
from gangline.engine.actions.overdrawn import plan_among_overdrawn, plan_beside_others
from gangline.engine.actions.victims import UNKNOWN_END, EndingPods
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import has_begun
from gangline.engine.ledger.records import Job, PodInfo, Reservation
from gangline.engine.ledger.running import worth
from gangline.model.reasons import ClusterEvent, Reason
from gangline.model.wording import count


def run(attempt: Attempt) -> Decision | None:
    if attempt.gang.satisfied or not attempt.overdue:  # nothing is reserved for spare pods
        return None
    if attempt.unresolvable or attempt.refusal.reason is Reason.QUEUE_QUOTA:
        return None
    job, now, ledger = attempt.job, attempt.cycle.now, attempt.ledger
    reservation, bookings, cleared = attempt.reservation, attempt.held, list[PodInfo]()
    stale = (
        reservation is None
        or now >= reservation.made + REPLAN_SECONDS
        or len(bookings) < attempt.gang.need.pods
        or not all(ledger.nodes.usable[booking.row] for booking in bookings.values())
        or not is_open(attempt.gang, bookings)
    )
    # A fresh reservation is never given up, so gangs cannot take turns at this without end.
    room = ledger.policy.reservations - _reserved_ahead(attempt) if stale else 1
    plan = plan_beside_others(attempt, -room) if room <= 0 else None
    if room <= 0 and not (plan or has_begun(job)):
        attempt.refusal = attempt.refusal.awaiting(ClusterEvent.RESERVATION)
        return None
    attempt.reserving = True
    if stale:
        attempt.state.running.refresh(attempt.cycle.budget)
        plan = (
            plan
            or plan_among_overdrawn(attempt)
            or attempt.find_room_in_any_pool(EndingPods(attempt.gang, now))
            # The last pod may have gone while its devices are still being freed.
            or attempt.still_clearing()
        )
        if plan is None:  # perhaps for lack of the nodes that another reservation holds
            attempt.planless = True
            attempt.refusal = attempt.refusal.awaiting(ClusterEvent.RESERVATION)
            return None
        start = max(plan.cost[0], now) if plan.cost[0] < UNKNOWN_END else math.inf
        reservation, bookings, cleared = Reservation(now, start), plan.bookings, plan.removed
    assert reservation
    job.reservation = reservation
    attempt.nominate(bookings, cleared)
    # A fresh plan stands until something changes, or until the room should have been free.
    again = max(reservation.made + REPLAN_SECONDS, reservation.start if stale else now)
    if not attempt.reservation and reservation.start <= now and any(e.placed for e in cleared):
        again = now  # only a holder may evict the pods whose time is up
    attempt.decision.retry_at = min(attempt.decision.retry_at, again)
    nodes = count(len({booking.row for booking in bookings.values()}), "node")
    return attempt.refuse(attempt.refusal.noting(f"room is reserved on {nodes} as it frees"))


def _reserved_ahead(attempt: Attempt) -> int:
    size = worth(attempt.ledger.policy, attempt.gang.least_charge)
    return reserved_ahead(reserved_on(attempt.ledger, attempt.gang.usable()).values(), size)


def reserved_on(ledger: Ledger, nodes: bytes) -> dict[Job, int]:
    """This gives the worth of what each reservation holds on the nodes that a gang can use."""
    return {
        holder: sum(
            worth(ledger.policy, booking.charge)
            for info in ledger.nominations[holder]
            if (booking := info.booking) and booking.row < len(nodes) and nodes[booking.row]
        )
        for holder in ledger.holders()
        if holder.reservation and not holder.reservation.firm
    }


def reserved_ahead(reserved: Iterable[int], size: int) -> int:
    """This counts the reservations that keep a gang of this worth from making one.

    Each reservation idles nodes, so few are made. A gang of 256 GPUs waits for a reservation of
    200 to start, but not for one of 64, nor for one on nodes that it cannot use.
    """
    return sum([2 * each > size for each in reserved])

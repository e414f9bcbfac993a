"""Gives a gang that has lost a node one of its spares, and evicts the pods that borrowed it."""

import math
from collections.abc import Collection, Sequence

from gangline.engine.actions import preempt
from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.victims import OVERRUN, Victims
from gangline.engine.ledger.members import has_begun
from gangline.engine.ledger.records import PodInfo, State
from gangline.engine.ledger.running import safe_until
from gangline.engine.placement.gang import Gang
from gangline.model.holds import HoldReason, spares_key
from gangline.model.reasons import ClusterEvent


def run(attempt: Attempt) -> Decision | None:
    ledger, job = attempt.ledger, attempt.job
    if not ledger.spares or attempt.gang.satisfied:
        return None
    if not (has_begun(job) or (job.hold and job.hold.reason is HoldReason.RESTART)):
        return None
    keys = spares_key(job.identity), spares_key(f"/{job.queue}")
    held = (info for key in keys for info in ledger.held.get(key, ()))
    own = [info for info in held if info.job.queue == job.queue]  # it may restart in another
    # Its own may not be ready. The queue pays for all, and a failure beats one that may not come.
    others = [
        info
        for info in ledger.spares
        if info.job.queue == job.queue and info.job.priority <= job.priority
        if info.pod.held_for not in keys
    ]
    if not (own or others) or (not attempt.reservation and attempt.still_clearing()):
        return None
    decision = _take(attempt, own) if own else None
    return decision or (_take(attempt, own + others) if others else None)


def _take(attempt: Attempt, spares: list[PodInfo]) -> Decision | None:
    ledger, rows = attempt.ledger, {info.booking.row for info in spares if info.booking}
    topics = ClusterEvent.ROOM, *attempt.refusal.wake  # it cannot be worked out once it is booked
    with attempt.lifted(spares):
        if attempt.place():
            return attempt.decision
        borrowers = Borrowers(attempt.looking_ahead, rows)
        if plan := attempt.find_room_in_any_pool(borrowers):
            attempt.decision.victims = {e: borrowers.why(e) for e in plan.removed if e.placed}
            for info in attempt.decision.victims:
                ledger.restate(info, State.RELEASING)
            return preempt.wait_for(attempt, plan, topics)
    return None


class Borrowers(Victims):
    """Shares and priorities protect no borrower. Its vetoes and budgets still do."""

    def __init__(self, gang: Gang, rows: Collection[int]) -> None:
        super().__init__(gang, None, [])
        slots = gang.state.running.slots
        for info in (info for row in rows for info in gang.ledger.pods_on_node.get(row, ())):
            lent = info.pod.terms and info.pod.terms.borrowed and info.job is not gang.job
            if lent and info in slots and self.rank[slots[info]] == math.inf:
                self.rank[slots[info]] = OVERRUN if safe_until(info) <= gang.cycle.now else math.inf

    def why(self, info: PodInfo) -> str:
        return "it had borrowed a spare node, which is needed now"

    def _ranks_below(self, info: PodInfo) -> bool:
        return True

    def _queue_can_give(self, info: PodInfo, bundle: Sequence[PodInfo]) -> bool:
        return True

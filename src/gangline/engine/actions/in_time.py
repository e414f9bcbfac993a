"""Refuses room that would come free too late, on a node that is closed to the gang by then."""

import math
from collections.abc import Callable, Mapping

from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import UNKNOWN_END, Candidates, EndingPods
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.gang import Gang

_BIND_SECONDS = 60.0  # for the evictions to be sent, their pods to be seen gone, and the binds


def in_time(gang: Gang, candidates: Candidates, find: Callable[[], Plan | None]) -> Plan | None:
    """This searches again without the nodes that close before the last plan's room is free."""
    plan = find()
    timed = [placer for placer in gang.placers if placer.until < math.inf]
    try:
        while plan and timed:
            start = free_at(gang, candidates, plan)
            for placer in timed:
                placer.postpone(start)
            if is_open(gang, plan.bookings):
                break
            plan = find()
    finally:
        for placer in timed:
            placer.postpone(None)
    return plan


def is_open(gang: Gang, bookings: Mapping[PodInfo, Booking]) -> bool:
    """This says whether each pod could use its node, if that were empty."""
    ceilings = {placer: placer.ceiling() for placer in gang.placers}
    rows = ((info, booking.row) for info, booking in bookings.items() if gang.places(info))
    return all(ceilings[gang.placer_of(info)][row] for info, row in rows)


def free_at(gang: Gang, candidates: Candidates, plan: Plan) -> float:
    """Pods with no known end may end at any moment, so the gang may as well wait for them."""
    now, rules = gang.cycle.now, gang.ledger.rules
    if isinstance(candidates, EndingPods):
        return max(plan.cost[0], now) if plan.cost[0] < UNKNOWN_END else now
    delays = (rules(e.job.queue).notice_seconds + e.pod.grace_seconds for e in plan.removed)
    return now + max(delays, default=0.0) + _BIND_SECONDS

"""The pods that an overdue job may evict because their time in its room, or its quota, is up."""

import math

import numpy as np
from numpy.typing import NDArray

from gangline.engine.actions.precedence import may_evict
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.entitlement import Entitlement
from gangline.model.policy import Policy


def can_enforce(policy: Policy) -> bool:
    return bool(policy.reservations and policy.evict_whole_gangs) and (
        policy.preempt or policy.reclaim
    )


def time_is_up(gang: Gang, for_quota: bool = False) -> NDArray[np.float64]:
    """This gives, by slot, the time after which the gang may evict a pod that has no veto."""
    running, job, queues = gang.state.running, gang.job, gang.state.queues
    table, policy = running.table, gang.ledger.policy
    until, borrowed = table["backfilled_until"], table["borrowed"]
    marked = (until < math.inf) & (table["account"] > 0)
    if for_quota:  # it holds no room, so only its own queue's jobs have passed it
        own = [index for (queue, _), index in running.accounts.items() if queue == job.queue]
        marked &= ~borrowed & np.isin(table["account"], own)
    if not (marked.any() and (policy.preempt or policy.reclaim) and may_evict(gang)):
        return np.full(running.size, math.inf)
    # An opportunistic pod took no room from a job that came after it.
    marked &= ~borrowed | (until >= job.created)
    present = set(table["account"][marked].tolist())
    exposed, within = np.zeros((2, len(running.accounts) + 1), bool)
    entitlement = Entitlement(queues, job.queue, gang.least_charge)
    for (queue, priority), index in running.accounts.items():
        if index in present and priority <= job.priority and queues.yields(queue, job.queue):
            excess = entitlement.stated_excess(queue) if queue != job.queue else {}
            exposed[index], within[index] = True, bool(excess) and not any(excess.values())
    # What a queue deserves is its own, in whatever order its jobs came by it.
    marked &= exposed[table["account"]] & (borrowed | ~within[table["account"]])
    return np.where(marked, np.where(borrowed, -math.inf, until), math.inf)

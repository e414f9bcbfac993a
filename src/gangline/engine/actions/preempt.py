"""Evicts pods for a gang: lower priorities in its own queue, or borrowers in other queues."""

import heapq
import math
from collections.abc import Iterator

from gangline.engine.actions.attempt import REPLAN_SECONDS, Attempt, Turn
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.estimates import could_help
from gangline.engine.actions.fair_order import goes_first
from gangline.engine.actions.idle import entitlement_of
from gangline.engine.actions.lost_work import unsaved_seconds
from gangline.engine.actions.nominations import WAITS_BY_CHOICE
from gangline.engine.actions.overruns import time_is_up
from gangline.engine.actions.precedence import (
    Standing,
    Tier,
    borrowers,
    lower_priorities,
    may_evict,
    may_outrank,
    quota_holders_last,
)
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import EndingPods, Late, Victims
from gangline.engine.ledger.records import State
from gangline.engine.ledger.running import worth
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.quota.entitlement import Entitlement
from gangline.model.nodes import Node
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic
from gangline.model.wording import count

_RIVALS = 4
_OVERSTATED = 2  # a stated run time is a limit, and most jobs end well before it

Found = tuple[Plan, Victims]


def run(attempt: Attempt) -> Decision | None:
    if attempt.unresolvable:
        return None
    topics = attempt.refusal.wake
    plan = (None if attempt.reservation else attempt.still_clearing()) or _evict(attempt)
    return wait_for(attempt, plan, topics) if plan else None


def wait_for(attempt: Attempt, plan: Plan, topics: tuple[Topic, ...]) -> Decision:
    """This nominates the gang for the room that a plan clears."""
    ledger, decision = attempt.ledger, attempt.decision
    attempt.nominate(plan.bookings, plan.removed)
    if not decision.victims:
        decision.moved = any(info.booking != old for info, old in attempt.held.items())
    rows = {booking.row for booking in plan.bookings.values()}
    rows.update(info.booking.row for info in plan.removed if info.booking)
    nodes: list[Topic] = [(Node, ledger.nodes.names[row]) for row in sorted(rows)]
    leaving = count(len(plan.removed), "terminating pod") if plan.removed else "what has left"
    text = f"room is held on {count(len(nodes), 'node')}, waiting for {leaving} to free it"
    wake = [topic for topic in topics if topic is not ClusterEvent.VICTIMS]
    return attempt.refuse(Refusal(Reason.PREEMPTING, text, (*wake, *nodes)))


def _evict(attempt: Attempt) -> Plan | None:
    """This chooses the victims, and marks them as leaving."""
    job, gang, policy = attempt.job, attempt.gang, attempt.ledger.policy
    allowed = policy.elastic_pods_evict or not gang.satisfied
    if not (allowed and (policy.preempt or policy.reclaim) and may_evict(gang)):
        return None
    # Lesser work may yet start, bit by bit, in room that is too small for the gang.
    standing = Standing(job.queue, job.priority, tuple(gang.least_charge))
    attempt.refusal = attempt.refusal.awaiting(standing)
    hopeful = attempt.reservation or attempt.follows_evictions
    if not (hopeful or _may_outrank(attempt) or _passed_for_quota(attempt)):
        return None
    attempt.displace()
    for pods in attempt.batch_sizes():
        attempt.want(pods)
        if found := min(_in_each_pool(attempt), key=_cost, default=None):
            plan, victims = found
            if any(info.placed for info in plan.removed):
                plan = _freed_in_another_pool(attempt) or plan
            known_at = attempt.turn.shares_known_at
            if attempt.cycle.now < known_at and any(map(victims.reclaims_by_weight, plan.removed)):
                attempt.decision.retry_at = min(attempt.decision.retry_at, known_at)
                attempt.refusal = attempt.refusal.awaiting(ClusterEvent.ALL_TRIED)
                return None
            attempt.decision.victims = {e: victims.why(e) for e in plan.removed if e.placed}
            attempt.evicted_from = victims
            for info in attempt.decision.victims:
                attempt.ledger.restate(info, State.RELEASING)
            return plan
    return None


def _passed_for_quota(attempt: Attempt) -> bool:
    """A job that waits for quota reserves nothing, yet holds those that passed it to a time."""
    starved = attempt.overdue and attempt.refusal.reason is Reason.QUEUE_QUOTA
    if not (starved and attempt.ledger.policy.order_by_size) or attempt.gang.satisfied:
        return False
    attempt.state.running.refresh(attempt.cycle.budget)
    return bool((time_is_up(attempt.gang, for_quota=True) < math.inf).any())


def _freed_in_another_pool(attempt: Attempt) -> Plan | None:
    """Pods that are leaving anyway may make room, even in a pool where the gang may evict none."""
    if len(attempt.gang.choices) < 2:
        return None
    leaving = Victims(attempt.looking_ahead, None, [])
    return attempt.find_room_in_any_pool(leaving) if leaving.levels() else None


def _may_outrank(attempt: Attempt) -> bool:
    """A gang's pods may go to different pools, each within the quota there."""
    job, gang = attempt.job, attempt.gang
    charges = [gang.least_charge]
    if len(gang.pods) > 1 and attempt.state.queues.pooled:
        charges += [attempt.gang.least_charge for _ in attempt.pool_choices()]
    return any(may_outrank(attempt.state, job.queue, job.priority, each) for each in charges)


def _cost(found: Found) -> tuple[bool, int]:
    """Ranks mean something only within one search. Borrowers go before the job's own queue."""
    plan, victims = found
    return any(victims.preempts(info) for info in plan.removed), plan.cost[1]


def _in_each_pool(attempt: Attempt) -> Iterator[Found]:
    for _ in attempt.pool_choices():
        if found := _reclaim(attempt) or _search(attempt, None, []):
            yield found


def _reclaim(attempt: Attempt) -> Found | None:
    """This searches among the borrowers and, after them, the job's own lower priorities."""
    job, entitlement = attempt.job, entitlement_of(attempt.gang)
    if not (attempt.ledger.policy.reclaim and entitlement.possible):
        return None
    tiers = borrowers(attempt.gang, entitlement)
    if tiers and _kept_from_idle_room(attempt):
        stated = ([each for each in tier if entitlement.is_stated(each[0])] for tier in tiers)
        tiers = list(filter(None, stated))
    if not tiers:
        return None
    queues = {queue for tier in tiers for queue, _ in tier}
    with (
        attempt.without(attempt.reserved_in_its_queue()),
        attempt.limited(entitlement.limits(queues)),
    ):
        found = _search(attempt, entitlement, tiers)
        if found is None and (reordered := quota_holders_last(attempt.state, entitlement, tiers)):
            found = _search(attempt, entitlement, reordered)
        if found is None or attempt.weighed:
            return found
        plan, victims = found
        if not entitlement.guaranteed and _waiting_costs_less(attempt, plan, victims):
            if WAITS_BY_CHOICE not in attempt.refusal.notes:
                attempt.refusal = attempt.refusal.noting(WAITS_BY_CHOICE)
            return None
    others = {info.job.queue for info in plan.removed if info.placed} - {job.queue}
    if not all(map(entitlement.is_stated, others)) and _would_be_taken(attempt, plan):
        return None
    return found


def _kept_from_idle_room(attempt: Attempt) -> bool:
    """A job that past use keeps out of reserved room must not evict by weight instead."""
    job, placers = attempt.job, attempt.gang.placers
    first = [
        holder
        for holder in attempt.holders
        if holder.queue != job.queue and holder.reservation
        if goes_first(attempt.state, holder, job)
    ]
    room = [placer.most() for placer in placers] if first else []
    with attempt.without(first):
        return any(placer.most() > pods for placer, pods in zip(placers, room, strict=False))


def _search(attempt: Attempt, entitlement: Entitlement | None, tiers: list[Tier]) -> Found | None:
    own = lower_priorities(attempt.gang)
    if attempt.overdue and attempt.reservation:
        late = Late.IN_ITS_ROOM
    else:
        late = Late.FOR_QUOTA if _passed_for_quota(attempt) else Late.NONE
    attempt.passed_for_quota |= late is Late.FOR_QUOTA
    if not (tiers or own) and late is Late.NONE:
        return None
    attempt.refusal = attempt.refusal.awaiting(ClusterEvent.VICTIMS)
    if not (attempt.gang.simple or could_help(attempt.looking_ahead)):
        return None
    attempt.state.running.refresh(attempt.cycle.budget)
    if not (tiers or own or Victims.may_exist_without_tiers(attempt.state)):
        return None
    victims = attempt.victims(entitlement, tiers + own, late)
    if plan := attempt.find_room(victims):
        return plan, victims
    attempt.decision.retry_at = min(attempt.decision.retry_at, victims.next_chance)
    return None


def _waiting_costs_less(attempt: Attempt, plan: Plan, victims: Victims) -> bool:
    """This says whether stated run times make room likely for less than a reclaim would destroy.

    Both are in worth times seconds: the gang's whole wait, and the victims' work so far.
    """
    policy, now = attempt.ledger.policy, attempt.cycle.now
    if not policy.reservations or attempt.job.placed:
        return False
    size = worth(policy, attempt.gang.least_charge)
    work = sum(
        worth(policy, info.booking.charge) * unsaved_seconds(info, now)
        for info in plan.removed
        if info.booking and victims.reclaims(info) and not info.pod.ends_at
    )
    since = min(info.pod.created for info in attempt.kinds)
    patience = min(work / max(size, 1), policy.reclaim_within_seconds)
    if not work or since + patience <= now:
        return False
    ending = EndingPods(attempt.gang, now)
    ending.rank[ending.rank >= since + _OVERSTATED * patience] = math.inf
    if (later := attempt.find_room(ending)) is None:
        return False
    attempt.decision.retry_at = max(min(later.cost[0], since + patience), now + REPLAN_SECONDS)
    return True


def _would_be_taken(attempt: Attempt, plan: Plan) -> bool:
    """This says whether more urgent work of the same queue would take the reclaimed room.

    That work was too large for the queue's share, and must not get evictions by proxy.
    """
    job, ledger, cycle = attempt.job, attempt.ledger, attempt.cycle
    if max(ledger.accounts[job.queue]) == job.priority or all(
        info.job.queue == job.queue for info in plan.removed if info.placed
    ):
        return False
    rivals = (
        rival
        for rival in attempt.turn.waiting
        if rival.queue == job.queue and rival.priority > job.priority and not rival.placed
        if rival.refusal and ClusterEvent.ROOM in rival.refusal.wake
        if rival.refusal.reason is not Reason.PREEMPTING
    )
    for rival in heapq.nsmallest(_RIVALS, rivals, key=lambda r: (-r.priority, r.key)):
        ready = ready_pods(ledger, rival, rival.waiting(), cycle.now)
        if ready.refusal:
            continue
        reservation = rival.reservation
        try:
            with ledger.trial():
                for info in plan.removed:
                    ledger.assign(info, None)
                decision = Attempt(
                    attempt.state, cycle, Turn(rival, ready.kinds, attempt.turn.actions)
                ).run()
        finally:
            rival.reservation = reservation
        if decision.placed or decision.victims:
            return True
    return False

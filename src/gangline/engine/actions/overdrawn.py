"""The pods that a gang whose queue is behind should wait for: those of the queues that are ahead.

If it waited for its own queue's pods, which may well end sooner, its queue would never catch up.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.fair_order import orders_namespaces, ranks
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import UNKNOWN_END, EndingPods
from gangline.engine.ledger.running import namespace_id
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.drains import Drain, User
from gangline.engine.quota.gpu_units import gpus, measured
from gangline.engine.quota.past_use import PastUse
from gangline.model.quantity import Resources

# In its queue's usual run times. Nobody waits for a pod that is older, or says that it needs more.
_PATIENCE = 3
_CLEARLY = 1.03
_MOST_BESIDE = 3
_GROWTH = 0.6  # of the gang's size, as other pods of its queue may end while it waits


class Rival(NamedTuple):
    """This is a queue or namespace with running pods, and what is compared for it."""

    holder: User
    own: User  # in a tree, these two are the queues where the paths part
    other: User
    ratio: float  # of the other's weight to the own


def may_plan_beside_others(past: PastUse, charge: Resources, too_many: int) -> bool:
    shared = past.in_force and past.is_shared
    return shared and too_many < _MOST_BESIDE and gpus(measured(past.policy, charge)) > 1


def plan_beside_others(attempt: Attempt, too_many: int) -> Plan | None:
    """Where no more gangs may reserve, a few still may if others are clearly ahead of their queue.

    Otherwise a queue of small jobs would keep all that one reservation at a time leaves over.
    """
    job, past, queues = attempt.job, attempt.state.past, attempt.state.queues
    if not may_plan_beside_others(past, attempt.gang.least_charge, too_many):
        return None
    asked = measured(past.policy, attempt.gang.least_charge)
    holders = (each for each in attempt.ledger.holders() if each.reservation)
    if any((each.queue, each.namespace) == (job.queue, job.namespace) for each in holders):
        for name in queues.counted(job.queue, asked):
            if queues.used(job.queue, name) + asked[name] > queues.shares(name).get(job.queue, 0):
                return None
    return plan_among_overdrawn(attempt, 1.0 if attempt.reservation else _CLEARLY)


def plan_among_overdrawn(attempt: Attempt, lead: float = 1.0) -> Plan | None:
    """None leaves the gang to wait for whatever ends soonest."""
    gang, job, past, now = attempt.gang, attempt.job, attempt.state.past, attempt.cycle.now
    if not (past.in_force and past.is_shared) or job.placed or job.hold:
        return None
    ahead = [
        each
        for each in chain(_other_queues(gang), _other_namespaces(gang))
        if lead * each.ratio * past.expected(*each.own) < past.expected(*each.other)
    ]
    if plan := _plan_in_place(attempt, ahead):
        _begin_drains(gang, plan, ahead, now)
        return plan
    # A queue that is ahead only while its one large job runs has nodes that are easy to clear, but
    # taking turns with it would never stop a queue that has been far ahead all along.
    leads = [
        past.mean(*each.other) / max(each.ratio * past.mean(*each.own), 1e-9) for each in ahead
    ]
    top = max(leads, default=0.0)
    furthest = [each for each, n in zip(ahead, leads, strict=True) if n >= min(math.sqrt(top), top)]
    for rivals in filter(None, (furthest, ahead) if furthest != ahead else (ahead,)):
        pods = _ending(gang, rivals, now)
        if pods and (plan := attempt.find_room_in_any_pool(pods)):
            _begin_drains(gang, plan, rivals, now)
            return plan
    return None


def _plan_in_place(attempt: Attempt, ahead: list[Rival]) -> Plan | None:
    """A gang stays on the nodes that it is clearing of many jobs, while one's queue is ahead.

    If it moved whenever other nodes looked better, that queue would refill the room that it left.
    """
    gang, on_node = attempt.gang, attempt.ledger.pods_on_node
    rows = sorted({each.row for each in attempt.held.values()}) if attempt.reservation else []
    jobs = {info.job for row in rows for info in on_node.get(row, ()) if info.placed}
    users = {(job.queue, name) for job in jobs for name in ("", job.namespace)}
    if len(jobs) < 2 or not any(each.holder in users for each in ahead):
        return None
    others = [*_other_queues(gang), *_other_namespaces(gang)]
    if not (pods := _ending(gang, others, attempt.cycle.now)):
        return None
    pods.rank[~np.isin(gang.state.running.table["row"], rows)] = math.inf
    return attempt.find_room_in_any_pool(pods)


def _begin_drains(gang: Gang, plan: Plan, rivals: list[Rival], now: float) -> None:
    past, jobs = gang.state.past, {info.job for info in plan.removed}
    if len(jobs) < 2:  # no room stands idle while one job ends
        return
    cleared = {(each.queue, name) for each in jobs for name in ("", each.namespace)}
    until = now + _PATIENCE * max(past.usual_run(each.queue) for each in jobs)
    growth = _GROWTH * gpus(measured(past.policy, gang.least_charge))
    for each in rivals:
        # Not from `expected`, or two drains could keep up each other's bounds for ever.
        mine, theirs = past.projected(*each.own), past.projected(*each.other)
        if each.holder in cleared and each.ratio * mine < theirs:
            # A parent may never grow, if the gang also takes the room of the queue's siblings.
            owner = gang.job.queue, each.own[1]
            drain = Drain(until, owner, past.held_by(owner) + growth, mine, {each.other: theirs})
            past.drains.begin(each.own, drain)


def _ending(gang: Gang, ahead: list[Rival], now: float) -> EndingPods | None:
    running, past = gang.state.running, gang.state.past
    running.refresh(gang.cycle.budget)
    queues = {each.holder[0] for each in ahead}
    table, usual = running.table, np.zeros(len(running.accounts) + 1)
    own = np.zeros(len(usual), bool)
    for (queue, _), index in running.accounts.items():
        if queue in queues:
            usual[index], own[index] = past.usual_run(queue), queue == gang.job.queue
    patience = _PATIENCE * usual[table["account"]]
    namespaces = [namespace_id(each.holder[1]) for each in ahead if each.holder[1]]
    patience[own[table["account"]] & ~np.isin(table["namespace"], namespaces)] = 0
    pods = EndingPods(gang, now)
    soon = np.where(pods.rank == UNKNOWN_END, now - table["started"], pods.rank - now) < patience
    pods.rank[~soon & (pods.rank > now)] = math.inf
    return pods if soon.any() else None


def _other_queues(gang: Gang) -> Iterator[Rival]:
    """These have waiting jobs, and so would take again whatever room they free."""
    job, queues, past = gang.job, gang.state.queues, gang.state.past
    own, wanted = ranks(gang.state, job), measured(past.policy, gang.least_charge)
    for name in list(past.holdings.of_queue):  # a search may pause, and pods come and go
        path = queues.paths.get(name)
        if not path or path[0].priority != queues.paths[job.queue][0].priority:
            continue
        gang.cycle.budget.spend(10)
        levels = zip(own, path[-2::-1], strict=False)
        rank, branch = next(((r, q) for r, q in levels if r.queue != q.key), (None, path[0]))
        waits = any(a.demand.get(r, 0) > a.claims(r) for a in queues.accounts(name) for r in wanted)
        if waits and rank and rank.borrows:
            ratio = branch.weight / queues.paths[rank.queue][0].weight
            yield Rival((name, ""), (rank.queue, ""), (branch.key, ""), ratio)


def _other_namespaces(gang: Gang) -> list[Rival]:
    own = gang.job.queue, gang.job.namespace
    users = gang.state.past.holdings.of_namespace if orders_namespaces(gang.state, own[0]) else {}
    return [Rival(each, own, each, 1.0) for each in users if each[0] == own[0] and each != own]

"""The pods that a gang whose queue is behind should wait for: those of the queues that are ahead.

If it waited for its own queue's pods, which may well end sooner, its queue would never catch up.
"""

import math

import numpy as np

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.fair_order import orders_namespaces, ranks
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import UNKNOWN_END, EndingPods
from gangline.engine.ledger.running import namespace_id
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.drains import Drain, held_by
from gangline.engine.quota.gpu_units import gpus, measured

# In its queue's usual run times. Nobody waits for a pod that is older, or says that it needs more.
_PATIENCE = 3
_CLEARLY = 1.03


def plan_beside_others(attempt: Attempt) -> Plan | None:
    """Where no more gangs may reserve, one still may if another queue is clearly ahead of its own.

    Otherwise a queue of small jobs would keep all that one reservation at a time leaves over.
    """
    job, past = attempt.job, attempt.state.past
    if not past.in_force or gpus(measured(past.policy, attempt.gang.least_charge)) <= 1:
        return None
    holders = (each for each in attempt.ledger.nominations if each.reservation)
    if any((each.queue, each.namespace) == (job.queue, job.namespace) for each in holders):
        return None
    return plan_among_overdrawn(attempt, 1.0 if attempt.reservation else _CLEARLY)


def plan_among_overdrawn(attempt: Attempt, lead: float = 1.0) -> Plan | None:
    """None leaves the gang to wait for whatever ends soonest."""
    gang, job, past, now = attempt.gang, attempt.job, attempt.state.past, attempt.cycle.now
    if not (past.in_force and past.is_shared) or job.placed or job.hold:
        return None
    drains = {(job.queue, ""): Drain(), (job.queue, job.namespace): Drain()}
    queues = _queues_ahead(gang, drains[job.queue, ""], lead)
    namespaces = _namespaces_ahead(gang, drains[job.queue, job.namespace], lead)
    if queues or namespaces:
        attempt.state.running.refresh(attempt.cycle.budget)
    pods = _ending(gang, queues, namespaces, now) if queues or namespaces else None
    plan = attempt.find_room_in_any_pool(pods) if pods else None
    size = gpus(measured(past.policy, gang.least_charge))
    if plan and len(jobs := {info.job for info in plan.removed}) > 1:
        wait = _PATIENCE * max(past.usual_run(each.queue) for each in jobs)
        cleared = {(each.queue, each.namespace) for each in jobs}
        ancestry = attempt.state.queues.ancestry
        cleared |= {(name, "") for queue, _ in cleared for name in ancestry(queue)}
        for user, drain in drains.items():
            drain.at_least = {key: n for key, n in drain.at_least.items() if key in cleared}
            if drain.at_least:
                drain.until, drain.target = now + wait, held_by(past.holdings, user) + 0.6 * size
                past.drains.begin(user, drain)
    return plan


def _ending(gang: Gang, queues: set[str], namespaces: list[str], now: float) -> EndingPods | None:
    running, past = gang.state.running, gang.state.past
    table, usual = running.table, np.zeros(len(running.accounts) + 1)
    own = np.zeros(len(usual), bool)
    for (queue, _), index in running.accounts.items():
        if queue in queues or queue == gang.job.queue:
            usual[index], own[index] = past.usual_run(queue), queue == gang.job.queue
    patience = _PATIENCE * usual[table["account"]]
    ahead = np.isin(table["namespace"], [namespace_id(name) for name in namespaces])
    patience[own[table["account"]] & ~ahead] = 0
    pods = EndingPods(gang, now)
    soon = np.where(pods.rank == UNKNOWN_END, now - table["started"], pods.rank - now) < patience
    pods.rank[~soon & (pods.rank > now)] = math.inf
    return pods if soon.any() else None


def _queues_ahead(gang: Gang, drain: Drain, lead: float) -> set[str]:
    """These have used more than the gang's queue, and would take again whatever room they free."""
    state, job = gang.state, gang.job
    queues, past, found = state.queues, state.past, set[str]()
    own, wanted = ranks(state, job), measured(past.policy, gang.least_charge)
    for name in list(past.holdings.of_queue):  # a search may pause, and pods come and go
        path = queues.paths.get(name)
        if not path or path[0].priority != queues.paths[job.queue][0].priority:
            continue
        gang.cycle.budget.spend(10)
        levels = zip(own, path[-2::-1], strict=False)
        if parted := next(((rank, q) for rank, q in levels if rank.queue != q.key), None):
            rank, branch = parted
            accounts = queues.accounts(name)
            waits = any(a.demand.get(r, 0) > a.claims(r) for a in accounts for r in wanted)
            theirs = past.expected(branch.key, 0.0, name)
            if waits and rank.borrows and lead * rank.use < theirs / branch.weight:
                found.add(name)
                # Not from `expected`, or two drains could keep each other's bounds for ever.
                mine = past.projected(rank.queue, gpus(wanted), job.queue)
                theirs = past.projected(branch.key, 0.0, name)
                if mine / queues.paths[rank.queue][0].weight < theirs / branch.weight:
                    drain.at_most[rank.queue, ""], drain.at_least[branch.key, ""] = mine, theirs
    return found


def _namespaces_ahead(gang: Gang, drain: Drain, lead: float) -> list[str]:
    job, past, found = gang.job, gang.state.past, list[str]()
    if not orders_namespaces(gang.state, job.queue):
        return found
    size = gpus(measured(past.policy, gang.least_charge))
    own = lead * past.expected(job.queue, size, job.queue, job.namespace)
    mine = past.projected(job.queue, size, job.queue, job.namespace)
    for queue, name in past.holdings.of_namespace:
        other = queue == job.queue and name != job.namespace
        if other and own < past.expected(queue, 0.0, queue, name):
            found.append(name)
            if mine < (theirs := past.projected(queue, 0.0, queue, name)):
                drain.at_most[queue, job.namespace], drain.at_least[queue, name] = mine, theirs
    return found

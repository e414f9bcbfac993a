"""The pods that a gang whose queue is behind should wait for: those of the queues that are ahead.

If it waited for its own queue's pods, which may well end sooner, its queue would never catch up.
"""

import math

import numpy as np

from gangline.engine.actions.fair_order import orders_namespaces, ranks, use_in_queue
from gangline.engine.actions.victims import UNKNOWN_END, EndingPods
from gangline.engine.ledger.records import Job
from gangline.engine.ledger.running import namespace_id
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.gpu_units import measured
from gangline.engine.state import ClusterState

# In its queue's usual run times. Nobody waits for a pod that is older, or says that it needs more.
_PATIENCE = 3


def overdrawn_pods(gang: Gang, now: float) -> EndingPods | None:
    """None means that there are none, or that they are all the pods there are to wait for."""
    state, job, running = gang.state, gang.job, gang.state.running
    if not (state.past.in_force and state.past.is_shared) or job.placed or job.hold:
        return None
    queues, namespaces = _queues_ahead(gang), _namespaces_ahead(state, job)
    if not (queues or namespaces):
        return None
    table, usual, own = running.table, *np.zeros((2, len(running.accounts) + 1))
    for (queue, _), index in running.accounts.items():
        if queue in queues or queue == job.queue:
            usual[index], own[index] = state.past.usual_run(queue), queue == job.queue
    patience = _PATIENCE * usual[table["account"]]
    patience[(own[table["account"]] > 0) & ~np.isin(table["namespace"], namespaces)] = 0
    pods = EndingPods(gang, now)
    soon = np.where(pods.rank == UNKNOWN_END, now - table["started"], pods.rank - now) < patience
    others = ~soon & (pods.rank > now) & (pods.rank < math.inf)
    pods.rank[others] = math.inf
    return pods if others.any() and soon.any() else None


def _queues_ahead(gang: Gang) -> set[str]:
    """These have used more than the gang's queue, and would take again whatever room they free."""
    state, job = gang.state, gang.job
    queues, past, found = state.queues, state.past, set[str]()
    own, wanted = ranks(state, job), measured(past.policy, gang.least_charge)
    for name in past.holdings.of_queue:
        path = queues.paths.get(name)
        if not path or path[0].priority != queues.paths[job.queue][0].priority:
            continue
        gang.cycle.budget.spend(10)
        levels = zip(own, path[-2::-1], strict=False)
        if parted := next(((rank, q) for rank, q in levels if rank.queue != q.key), None):
            rank, branch = parted
            accounts = queues.accounts(name)
            waits = any(a.demand.get(r, 0) > a.claims(r) for a in accounts for r in wanted)
            theirs = past.expected(branch.key, 0.0, name) / branch.weight
            if waits and rank.borrows and rank.use < theirs:
                found.add(name)
    return found


def _namespaces_ahead(state: ClusterState, job: Job) -> list[int]:
    if not orders_namespaces(state, job.queue):
        return []
    past, own = state.past, use_in_queue(state, job)
    return [
        namespace_id(name)
        for queue, name in past.holdings.of_namespace
        if queue == job.queue and name != job.namespace
        if own < past.expected(queue, 0.0, queue, name)
    ]

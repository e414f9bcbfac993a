"""Tells when past use has let a job start above its queue's share, ahead of another queue's.

That queue could at once reclaim the room by weight. So the job's terms say that it is its turn.
"""

from itertools import chain, islice

import numpy as np

from gangline.engine.actions.decision import Decision
from gangline.engine.actions.fair_order import ranks, where_they_part
from gangline.engine.ledger.records import PodInfo
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.quota.gpu_units import measured
from gangline.engine.state import ClusterState
from gangline.model.groups import Queue
from gangline.model.policy import ROOT
from gangline.model.quantity import Resources, add

_RIVALS = 32  # with more than this to look at, one of them is taken to have been passed
_LONGEST = 4  # half-lives; a turn lasts for one, or for the job's run time up to this
_STARTUP_SECONDS = 3600.0
_STEPS = 64  # totals are rounded to this part of the cluster, so that their divisions are kept


def turn_until(state: ClusterState, pending: PendingQueue, decision: Decision, now: float) -> float:
    """This returns until when the pods just placed are safe from reclaim by weight, or 0."""
    job, pods = decision.job, decision.placed
    rivals = (each for each in pending.heads() if each.queue != job.queue)
    if decision.borrowed or not (state.past.in_force and (rival := next(rivals, None))):
        return 0.0
    charge: dict[str, int] = {}
    for info in pods:
        add(charge, info.booking.charge if info.booking else {})
    totals = _contended(state, pods[-1], charge)
    path = state.queues.paths.get(job.queue, ())[:-1]
    if not (over := {queue.key for queue in path if _is_over(state, queue, charge, totals)}):
        return 0.0
    own = ranks(state, job, pods)
    parts = (where_they_part(state, own, each) for each in chain([rival], islice(rivals, _RIVALS)))
    passed = any(each and each[0] < each[1] and each[0].queue in over for each in parts)
    if not (passed or next(rivals, None)):
        return 0.0
    half_life, stated = state.past.half_life, max(map(state.ledger.run_seconds, pods))
    return now + min(max(half_life, stated + _STARTUP_SECONDS * bool(stated)), _LONGEST * half_life)


def _is_over(state: ClusterState, queue: Queue, charge: Resources, totals: Resources) -> bool:
    queues = state.queues
    if queue.deserved:
        return True  # it keeps only its quota, and `ranks` knows whether the job is within that
    return any(
        queues.claimed(queue.key, r) > queues.shares(r, totals.get(r)).get(queue.key, 0)
        for r in queues.counted(queue.key, charge)
    )


def _contended(state: ClusterState, sample: PodInfo, charge: Resources) -> Resources:
    """Shares by weight are of what the queues hold, and of the idle room that is of use."""
    ledger, queues, requests = state.ledger, state.queues, sample.pod.shape.requests
    totals = {}
    for name in measured(ledger.policy, charge).keys() & queues.capacity.keys():
        idle = 0
        if requests.get(name) and name in ledger.allocatable:
            free = ledger.free[name] + ledger.nominated.get(name, 0)
            rows = selected(ledger.nodes, sample.pod.shape) & ledger.nodes.usable
            idle = int(np.maximum(free // requests[name], 0)[rows].sum()) * sample.charge.get(
                name, 0
            )
        capacity = queues.capacity[name]
        totals[name] = (queues.claimed(ROOT, name) + idle) * _STEPS // capacity * capacity // _STEPS
    return totals

"""Which of two waiting jobs goes first by past use. It decides who gets room, and evicts nobody."""

from itertools import islice
from typing import NamedTuple

from gangline.engine.ledger.pools import in_pool
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.quota.gpu_units import above, measured
from gangline.engine.state import ClusterState
from gangline.model.groups import Queue
from gangline.model.quantity import add, base_of, pool_of


class Rank(NamedTuple):
    """This is how one queue on a job's path stands. Lower goes first."""

    borrows: bool  # the job does not fit in a stated quota
    use: float  # if so, its average above that quota for its weight; else how full the quota is
    queue: str


def goes_first(state: ClusterState, job: Job, other: Job) -> bool | None:
    """None means that past use has no say between the two, as when one has begun or resumes."""
    if not state.past.in_force or job.placed or other.placed or job.hold or other.hold:
        return None
    if job.queue != other.queue:
        parted = where_they_part(state, ranks(state, job), other)
        return parted[0] < parted[1] if parted else None
    equals = job.priority == other.priority and job.namespace != other.namespace
    if not (equals and orders_namespaces(state, job.queue)):
        return None
    mine, theirs = (state.past.expected(job.queue, each.namespace) for each in (job, other))
    return None if mine == theirs else mine < theirs


def orders_namespaces(state: ClusterState, queue: str) -> bool:
    path = state.queues.paths.get(queue) if state.past.in_force else None
    return bool(path and not path[0].fifo and state.ledger.policy.order_by_share)


def where_they_part(state: ClusterState, own: list[Rank], other: Job) -> tuple[Rank, Rank] | None:
    """Stated quota and the queues' priorities come before past use, and then this gives None."""
    paths, theirs = state.queues.paths, ranks(state, other)
    if own and theirs and paths[own[-1].queue][0].priority == paths[other.queue][0].priority:
        for mine, rival in zip(own, theirs, strict=False):
            if mine.queue != rival.queue:
                return (mine, rival) if mine.borrows and rival.borrows else None
    return None


def ranks(state: ClusterState, job: Job, pods: list[PodInfo] | None = None) -> list[Rank]:
    """There is one for each queue on the job's path, from the top."""
    found, full = [], None
    for queue in state.queues.paths.get(job.queue, ())[:-1]:
        if queue.deserved or queue.guarantee:
            full = _fullness(state, queue, pods or _next_pods(job))
        use = state.past.expected(queue.key) / queue.weight if full is None else full
        found.append(Rank(full is None, use, queue.key))
    state.ledger.meter.add(10 * len(found))
    return found[::-1]


def first(rivals: list[list[Rank]], depth: int = 0) -> list[Rank]:
    """Among its siblings, each queue is represented by the job that goes first below it."""
    if max(map(len, rivals)) == min(map(len, rivals)) == depth + 1:
        return min(rivals, key=lambda each: each[depth])
    branches: dict[str, list[list[Rank]]] = {}
    for each in rivals:
        if len(each) == depth:  # a parent takes no jobs, so its own are refused at once
            return each
        branches.setdefault(each[depth].queue, []).append(each)
    best = [each[0] if len(each) == 1 else first(each, depth + 1) for each in branches.values()]
    return min(best, key=lambda each: each[depth])


def _next_pods(job: Job) -> list[PodInfo]:
    return list(islice(job.waiting(), max(job.minimum - job.placed, 1)))


def _fullness(state: ClusterState, queue: Queue, pods: list[PodInfo]) -> float | None:
    """This says how full the queue's stated quota is, or gives None if the pods do not fit it."""
    charge: dict[str, int] = {}
    for info in pods:
        add(charge, info.charge)
    state.ledger.meter.add(10 + 2 * len(pods))
    asked, quota = measured(state.ledger.policy, charge), queue.stated
    named = [r for r in quota if base_of(r) in asked and _may_use(state, pods, r)]
    held = state.past.branch(queue.key).held
    after = dict(held)
    add(after, {**asked, **{r: asked[base_of(r)] for r in named}})
    old, new = above(held, quota), above(after, quota)
    if named and all(new[base_of(r)] == old.get(base_of(r), 0) for r in named):
        return max(held.get(r, 0) / max(quota[r], 1) for r in named)
    return None


def _may_use(state: ClusterState, pods: list[PodInfo], resource: str) -> bool:
    if not (pool := pool_of(resource)):
        return True
    nodes = state.ledger.nodes
    inside = in_pool(nodes, state.ledger.policy, pool)
    shapes = {info.pod.shape for info in pods if base_of(resource) in info.charge}
    return any((selected(nodes, shape) & inside).any() for shape in shapes)

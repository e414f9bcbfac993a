"""Which of two waiting jobs goes first by past use. It decides who gets room, and evicts nobody."""

from itertools import islice
from typing import NamedTuple

from gangline.engine.ledger.pools import in_pool
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.quota.gpu_units import above, gpus, measured
from gangline.engine.state import ClusterState
from gangline.model.groups import Queue
from gangline.model.quantity import Resources, add, base_of, pool_of


class Rank(NamedTuple):
    """This is how one queue on a job's path would stand if the job started. Lower goes first."""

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
    mine, theirs = _use_in_queue(state, job), _use_in_queue(state, other)
    return None if mine == theirs else mine < theirs


def _use_in_queue(state: ClusterState, job: Job) -> float:
    """This is how the job's namespace would stand in its queue if the job started."""
    more = gpus(_asked(state, _next_pods(job)))
    return state.past.expected(job.queue, more, job.queue, job.namespace)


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
    pods = pods or _next_pods(job)
    asked, found = _asked(state, pods), []
    more, full = gpus(asked), None
    for queue in state.queues.paths.get(job.queue, ())[:-1]:
        if queue.deserved or queue.guarantee:
            more, full = _against_quota(state, queue, asked, pods)
        use = state.past.expected(queue.key, more, job.queue) / queue.weight
        found.append(Rank(full is None, use if full is None else full, queue.key))
    state.ledger.meter.add(10 * len(found) + 2 * len(pods))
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


def _asked(state: ClusterState, pods: list[PodInfo]) -> Resources:
    charge: dict[str, int] = {}
    for info in pods:
        add(charge, info.charge)
    return measured(state.ledger.policy, charge)


def _against_quota(
    state: ClusterState, queue: Queue, asked: Resources, pods: list[PodInfo]
) -> tuple[float, float | None]:
    """This returns the GPUs that a job adds above a quota and, if none, how full that is."""
    quota, held = queue.stated, state.past.branch(queue.key).held
    named = [r for r in quota if base_of(r) in asked and _may_use(state, pods, r)]
    after = dict(held)
    add(after, {**asked, **{r: asked[base_of(r)] for r in named}})
    old, new = above(held, quota), above(after, quota)
    if named and all(new[base_of(r)] == old.get(base_of(r), 0) for r in named):
        return 0.0, max(held.get(r, 0) / max(quota[r], 1) for r in named)
    return gpus(new) - gpus(old), None


def _may_use(state: ClusterState, pods: list[PodInfo], resource: str) -> bool:
    if not (pool := pool_of(resource)):
        return True
    nodes = state.ledger.nodes
    inside = in_pool(nodes, state.ledger.policy, pool)
    shapes = {info.pod.shape for info in pods if base_of(resource) in info.charge}
    return any((selected(nodes, shape) & inside).any() for shape in shapes)

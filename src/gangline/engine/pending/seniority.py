"""Which of two waiting jobs of one priority goes first, and so may take the other's reserved room.

The job that asks for the least GPU time goes first. A job is passed in this way only until a time
that its size sets; from then on, it comes before all that can still be passed. So a job's place
changes just once while it waits, and follows from objects that every replica sees.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

from gangline.engine.actions.backfill import enforced_seconds, run_seconds
from gangline.engine.actions.overruns import can_enforce
from gangline.engine.actions.precedence import patience
from gangline.engine.ledger.members import has_begun, is_partial
from gangline.engine.ledger.records import Job, PodInfo, Seniority
from gangline.engine.state import ClusterState
from gangline.model.accelerators import is_accelerator
from gangline.model.groups import DisruptionBudget, Queue
from gangline.model.holds import HoldReason
from gangline.model.policy import ROOT, Policy
from gangline.model.quantity import CPU, MEMORY

_HOUR = 3600.0
_UNSTATED_SECONDS = 168 * _HOUR  # no stated run time counts as more, so stating one never hurts
# By the most GPUs of a job: how long it may be passed. A large gang starts only when many nodes
# are free at once, so it stops being passed sooner. benchmarks/waits.py measures the effect.
_PASSED_FOR = ((8, 168 * _HOUR), (16, 96 * _HOUR), (32, 24 * _HOUR), (math.inf, 6 * _HOUR))
_LARGEST_SIZE = 8.0  # in the order; or a gang would lose each node that frees to a job of one node
_LEAST_CLUSTER = 128  # GPUs; in a smaller cluster, a job counts as the same part of this many
_AS_ONE_GPU = {CPU: 32_000, MEMORY: 256_000 * 2**30}  # in thousandths


def seniority(state: ClusterState, job: Job, now: float) -> Seniority:
    ledger, queue = state.ledger, state.ledger.all(Queue).get(job.queue)
    by_age, begun = not ledger.policy.order_by_size or (queue and queue.fifo), has_begun(job)
    has_new_nodes = job.reservation and job.reservation.firm  # an autoscaler added them for it
    if by_age or has_new_nodes or (is_partial(job) if begun else is_resuming(job)):
        return Seniority(False, 0.0, job.created + patience(state, job))
    if begun:  # its spare pods pass nobody
        return Seniority(True, math.inf, job.created)
    if now < job.next_look and job.seniority.size and now < job.seniority.passed_until:
        return job.seniority  # its many pods are arriving one at a time
    since, pods = job.created, job.waiting()
    size, own = _size(ledger.policy, job, pods), job.group.max_wait_seconds if job.group else 0.0
    relative = size * small_cluster_factor(state)
    until = since + (own or next(wait for most, wait in _PASSED_FOR if relative <= most))
    if now >= until or 0 < own <= ledger.policy.reserve_after_seconds:
        return Seniority(False, 0.0, until)
    seconds, enforced = _run_times(state, job, pods)
    size, promised = min(size, _LARGEST_SIZE), seconds if seconds < enforced else 0.0
    return Seniority(True, size * seconds, since, until, size, promised)


def is_resuming(job: Job) -> bool:
    """This says whether the job lost its pods through no fault of its own, and keeps its turn."""
    return job.hold is not None and job.hold.reason is not HoldReason.TIME_LIMIT


def goes_by_run_time(job: Job, seconds: float) -> bool:
    """This says whether it is this run time that orders the job among those of its size."""
    own = job.seniority
    return own.passable and seconds < _UNSTATED_SECONDS and own.gpu_seconds == own.size * seconds


def owes_place_to_run_time(job: Job, other: Job) -> bool:
    """This says whether the other job would be ahead if this one had stated no run time."""
    own = job.seniority
    unstated = True, own.size * _UNSTATED_SECONDS, own.time
    return other.priority == job.priority and own.order <= other.seniority.order < unstated


def small_cluster_factor(state: ClusterState) -> float:
    gpus = _gpus(state.ledger.policy.accelerators, tuple(state.queues.capacity.items()))
    return max(_LEAST_CLUSTER / _rounded(gpus), 1.0)


def _run_times(state: ClusterState, job: Job, pods: list[PodInfo]) -> tuple[float, float]:
    """This returns the run time that counts for the job, and the one that its kubelets enforce."""
    if not (pods and state.ledger.run_seconds(pods[0])):
        return _UNSTATED_SECONDS, _UNSTATED_SECONDS
    policy, enforced = state.ledger.policy, min(enforced_seconds(state, pods), _UNSTATED_SECONDS)
    stated = min(run_seconds(state, pods), enforced)
    # Pods that are this much younger than their job may replace some that ran too long.
    second_try = job.grouped and job.members.waiting_since.value >= job.created + stated
    return stated if can_enforce(policy) and not second_try else enforced, enforced


def _size(policy: Policy, job: Job, pods: list[PodInfo]) -> float:
    """It is that of the job's largest pods, so that adding tiny ones does not shrink it."""
    charges = {info.pod.shape: info.charge for info in pods}
    sizes = {shape: _gpus(policy.accelerators, tuple(c.items())) for shape, c in charges.items()}
    gpus = sum(sorted([sizes[info.pod.shape] for info in pods], reverse=True)[: job.minimum])
    if job.group and job.group.min_resources:
        gpus = max(gpus, _gpus(policy.accelerators, tuple(job.group.min_resources.items())))
    return _rounded(gpus)


@lru_cache(maxsize=1024)
def _gpus(accelerators: frozenset[str], amounts: tuple[tuple[str, int], ...]) -> float:
    return max(
        (
            units / _AS_ONE_GPU.get(name, 1000)
            for name, units in amounts
            if name in _AS_ONE_GPU or is_accelerator(name, accelerators)
        ),
        default=0.0,
    )


@lru_cache(maxsize=1024)
def _rounded(gpus: float) -> float:
    """Sizes go up to 1, 2, 4 and so on, so that jobs of nearly one size go by age."""
    return float(2.0 ** math.ceil(math.log2(max(gpus, 1)) - 1e-9))


def reranked(waiting: Iterable[Job], old: object, new: object) -> Iterable[Job]:
    """This returns the jobs whose seniority may change with a queue or a disruption budget."""
    if _bearing(old) == _bearing(new):
        return ()
    if isinstance(budget := old or new, DisruptionBudget):
        namespace = budget.key.partition("/")[0]
        return (job for job in waiting if job.namespace == namespace)
    return waiting


def _bearing(item: object) -> object:
    if isinstance(item, Queue):
        bearing = (
            item.fifo,
            not item.reclaimable,
            item.rules,
            item.parent not in ("", ROOT) and item.parent,
        )
        return bearing if any(bearing) else None
    return item.selector if isinstance(item, DisruptionBudget) else None

"""Counts waiting jobs, in order, against their queues' hard limits, as if nodes were endless.

An autoscaler adds nodes for every pod that lacks one, although quota may let only some of them run.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from gangline.engine.ledger.members import still_needed
from gangline.engine.ledger.pools import pool_classes
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.quota.queues import Limit
from gangline.engine.state import ClusterState
from gangline.model.pods import Shape
from gangline.model.quantity import base_of, pool_of, say, unevictable
from gangline.model.reasons import Reason, Refusal

Verdicts = dict[PodInfo, Refusal | None]  # None for a pod that quota would let start
_Spent = dict[tuple[str, str], int]  # by queue and resource


class Backlog:
    """It lasts for one pass over the waiting jobs."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._ledger = state, state.ledger
        self._spent: _Spent = {}
        self.counted = Counter[tuple[str, str]]()  # by `obstacle` and `promise`, for each leaf
        self._limits, self._pools = cache(self._limits_of), cache(self._pools_of)

    def count(self, jobs: Iterable[Job]) -> Iterator[Verdicts]:
        """This gives verdicts for a gang or a pod at a time. Spare pods come after all gangs."""
        spare: list[PodInfo] = []
        for job in jobs:
            needed, others = split(job)
            refusal = self.take(needed)
            spare += () if refusal else others
            yield dict.fromkeys(job.waiting() if refusal else needed, refusal)
        for info in spare:
            yield {info: self.take([info])}

    def take(self, infos: list[PodInfo]) -> Refusal | None:
        """This spends quota on all of these pods, or on none."""
        # A nominee's queue pays for it already.
        passed = self._spend([info for info in infos if not (info.booking or info.pod.gates)])
        return _refusal(passed) if passed else None

    def obstacle(self, infos: list[PodInfo]) -> Limit | None:
        """This spends quota on all of these gated pods, or returns a limit that they would pass."""
        passed = self._spend(infos)
        for info in () if passed else infos:
            self._count(info, 1)
        return passed

    def promise(self, info: PodInfo, pods: int) -> None:
        """This spends quota on so many alike pods, even beyond the limits."""
        self._count(info, pods)
        ways = list(self._ways(info))
        for costs in ways:
            fit = min([self._left(limit, {}) // units for limit, units in costs], default=pods)
            here = pods if costs is ways[-1] else max(min(fit, pods), 0)
            pods -= here
            for limit, units in costs:
                key = limit.queue, limit.resource
                self._spent[key] = self._spent.get(key, 0) + here * units

    def is_limited(self, job: Job) -> bool:
        return bool(self._limits(job.queue, job.priority, False))

    def _count(self, info: PodInfo, pods: int) -> None:
        for resource, units in info.charge.items():
            self.counted[info.job.queue, resource] += pods * units

    def _ways(self, info: PodInfo) -> Iterator[list[tuple[Limit, int]]]:
        """This gives what the pod costs of each limit, for each choice of pools."""
        limits = self._limits(info.job.queue, info.job.priority, info.evictable)
        in_pools = any(pool_of(limit.resource) for limit in limits)
        for pools in self._pools(info.pod.shape) if in_pools else [()]:
            yield _costs(info, limits, pools)

    def _spend(self, infos: list[PodInfo]) -> Limit | None:
        spent: _Spent = {}
        for info in infos:
            for costs in self._ways(info):
                passed = next((each for each, n in costs if self._left(each, spent) < n), None)
                if passed is None:
                    break
            if passed:
                return passed
            for limit, units in costs:
                key = limit.queue, limit.resource
                spent[key] = spent.get(key, 0) + units
        for key, units in spent.items():
            self._spent[key] = self._spent.get(key, 0) + units
        return None

    def _left(self, limit: Limit, more: _Spent) -> int:
        key = limit.queue, limit.resource
        return limit.left - self._spent.get(key, 0) - more.get(key, 0)

    def _limits_of(self, queue: str, priority: int, evictable: bool) -> list[Limit]:
        """What the job could preempt is left to it. Others' guarantees yield to more nodes."""
        queues = self._state.queues
        if queue not in queues.paths:
            return []
        accounts = self._ledger.accounts.get(queue, {}) if self._ledger.policy.preempt else {}
        lower = [account for below, account in accounts.items() if below < priority]

        def widened(limit: Limit) -> Limit:
            name = limit.resource
            freed = sum(a.holds(name, True) - a.holds(unevictable(name), True) for a in lower)
            return Limit(name, limit.left + freed, limit.queue, limit.total)

        limits = [widened(each) for each in queues.limits(queue, True) if each.total is not None]
        return limits if evictable else limits + queues.unevictable_limits(queue, True)

    def _pools_of(self, shape: Shape) -> list[tuple[str, ...]]:
        """A new node would be in a pool that the pod names, or be like one that suits it now."""
        ledger, nodes = self._ledger, self._ledger.nodes
        terms = (term.labels for term in shape.node_affinity or ())
        named = [
            (value,)
            for each in chain(shape.node_selector, *terms)
            if each.key in ledger.policy.pool_labels and each.operator == "In"
            for value in each.values
        ]
        suits = selected(nodes, shape)
        for resource in filter(ledger.policy.is_accelerator, shape.requests):
            suits = suits & (resource in ledger.allocatable and ledger.allocatable[resource] > 0)
        quotas = tuple(sorted({pool_of(name) for name in self._state.queues.pooled}))
        classes = [c for c in pool_classes(nodes, ledger.policy, quotas) if suits[c.nodes].any()]
        seen = {pool for each in classes for pool in (each.model, *each.pools)}
        return [each.pools for each in classes] + [n for n in named if n[0] not in seen] or [()]


def split(job: Job, among: list[PodInfo] | None = None) -> tuple[list[PodInfo], list[PodInfo]]:
    """This returns the waiting pods that the gang needs to start, and the others."""
    need, needed, others = still_needed(job), list[PodInfo](), list[PodInfo]()
    tasks = dict(need.tasks)
    waiting = job.waiting() if among is None else among
    for info in sorted(waiting, key=lambda e: (bool(e.pod.gates), e.pod.rank, e.pod.name)):
        tasks[info.pod.task] = left = tasks.get(info.pod.task, 0) - 1
        (needed if left >= 0 else others).append(info)
    more = max(need.pods - len(needed), 0)
    return needed + others[:more], others[more:]


def _costs(info: PodInfo, limits: list[Limit], pools: tuple[str, ...]) -> list[tuple[Limit, int]]:
    return [
        (limit, units)
        for limit in limits
        if (units := info.charge.get(base_of(limit.resource), 0))
        if pool_of(limit.resource) in ("", *pools)
    ]


def _refusal(limit: Limit) -> Refusal:
    """The text has no amount that changes, or each start would rewrite every waiting pod."""
    text = (
        f"queue {limit.queue} is capped at {say(limit.resource, limit.total or 0)}, which would "
        "leave too little for it even with more nodes"
    )
    return Refusal(Reason.QUEUE_QUOTA, text)

"""Admits a group to its queue. Operators wait for this before they create its pods."""

import math

from gangline.engine.ledger.records import Account, Job
from gangline.engine.quota.queues import Limit
from gangline.engine.state import ClusterState
from gangline.model.groups import ResourceQuota
from gangline.model.policy import ROOT
from gangline.model.quantity import PODS, add, say
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_LEAST_SECONDS = 60.0  # an operator needs some time to create pods, however short `holdTime` is


class Admission:
    """Admission checks a PodGroup's minResources against its queue, cluster and namespace."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        # Admitted groups whose pods are still to come. Once the pods exist they compete for
        # room like any others, so a group that can never fit holds nothing.
        self._expected: dict[Job, float] = {}  # with when each stops holding
        self._untimed: dict[Job, None] = {}  # their time starts at the next review
        self._lapsed: set[Job] = set()  # their pods did not come in time
        self._next_end = math.inf

    def note(self, job: Job) -> bool:
        """Returns whether the job has just stopped holding its minimum resources."""
        holds = job.group and job.group.min_resources and job.admitted and not job.started
        if holds and len(job.pods) < job.minimum:
            if job not in self._expected and job not in self._lapsed:
                self._expected[job], self._untimed[job] = math.inf, None
            return False
        self._untimed.pop(job, None)
        self._lapsed.discard(job)
        return self._expected.pop(job, None) is not None

    def next_alarm(self) -> float:
        return self._next_end

    def review(self, now: float) -> bool:
        """This ends the holds whose pods have not come in time, and says whether there were any."""
        while self._untimed:
            until = now + max(self._state.ledger.policy.hold_seconds, _LEAST_SECONDS)
            self._expected[self._untimed.popitem()[0]] = until
            self._next_end = min(self._next_end, until)
        if now < self._next_end:
            return False
        lapsed = [job for job, until in self._expected.items() if until <= now]
        for job in lapsed:
            del self._expected[job]
        self._lapsed.update(lapsed)
        self._next_end = min(self._expected.values(), default=math.inf)
        return bool(lapsed)

    def refusal(self, job: Job, overdue: bool) -> Refusal | None:
        assert job.group
        if job.placed or not job.group.min_resources:
            return None
        refusal = self._by_queue(job, overdue) or self._by_cluster(job, overdue)
        return refusal or self._by_namespace(job)

    def _held(self, resource: str, jobs: list[Job]) -> int:
        return sum(job.group.min_resources.get(resource, 0) for job in jobs if job.group)

    def _by_queue(self, job: Job, overdue: bool) -> Refusal | None:
        """This checks the queue's capability, counting only pods that the job could never evict.

        For an overdue job it counts no pods, because the job needs its own in order to reserve
        nodes.
        """
        assert job.group
        queues = self._state.queues
        for queue in queues.paths[job.queue]:
            if not queue.capability:
                continue
            rivals = {a for a in queues.accounts(queue.key) if not self._might_evict(job, a)}
            expected = [other for other in self._expected if other.account in rivals]
            for resource, total in queue.capability.items():
                used = sum(account.used.get(resource, 0) for account in rivals)
                left = total if overdue else total - used - self._held(resource, expected)
                needed = job.group.min_resources.get(resource, 0)
                if needed > max(left, 0):
                    return Limit(resource, left, queue.key, total).refusal(needed)
        return None

    def _might_evict(self, job: Job, account: Account) -> bool:
        policy = self._state.ledger.policy
        if account.queue == job.queue:
            return policy.preempt and account.priority < job.priority
        return policy.reclaim and self._state.queues.yields(account.queue, job.queue)

    def _by_cluster(self, job: Job, overdue: bool) -> Refusal | None:
        """Only pods that the job could never evict count. An overdue job is not held back."""
        assert job.group
        ledger, queues = self._state.ledger, self._state.queues
        factor = ledger.policy.overcommit
        if factor is None or overdue:
            return None
        used: dict[str, int] = {}
        for account in queues.accounts(ROOT):
            ledger.meter.add(2)
            if not self._might_evict(job, account):
                add(used, account.used)
        for resource, needed in job.group.min_resources.items():
            left = int(queues.capacity.get(resource, 0) * factor) - used.get(resource, 0)
            left -= self._held(resource, list(self._expected))
            if resource != PODS and resource in queues.capacity and needed > max(left, 0):
                text = (
                    f"the cluster, overcommitted {factor:g} times, has "
                    f"{say(resource, max(left, 0))} left; this gang needs {say(resource, needed)}"
                )
                return Refusal(Reason.NO_ROOM, text, (ClusterEvent.QUOTA,))
        return None

    def _by_namespace(self, job: Job) -> Refusal | None:
        assert job.group
        quotas = {
            key: quota
            for key, quota in self._state.ledger.all(ResourceQuota).items()
            if not quota.scoped and key.startswith(f"{job.namespace}/")
        }
        if not quotas:
            return None
        wanted, held = _yet_to_create(job), dict[str, int]()
        meter = self._state.ledger.meter  # each new pod repeats this, so its namespace must pay
        meter.add(2 * len(job.pods))
        for other in self._expected:
            if other.namespace == job.namespace:
                meter.add(3 + 2 * len(other.pods))
                add(held, _yet_to_create(other))
        for info in self._state.ledger.placeholders.values():
            if info.pod.namespace == job.namespace and info.job.grouped and info.placed:
                add(held, info.pod.shape.charge)
        for key, quota in quotas.items():
            for name, hard in quota.hard.items():
                resource = name.removeprefix("requests.").removeprefix("count/")
                left = hard - quota.used.get(name, 0) - held.get(resource, 0)
                if (needed := wanted.get(resource, 0)) > max(left, 0):
                    unit = resource.removeprefix("limits.")
                    text = (
                        f"ResourceQuota {key} has {say(unit, max(left, 0))} left"
                        f"{' for limits' * (unit != resource)}; this gang needs {say(unit, needed)}"
                    )
                    return Refusal(Reason.NAMESPACE_QUOTA, text, (ClusterEvent.QUOTA,))
        return None


def _yet_to_create(job: Job) -> dict[str, int]:
    """Pods that exist have passed the ResourceQuota already, and count in its status."""
    if job.group is None:
        return {}
    real = [info for info in job.pods.values() if not info.pod.placeholder]
    wanted = dict(job.group.min_resources)
    wanted[PODS] = max(wanted.get(PODS, 0), 1000 * job.group.minimum)
    for info in real:
        add(wanted, {**info.pod.shape.charge, PODS: 1000}, -1)
    if not real:  # we do not keep the limits of pods
        wanted |= {f"limits.{name}": units for name, units in job.group.min_limits.items()}
    return {name: units for name, units in wanted.items() if units > 0}

"""The queue allocation gate hides a pod from autoscalers until its queue has room for its gang."""

from collections import Counter
from collections.abc import Callable, Hashable

from msgspec import Struct

from gangline.engine.ledger.members import lack_now
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.pending.backlog import Backlog, split
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.quota.queues import Limit
from gangline.engine.state import ClusterState
from gangline.model.pods import QUEUE_GATE
from gangline.model.quantity import base_of, say
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_ONLY_OURS = (QUEUE_GATE,)


class Verdict(Struct):
    lifted: list[PodInfo] = []
    held: list[PodInfo] = []
    refusal: Refusal | None = None  # why those are held
    unresolvable: bool = False
    signature: Hashable = None  # set if alike jobs can share the verdict


class QueueGates:
    """A pod that has passed the gate counts against its queue for those that are still behind it.

    Otherwise every gate would open while the first pods wait for their nodes.
    """

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        self._state, self._ledger, self._places = state, state.ledger, pending.places
        self.closed: dict[PodInfo, None] = {}  # no other gate holds these
        self._passed: dict[PodInfo, None] = {}  # unbound, with the gate gone or on its way out

    def note(self, info: PodInfo) -> bool:
        """A pod has changed or gone. This says whether it has stopped counting while it waited."""
        pod = info.pod
        if not (pod.uses_queue_gate or self._passed):
            return False
        gone = self._ledger.pods.get(pod.uid) is not info or pod.terminating or pod.finished
        self.closed.pop(info, None)
        if gone or pod.node or not (pod.ours and pod.uses_queue_gate):
            return self._passed.pop(info, False) is None and not pod.node
        if not pod.gates:
            self._passed[info] = None
        elif pod.gates == _ONLY_OURS and info not in self._passed:
            self.closed[info] = None
        return False

    def forget(self) -> None:
        """Nobody will remove the gates that were to be lifted."""
        for info in [info for info in self._passed if info.pod.gates]:
            del self._passed[info]
            self.closed[info] = None

    def review(
        self,
        job: Job,
        waiting: list[PodInfo],
        insists: bool,
        behind: Callable[[list[PodInfo]], Refusal | None],
    ) -> Verdict:
        """A gang's minimum passes whole or not at all, and its other pods one by one.

        Later jobs wait behind a job that `insists`, so it must not wait for them in turn.
        """
        closed = [info for info in waiting if info in self.closed]
        members = [e for e in waiting if not e.pod.gates or e.pod.gates == _ONLY_OURS]
        if not closed or lack_now(job, members):
            return Verdict()
        if refusal := behind(closed):
            verdict = Verdict(refusal=refusal, unresolvable=True)
        else:
            with self._ledger.trial():
                # The room that is held for these very pods is not in their way.
                for info in (*job.pods.values(), *self._ledger.held.get(job.identity, ())):
                    if info.pod.placeholder and info.booking:
                        self._ledger.assign(info, None)
                verdict = self._by_quota(job, members, self._backlog(job, insists))
        for info in verdict.lifted:
            del self.closed[info]
            self._passed[info] = None
        verdict.held = [info for info in closed if info in self.closed]
        if verdict.refusal:
            verdict.refusal = verdict.refusal.awaiting(ClusterEvent.QUOTA, ("head", job.queue))
        if len(verdict.held) == len(job.pods) and not job.hold:
            kinds = Counter((e.pod.shape, e.pod.task, e.evictable) for e in closed)
            tasks = job.group.task_minimums.items() if job.group else ()
            verdict.signature = (
                QUEUE_GATE,
                job.account,
                job.minimum,
                insists,
                *tasks,
                *kinds.items(),
            )
        return verdict

    def _by_quota(self, job: Job, members: list[PodInfo], backlog: Backlog) -> Verdict:
        needed, others = split(job, [info for info in members if not info.pod.placeholder])
        needed = [info for info in needed if info in self.closed]
        verdict = Verdict()
        for pods in (needed, *([info] for info in others if info in self.closed)):
            limit = backlog.obstacle(pods)
            if limit and self._may_reclaim(job, limit, pods, backlog):
                limit = None
                for info in pods:
                    backlog.promise(info, 1)
            if limit is None:
                verdict.lifted += pods
                continue
            units = sum(info.charge.get(base_of(limit.resource), 0) for info in pods)
            verdict.refusal = _refusal(limit, units)
            verdict.unresolvable = units > (limit.total or 0)
            if pods is needed:
                break
        return verdict

    def _may_reclaim(self, job: Job, limit: Limit, pods: list[PodInfo], backlog: Backlog) -> bool:
        """Up to its stated quota, a queue may take back what others use of a shared capability."""
        queues, name = self._state.queues, base_of(limit.resource)
        owed = queues.paths[job.queue][0].stated.get(limit.resource, 0)
        owed -= queues.used(job.queue, limit.resource, True) + backlog.counted[job.queue, name]
        needed = sum(info.charge.get(name, 0) for info in pods)
        return self._ledger.policy.reclaim and limit.queue != job.queue and needed <= owed

    def _backlog(self, job: Job, insists: bool) -> Backlog:
        backlog, places = Backlog(self._state), self._places
        if not backlog.is_limited(job):
            return backlog
        self._ledger.meter.add(len(self._passed))
        kinds: dict[Hashable, list[PodInfo]] = {}
        for info in self._passed:
            other = info.job
            later = other.queue == job.queue and (
                other.priority < job.priority
                or (insists and places.get(other, places[job]) > places[job])
            )
            if not (later or info.booking):
                kinds.setdefault((other.account, info.pod.shape, info.evictable), []).append(info)
        for alike in kinds.values():
            backlog.promise(alike[0], len(alike))
        return backlog


def _refusal(limit: Limit, units: int) -> Refusal:
    text = (
        f"held by the queue allocation gate until queue {limit.queue}, which is capped at "
        f"{say(limit.resource, limit.total or 0)}, has room for {say(limit.resource, units)}"
    )
    return Refusal(Reason.QUEUE_QUOTA, text)

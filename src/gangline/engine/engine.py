"""Takes changes to the cluster, and decides about one job at a time."""

from gangline.engine.actions.attempt import Decision
from gangline.engine.actions.victims import budgets_of
from gangline.engine.cycle import Turns
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.pending import order
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.plugins.registry import BUILT_IN
from gangline.engine.state import ClusterState
from gangline.model.groups import DisruptionBudget, Group, PriorityClass, Queue, ResourceQuota
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_SET_ASIDE_SECONDS = 60.0


class Engine:
    def __init__(self, policy: Policy | None = None) -> None:
        self.ledger = Ledger(policy or Policy(), BUILT_IN)
        self.state = ClusterState(self.ledger)
        self.pending = PendingQueue()
        self.changed = self.pending.changed  # for the caller to empty
        self._requeuer = Requeuer(self.state, self.pending)
        self.wake = self._requeuer.add
        self._turns = Turns(self.state, self.pending, self._requeuer)

    # Changes

    def put(self, new: object, key: str) -> None:
        self._store(type(new), key, new)

    def remove(self, kind: type, key: str) -> None:
        self._store(kind, key, None)

    def put_pod(self, pod: Pod) -> PodInfo:
        info = self.ledger.pods.get(pod.uid)
        old, job = (info.pod, info.job) if info else (None, None)
        if info and old == pod:
            return info
        info = self.ledger.put_pod(pod)
        if old and old.labels != pod.labels and info.booking:
            self.wake(ClusterEvent.PODS)
        if old is None or old.node != pod.node or not pod.node or pod.finished or pod.terminating:
            self._demand_changed()
        elif old.evictable != pod.evictable or old.cooldown_seconds != pod.cooldown_seconds:
            self.wake(ClusterEvent.VICTIMS)
        if job is not None and job is not info.job:
            self._touch(job)
        self._absorb(info)
        return info

    def remove_pod(self, uid: str) -> None:
        if info := self.ledger.remove_pod(uid):
            self._demand_changed()
            self._absorb(info)

    def configure(self, policy: Policy) -> None:
        self.ledger.policy = policy
        self.state.forget_tree()
        self.reconsider()

    def reconsider(self) -> None:
        """Try every waiting job again."""
        self.wake(ClusterEvent.ALL)
        self.pending.stale.update(dict.fromkeys(self.pending.places))

    def release(self, info: PodInfo, refusal: Refusal | None = None, until: float = 0.0) -> None:
        """Give back the room of a pod that will certainly not be bound there."""
        if info.booking and info.booking.state in (State.ASSUMED, State.NOMINATED):
            info.refusal, info.retry_at = refusal, until
            self.ledger.assign(info, None)
            self._absorb(info)

    def reprieve(self, info: PodInfo, until: float) -> None:
        """A victim stays after all, and is not chosen again for a while."""
        if info.booking and info.booking.state is State.RELEASING and not info.pod.terminating:
            info.retry_at = until
            for names in self.state.disrupted.values():
                names.discard(info.pod.key)
            self.ledger.restate(info, State.BOUND)
            self._absorb(info)

    def hold(self, job: Job, members: list[PodInfo], until: float) -> None:
        """A partial gang's members are being deleted. Do not try it again for a while."""
        job.releases += 1
        job.held_until = until
        for info in members:
            self.ledger.restate(info, State.RELEASING)
        self._touch(job)
        self._absorb()

    def _store(self, kind: type, key: str, new: object | None) -> None:
        job = self.ledger.jobs.get(key) if kind is Group else None
        topics = self.ledger.put(kind, key, new)
        if not topics:
            return
        for topic in topics:
            if isinstance(topic, Job):
                self._touch(topic)
                self.state.running.note(topic.pods.values())
                self._demand_changed()
            else:
                self.wake(topic)
        if kind is Node:
            self._requeuer.node_changed(self.ledger.all(Node).get(key))
        if kind is Node or kind is HyperNode:
            self.state.forget_tree()
            self.wake(HyperNode)
        elif kind is Queue:
            self.state.forget_queues()
            self.wake(ClusterEvent.ALL)
        elif kind is Group:
            job = job or self.ledger.jobs[key]
            self._touch(job)
            self.state.running.note(job.pods.values())
        elif kind is PriorityClass:
            self.reconsider()
        elif kind is DisruptionBudget:
            self._settle_budget(key)
        if kind in (Node, Group, ResourceQuota) or ClusterEvent.QUOTA in topics:
            self._demand_changed()
        if kind is ResourceQuota:
            self.wake(ClusterEvent.QUOTA)
        self._absorb()

    def _settle_budget(self, key: str) -> None:
        self.wake(ClusterEvent.VICTIMS)
        budget, unseen = (
            self.ledger.all(DisruptionBudget).get(key),
            self.state.disrupted.pop(key, None),
        )
        if budget and unseen:
            running = {e.pod.key for e in self.ledger.pods.values() if not e.pod.terminating}
            self.state.disrupted[key] = (unseen - budget.disrupted) & running

    def _demand_changed(self) -> None:
        self.state.queues.forget()
        self.wake(ClusterEvent.VICTIMS)

    def _touch(self, job: Job) -> None:
        self.changed[job] = None
        if self.ledger.jobs.get(job.key) is not job:
            self._turns.retire(job)
            self.pending.stale.pop(job, None)
            del self.changed[job]
        elif job.placed < len(job.pods) or not job.admitted or job in self.pending.places:
            self.pending.stale[job] = None
        if self._turns.admission.note(job):
            self.wake(ClusterEvent.QUOTA)

    def _absorb(self, changed: PodInfo | None = None) -> None:
        """Work out whom the journal's changes concern."""
        ledger = self.ledger
        moved = []
        for info, old in ledger.before().items():
            if old != info.booking:
                moved.append(info)
                self.state.queues.forget_usage(info.job.queue)
                if self.pending.listeners:  # none while the first lists load
                    self._wake_for_move(info, old)
        ledger.commit()
        for news in ledger.reporters:
            if topics := news():
                self.wake(*topics)
        self.state.running.note(moved)
        if changed is not None:
            self.state.running.note((changed,))
            job = changed.job
            if job.grouped and not job.started and changed.pod.node and job.placed >= job.minimum:
                job.started = _has_started(job) or job.started
            if job.grouped or changed.waiting or job in self.changed or job in self.pending.places:
                self._touch(job)

    def _wake_for_move(self, info: PodInfo, old: Booking | None) -> None:
        ledger, new = self.ledger, info.booking
        if old is None or new is None or old.row != new.row:
            self.wake(ClusterEvent.PODS)
        if old and (new is None or old.row != new.row or old.charge != new.charge):
            self._requeuer.freed(old.row)
        if old and info.pod.mounts:
            self.wake(*(topic for plugin in ledger.plugins for topic in plugin.released(info, old)))
        for booking in filter(None, (old, new)) if ledger.nominations else ():
            self._requeuer.moved(booking.row)

    # Decisions

    def next_alarm(self) -> float:
        """When `decide` may have work again, if nothing changes meanwhile."""
        return min(self.pending.next_alarm(), self._requeuer.next_alarm())

    def refusal(self, pod_or_job: PodInfo | Job) -> Refusal | None:
        """Why a waiting pod, or a job, waits."""
        if isinstance(pod_or_job, PodInfo):
            return pod_or_job.refusal or self.refusal(pod_or_job.job)
        eq_class = self.pending.parked.get(pod_or_job)
        return eq_class.refusal if eq_class else pod_or_job.refusal

    def decide(self, now: float) -> Decision | None:
        """Try the next job in line. None means that no job is worth trying."""
        self._line_up(now)
        if not self.pending.lines:
            return None
        job = None
        try:
            job = self.pending.pop(order.next_line(self.state, self.pending.lines))
            self.changed[job] = None
            with self.ledger.trial() as trial:
                decision = self._turns.take(job, now)
                self._count_evictions(decision)
                trial.keep()
        except Exception as error:
            # If not even a job could be picked, one must still leave, or this would never end.
            self._set_aside(job or self.pending.pop(min(self.pending.lines)), error, now)
            raise
        finally:
            self._absorb()
        return decision

    def _set_aside(self, job: Job, error: Exception, now: float) -> None:
        error.add_note(f"while deciding about {job.name}")
        self._turns.retire(job)
        for info in list(self.ledger.nominations.get(job, ())):
            self.ledger.assign(info, None)
        self.state.forget_queues()
        text = f"deciding about this job failed ({type(error).__name__}); see the log"
        job.refusal = Refusal(Reason.INTERNAL_ERROR, text)
        self.changed[job] = None
        self.pending.set_alarm(job, now + _SET_ASIDE_SECONDS)

    def _line_up(self, now: float) -> None:
        pending = self.pending
        self._requeuer.deliver(now)
        pending.stale.update(dict.fromkeys(pending.due(now)))
        if not pending.stale:
            return
        stale, pending.stale = iter(pending.stale), {}
        for job in stale:
            try:
                if job.waiting() or (job.group and not job.admitted):
                    pending.enqueue(job, *order.place_in_line(self.state, job))
                else:
                    self._turns.retire(job)
            except Exception as error:
                pending.stale.update(dict.fromkeys(stale))  # those that were still to come
                self._set_aside(job, error, now)
                self._absorb()
                raise
        self._requeuer.deliver(now)

    def _count_evictions(self, decision: Decision) -> None:
        for info in decision.victims:
            for budget in budgets_of(self.state, info):
                self.state.disrupted.setdefault(budget.key, set()).add(info.pod.key)
            self._touch(info.job)


def _has_started(job: Job) -> bool:
    return not lack(job, [info for info in counted(job) if info.pod.node])

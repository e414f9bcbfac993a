"""Takes changes to the cluster, and decides about one job at a time."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.expected import Holds
from gangline.engine.ledger import homes, terms
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import is_partial, lack_in
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.loop import Loop
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.pending.seniority import reranked
from gangline.engine.plugins.interface import Plugin
from gangline.engine.plugins.registry import BUILT_IN
from gangline.engine.provisioning.asks import Ask, Asks
from gangline.engine.reader import Reader
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.interface import Upkeep
from gangline.engine.upkeep.registry import UPKEEP
from gangline.engine.work import Limits
from gangline.model.groups import DisruptionBudget, Group, PriorityClass, Queue, ResourceQuota
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.reasons import ClusterEvent, Refusal, Topic

U = TypeVar("U", bound=Upkeep)

_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0  # after a refused bind


class Engine(Reader):
    """Owns the ledger and every change to it. Callers report what happened, and read the views."""

    def __init__(
        self,
        policy: Policy | None = None,
        plugins: Iterable[type[Plugin]] = BUILT_IN,
        limits: Limits | None = None,
    ) -> None:
        """With `limits` no call takes long, but the time that `decide` is told must move on."""
        state, pending = ClusterState(Ledger(policy or Policy(), plugins)), PendingQueue()
        self.changed = pending.changed  # for the caller to empty
        self._requeuer = Requeuer(state, pending)
        self._wake = self._requeuer.add
        self._loop = Loop(state, pending, self._requeuer, limits)
        super().__init__(state, pending, self._loop.searches)
        self._turns = self._loop.turns
        self._holds = Holds(self._ledger, self, self._touch)
        self._upkeep: list[Upkeep] = []
        self._upkeep += (each(self._state, self) for each in UPKEEP)  # later ones look up earlier

    @property
    def holds(self) -> Mapping[Job, float]:
        """Room is held for pods that these jobs have yet to create, until these times."""
        return self._holds.ends

    def upkeep(self, kind: type[U]) -> U:
        return next(each for each in self._upkeep if isinstance(each, kind))

    # Changes to the cluster

    def put(self, new: object, key: str) -> None:
        self._store(type(new), key, new)

    def remove(self, kind: type, key: str) -> None:
        self._store(kind, key, None)

    def put_pod(self, pod: Pod) -> PodInfo:
        info = self._ledger.pods.get(pod.uid)
        pod = terms.with_terms(self._ledger, info, pod)
        old, job = (info.pod, info.job) if info else (None, None)
        if info and old == pod:
            return info
        if (
            info
            and old
            and old.consumes != pod.consumes
            and replace(old, consumes=pod.consumes) == pod
        ):
            info.pod = pod  # every pod of a gang is marked in turn, and no decision reads the mark
            return info
        if info and pod.terminating and info.pod.node and not info.pod.terminating:
            for each in self._upkeep:
                each.pod_terminating(info)
        info = self._ledger.put_pod(pod)
        if old and (old.gates, old.refusal) != (pod.gates, pod.refusal):
            info.refusal = None  # its job's next turn may end before it looks at its pods
        if old and old.labels != pod.labels and info.booking:
            self._wake(ClusterEvent.PODS)
        if old is None or old.node != pod.node or not pod.node or pod.finished or pod.terminating:
            self._demand_changed()
        elif (
            old.evictable != pod.evictable
            or old.cooldown_seconds != pod.cooldown_seconds
            or old.options != pod.options
            or old.checkpointed != pod.checkpointed
        ):
            self._wake(ClusterEvent.VICTIMS)
        if job is not None and job is not info.job:
            self._touch(job)
            self._holds.note(job, info)
        self._absorb(info)
        return info

    def remove_pod(self, uid: str) -> None:
        if info := self._ledger.remove_pod(uid):
            self._demand_changed()
            self._absorb(info)

    def configure(self, policy: Policy) -> None:
        if policy.accelerators != self._ledger.policy.accelerators:  # pods' worth has changed
            self._state.running.note(self._ledger.pods.values())
            self._ledger.nodes.forget()
        self._ledger.configure(policy)
        self._absorb()
        self._state.past.configure()
        self._searches.note_object(Policy, "")
        self._state.changed(Policy)
        self._turns.keeper.note(Node)
        for each in self._upkeep:
            each.object_changed(Policy, "")
        self.reconsider()

    def wake(self, *topics: Topic) -> None:
        """The jobs that wait for these are tried again. A job is a topic too."""
        for topic in topics:
            if isinstance(topic, Job):
                self._touch(topic)
            else:
                self._wake(topic)

    def reconsider(self) -> None:
        """Try every waiting job again."""
        self._wake(ClusterEvent.ALL)
        self._pending.stale.update(dict.fromkeys(self._pending.places))

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        """A pod is about to give up its room, which may be kept for its successor."""
        for each in self._upkeep:
            each.pod_ending(info, last)

    # What became of decisions

    def bound(self, job: Job) -> None:
        """Every Binding of one decision was accepted. A watch that is cut may never show that."""
        if not is_partial(job):
            job.started = True

    def never_started(self, job: Job) -> None:
        """The group is being told to create its pods, so it cannot have run before."""
        job.started = False

    def bind_failed(self, info: PodInfo, refusal: Refusal, now: float) -> None:
        """The pod gives back its room, and waits longer after each failure."""
        delay = min(_FIRST_RETRY * 2**info.failures, _LAST_RETRY)
        info.failures = min(info.failures + 1, 16)
        self.release(info, refusal, now + delay)

    def discard_decisions(self, decisions: Collection[Decision]) -> None:
        """Nobody will carry these out. Their bookings and evictions go, with every nomination."""
        for job, nominated in list(self._ledger.nominations.items()):
            job.reservation = None
            for info in [info for info in nominated if info.pod.ours]:
                self._ledger.assign(info, None)
        for info in (info for decision in decisions for info in decision.placed):
            self.release(info)
        for info in (info for decision in decisions for info in decision.victims):
            self.reprieve(info, 0.0)
        self._holds.forget()
        self._turns.gates.forget()
        for each in self._upkeep:
            each.forget()
        self._turns.keeper.note(Node)

    def release(self, info: PodInfo, refusal: Refusal | None = None, until: float = 0.0) -> None:
        """Give back the room of a pod that will certainly not be bound there."""
        if info.booking and info.booking.state in (State.ASSUMED, State.NOMINATED):
            info.refusal, info.retry_at = refusal, until
            self._ledger.assign(info, None)
            if info.pod.terms:
                self.put_pod(replace(info.pod, terms=None))
            self._absorb(info)

    def reprieve(self, info: PodInfo, until: float) -> None:
        """A victim stays after all, and is not chosen again for a while."""
        if info.booking and info.booking.state is State.RELEASING and not info.pod.terminating:
            info.retry_at, info.evicted = until, False
            self._ledger.restate(info, State.BOUND)
            self._absorb(info)
            self._holds.renew(info.job)
            for each in self._upkeep:
                each.pod_reprieved(info)

    def hold(self, job: Job, members: list[PodInfo], until: float) -> None:
        """A partial gang's members are being deleted. Do not try it again for a while."""
        job.releases += 1
        job.held_until = until
        for info in members:
            info.evicted = True
            self._ledger.restate(info, State.RELEASING)
        self._touch(job)
        self._absorb()

    def _store(self, kind: type, key: str, new: object | None) -> None:
        job = self._ledger.jobs.get(key) if kind is Group else None
        old: object = self._ledger.all(kind).get(key)
        if old != new:
            self._searches.note_pods(terms.before_change(self._ledger, old, new))
        topics = self._ledger.put(kind, key, new)
        if not topics:
            return
        self._searches.note_object(kind, key)
        self._state.changed(kind)
        self._turns.keeper.note(kind, key)
        for topic in topics:
            if isinstance(topic, Job):
                self._touch(topic)
                self._state.running.note(topic.pods.values())
                self._demand_changed()
            else:
                self._wake(topic)
        if kind is Node:
            self._requeuer.node_changed(self._ledger.all(Node).get(key))
        if kind is Node or kind is HyperNode:
            self._wake(HyperNode)
        elif kind is Queue:
            self._wake(ClusterEvent.ALL)
        elif kind is Group:
            job = job or self._ledger.jobs[key]
            self._holds.note(job)
            self._touch(job)
            self._state.running.note(job.pods.values())
        elif kind is PriorityClass:
            self.reconsider()
        if kind is Node or ClusterEvent.QUOTA in topics:
            self._state.forget_capacity()
        if kind in (Node, Group, ResourceQuota) or ClusterEvent.QUOTA in topics:
            self._demand_changed()
        if kind is ResourceQuota:
            self._wake(ClusterEvent.QUOTA)
        if kind in (Queue, DisruptionBudget):
            self._pending.stale.update(dict.fromkeys(reranked(self._pending.places, old, new)))
        self._absorb()
        for each in self._upkeep:
            each.object_changed(kind, key)

    def _demand_changed(self) -> None:
        self._wake(ClusterEvent.VICTIMS)

    def _touch(self, job: Job) -> None:
        self.changed[job] = None
        if self._ledger.jobs.get(job.key) is not job:
            self._turns.retire(job)
            self._pending.stale.pop(job, None)
            del self.changed[job]
        elif job.placed < len(job.pods) or not job.admitted or job in self._pending.places:
            self._pending.stale[job] = None
        if self._turns.admission.note(job):
            self._wake(ClusterEvent.QUOTA)

    def _absorb(self, changed: PodInfo | None = None) -> None:
        """Work out whom the journal's changes concern."""
        ledger = self._ledger
        moved = []
        for info, old in ledger.before().items():
            if old != info.booking:
                moved.append(info)
                ledger.changed_queues[info.job.queue] = None
                if self._pending.listeners:  # none while the first lists load
                    self._wake_for_move(info, old)
        for job, left in ledger.rehomed.items():
            self._state.past.note(job.pods.values())
            self._state.running.note(job.pods.values())
            self._touch(job)
            if left not in ("", job.queue):
                self._wake(ClusterEvent.QUOTA)
        ledger.commit()
        for index in ledger.announcing:
            if topics := index.news():
                self._wake(*topics)
        self._state.running.note(moved)
        self._state.past.note(moved)
        self._searches.note_pods([*moved, changed] if changed else moved)
        if changed is not None:
            self._state.running.note((changed,))
            if self._turns.gates.note(changed):
                self._wake(ClusterEvent.QUOTA)
            job = changed.job
            self._holds.note(job, changed)
            if job.grouped and not job.started and changed.pod.node and job.placed >= job.minimum:
                job.started = not lack_in(job, job.members.started) or job.started
            if job.grouped or changed.waiting or job in self.changed or job in self._pending.places:
                self._touch(job)

    def _wake_for_move(self, info: PodInfo, old: Booking | None) -> None:
        ledger, new = self._ledger, info.booking
        if old is None or new is None or old.row != new.row:
            self._wake(ClusterEvent.PODS)
        if old and (new is None or old.row != new.row or old.charge != new.charge):
            self._requeuer.freed(old.row)
        if old and info.pod.mounts:
            self._wake(*(topic for index in ledger.indexes for topic in index.released(info, old)))
        for booking in filter(None, (old, new)):
            self._requeuer.moved(booking.row)

    # Decisions

    def stand_by(self, now: float) -> None:
        for each in self._upkeep:
            each.stand_by(now)

    def take_over(self, now: float) -> None:
        """A new leader reclaims nothing by weight until it has tried each job that waits now."""
        self._turns.first_round.begin(self._ledger.jobs.values(), now)
        for each in self._upkeep:
            each.take_over(now)

    def next_alarm(self) -> float:
        """When `decide` may have work again, if nothing changes meanwhile."""
        return min(self.next_retry(), self._requeuer.next_alarm())

    def next_retry(self) -> float:
        """This is the same, but for looking for victims again, which is in vain with no change."""
        parts = self._pending, self._holds, self._loop, self._turns.admission
        alarms = [part.next_alarm() for part in parts]
        return min(alarms + [each.next_alarm() for each in self._upkeep])

    def read_ahead(self) -> bool:
        """This does a little work that would hold up a later decision. It says if there was any."""
        return self._state.running.read_ahead()

    def ask_for_nodes(
        self, now: float, unavailable: str = "", refused: Mapping[str, str] | None = None
    ) -> dict[str, Ask]:
        """This returns the ProvisioningRequests that should exist, by key, and tells each job.

        The caller says why none can be made, or why some were refused.
        """
        asks = Asks(self._state, self._pending, now, self.refusal)
        return asks.choose(unavailable, refused or {})

    def decide(self, now: float) -> Decision | None:
        """This gives one job a turn, or one search a slice. None means that nothing is due."""
        self._holds.review(now)
        if self._turns.admission.review(now):
            self._wake(ClusterEvent.QUOTA)
        self._turns.keeper.review(now)
        if self._ledger.journal:
            self._absorb()
        try:
            if decision := self._review(now) or self._loop.step(now) or self._unfinished():
                self._holds.settle(decision, now)
                for each in self._upkeep:
                    each.decided(decision, now)
                for info in decision.victims:
                    info.evicted = True
                    self._touch(info.job)
                self._fix_terms(decision)
        finally:
            if self._ledger.journal:
                self._absorb()
        return decision

    def _review(self, now: float) -> Decision | None:
        for each in self._upkeep:
            if decision := each.review(now):
                return decision
        if self._ledger.journal:
            self._absorb()
        return None

    def _unfinished(self) -> Decision | None:
        """This tells the caller that a review has more to do, though no job wants a turn."""
        job = next((each.unfinished for each in self._upkeep if each.unfinished), None)
        return Decision(job, waits=True) if job else None

    def _fix_terms(self, decision: Decision) -> None:
        for info in decision.placed:
            info.moved |= decision.ends_move
            fixed = homes.terms_of(
                info,
                decision.backfilled_until,
                limit=self._ledger.rules.time_limit(info),
                borrowed=decision.borrowed,
                began=decision.began,
                turn_until=decision.turn_until,
                moved=info.moved,
            )
            self._ledger.fix_terms(info, fixed)

"""Takes changes to the cluster, and decides about one job at a time."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from gangline.engine.actions.attempt import Decision
from gangline.engine.actions.behind import behind
from gangline.engine.actions.in_the_way import Fragmentation, in_the_way
from gangline.engine.actions.outlook import outlook, preempt_outlook
from gangline.engine.actions.victims import budgets_of
from gangline.engine.expected import Holds
from gangline.engine.inventory import Inventory
from gangline.engine.ledger import homes, terms
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import is_partial, lack_in
from gangline.engine.ledger.network import NetworkTree
from gangline.engine.ledger.pools import in_pool
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.loop import Loop
from gangline.engine.pending.backlog import Backlog, Verdicts
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.pending.seniority import reranked
from gangline.engine.placement.diagnosis import funnel
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.plugins.extender import ExtenderPlugin
from gangline.engine.plugins.interface import Plugin
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.plugins.registry import BUILT_IN
from gangline.engine.plugins.verdicts import Verdicts as Judged
from gangline.engine.provisioning.asks import Ask, Asks
from gangline.engine.quota.past_use import PastUse
from gangline.engine.quota.queues import Queues
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.interface import Upkeep
from gangline.engine.upkeep.registry import UPKEEP
from gangline.engine.views import LedgerView, Survey
from gangline.engine.work import Cycle, Limits
from gangline.model.groups import DisruptionBudget, Group, PriorityClass, Queue, ResourceQuota
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod, Shape
from gangline.model.policy import Order, Policy
from gangline.model.reasons import ClusterEvent, Refusal, Topic

U = TypeVar("U", bound=Upkeep)

_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0  # after a refused bind


class Engine:
    """Owns the ledger and every change to it. Callers report what happened, and read the views."""

    def __init__(
        self,
        policy: Policy | None = None,
        plugins: Iterable[type[Plugin]] = BUILT_IN,
        limits: Limits | None = None,
    ) -> None:
        """With `limits` no call takes long, but the time that `decide` is told must move on."""
        self._ledger = Ledger(policy or Policy(), plugins)
        self._state = ClusterState(self._ledger)
        self._pending = PendingQueue()
        self.changed = self._pending.changed  # for the caller to empty
        self._requeuer = Requeuer(self._state, self._pending)
        self._wake = self._requeuer.add
        self._loop = Loop(self._state, self._pending, self._requeuer, limits)
        self._turns, self._searches = self._loop.turns, self._loop.searches
        self._holds = Holds(self._ledger, self, self._touch)
        self._upkeep: list[Upkeep] = []
        self._upkeep += (each(self._state, self) for each in UPKEEP)  # later ones look up earlier
        self.ledger: LedgerView = self._ledger

    # Views

    @property
    def queues(self) -> Queues:
        return self._state.queues

    @property
    def past_use(self) -> PastUse:
        return self._state.past

    @property
    def tree(self) -> NetworkTree:
        return self._state.tree

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self._ledger)

    @property
    def places(self) -> Mapping[Job, tuple[str, Order]]:
        """This gives each waiting job's line, and its order in that line."""
        return self._pending.places

    @property
    def parked(self) -> Collection[Job]:
        """These waiting jobs have been refused."""
        return self._pending.parked

    def alike(self, job: Job) -> Sequence[tuple[Order, Job]]:
        """These parked jobs share the job's verdict. They are in order, and include it."""
        eq_class = self._pending.parked.get(job)
        return eq_class.jobs if eq_class else ()

    @property
    def pod_count(self) -> int:
        """This counts the real pods, and not the placeholders that hold room for pods to come."""
        return len(self._ledger.pods) - len(self._ledger.placeholders)

    @property
    def holds(self) -> Mapping[Job, float]:
        """Room is held for pods that these jobs have yet to create, until these times."""
        return self._holds.ends

    @property
    def work(self) -> int:
        """This is all the work counted so far, in units of about a microsecond."""
        return self._ledger.meter.work + self._searches.work

    @property
    def searching(self) -> bool:
        """This says whether jobs are held back, or are being searched for in the background."""
        return bool(self._searches.next_job or self._pending.deferred)

    def upkeep(self, kind: type[U]) -> U:
        return next(each for each in self._upkeep if isinstance(each, kind))

    def survey(self, job: Job, now: float) -> list[Survey]:
        """This says how the nodes stand for each kind of the job's pods, most numerous first."""
        ledger, alike = self._ledger, dict[Hashable, list[PodInfo]]()
        with ledger.trial():
            for info in list(ledger.nominations.get(job, ())):  # its own room is no obstacle
                ledger.assign(info, None)
            for info, kind in ready_pods(ledger, job, job.waiting(), now).kinds.items():
                alike.setdefault(kind, []).append(info)
            surveys = []
            for pods in sorted(alike.values(), key=len, reverse=True):
                placer = Placer(ledger, Cycle(now), pods[0])
                steps, nodes = funnel(placer, pods[0]), selected(ledger.nodes, pods[0].pod.shape)
                room, ceiling = placer.room().copy(), placer.ceiling()
                surveys.append(Survey(pods, steps, nodes, room, ceiling, placer.most()))
        return surveys

    @property
    def unanswered(self) -> dict[str, None]:
        """The jobs with these keys wait for the extender. Whoever asks it empties this."""
        return self._ledger.plugin(ExtenderPlugin).unanswered

    def nodes_for(self, info: PodInfo, now: float) -> list[str]:
        """The pod could ever run on these nodes, its claims and admins' own code aside."""
        bare = PodInfo(replace(info.pod, claims=(), mounts=()), info.job)
        nodes = self._ledger.nodes
        possible = nodes.present.copy()
        for check in Placer(self._ledger, Cycle(now), bare).filters:
            if not isinstance(check, Judged):
                possible &= check.uncordoned() > 0
        return [nodes.names[row] for row in possible.nonzero()[0].tolist()]

    def reclaim_outlook(self, job: Job, now: float) -> list[str]:
        """This says on what grounds a waiting job may reclaim, and what the vetoes are."""
        return outlook(self._state, job, now)

    def preempt_outlook(self, job: Job, now: float) -> list[str]:
        """This says what keeps a waiting job from preempting in its own queue."""
        return preempt_outlook(self._state, job, now)

    def in_the_way(self, job: Job, now: float) -> Fragmentation | None:
        """This names the pods that keep a waiting job from cards that are free but scattered."""
        return in_the_way(self._state, job, now)

    def behind_by_use(self, job: Job, starting: list[Job]) -> list[str]:
        """This says which of the starting and waiting jobs go before this one by past use."""
        firsts = (each.jobs[0][1] for each in self._pending.classes if not each.unresolvable)
        return behind(self._state, job, starting, firsts)

    def may_use_pool(self, shapes: Iterable[Shape], pool: str) -> bool:
        nodes = self._ledger.nodes
        inside = in_pool(nodes, self._ledger.policy, pool)
        return any((selected(nodes, shape) & inside).any() for shape in shapes)

    def backlog(self, jobs: Iterable[Job]) -> Iterator[Verdicts]:
        """This says which pods of these jobs, in this order, quota would hold back on any nodes."""
        return Backlog(self._state).count(jobs)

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
        self._state.disrupted.clear()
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
            for names in self._state.disrupted.values():
                names.discard(info.pod.key)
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
        elif kind is DisruptionBudget:
            self._settle_budget(key)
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

    def _settle_budget(self, key: str) -> None:
        self._wake(ClusterEvent.VICTIMS)
        budget, unseen = (
            self._ledger.all(DisruptionBudget).get(key),
            self._state.disrupted.pop(key, None),
        )
        if budget and unseen:
            running = {e.pod.key for e in self._ledger.pods.values() if not e.pod.terminating}
            self._state.disrupted[key] = (unseen - budget.disrupted) & running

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
        for index in ledger.indexes:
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
        self._turns.take_over(now)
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

    def refusal(self, pod_or_job: PodInfo | Job) -> Refusal | None:
        """Why a waiting pod, or a job, waits."""
        if isinstance(pod_or_job, PodInfo):
            return pod_or_job.refusal or self.refusal(pod_or_job.job)
        eq_class = self._pending.parked.get(pod_or_job)
        return eq_class.refusal if eq_class else pod_or_job.refusal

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
                self._count_evictions(decision)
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
            fixed = homes.terms_of(
                info,
                decision.backfilled_until,
                limit=self._ledger.rules.time_limit(info),
                borrowed=decision.borrowed,
                began=decision.began,
                turn_until=decision.turn_until,
                moved=decision.ends_move,
            )
            self._ledger.fix_terms(info, fixed)

    def _count_evictions(self, decision: Decision) -> None:
        if decision.victims:
            self._state.running.current_budgets()
        for info in decision.victims:
            info.evicted = True
            for budget in budgets_of(self._state, info):
                self._state.disrupted.setdefault(budget.key, set()).add(info.pod.key)
            self._touch(info.job)

"""A job's turn: whether it is worth a search, and where it stands afterwards."""

import math
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from gangline.engine.actions import (
    allocate,
    backfill,
    borrow,
    move,
    opportunistic,
    preempt,
    reserve,
    resume,
    take_back,
)
from gangline.engine.actions.attempt import Action, Kinds, Turn
from gangline.engine.actions.backfill import MARGIN, ends_in_time, run_seconds
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.precedence import is_senior, may_pass, patience
from gangline.engine.background.dispatch import Dispatcher, searched
from gangline.engine.ledger.homes import barring
from gangline.engine.ledger.members import has_begun
from gangline.engine.ledger.pools import in_pool
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.pending.admission import Admission
from gangline.engine.pending.first_round import FirstRound
from gangline.engine.pending.gates import QueueGates, Verdict
from gangline.engine.pending.promises import hold_to_run_time
from gangline.engine.pending.queue import URGENT, EquivalenceClass, PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.pending.seniority import goes_by_run_time, is_resuming
from gangline.engine.placement.prefilter import ready_pods, standing_refusal
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.provisioning.keeper import Keeper
from gangline.engine.state import ClusterState
from gangline.model.custom import RETRY_SECONDS
from gangline.model.groups import ForbiddenGroups, Queue
from gangline.model.privacy import named_for
from gangline.model.quantity import base_of, pool_of
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic

ACTIONS: tuple[Action, ...] = (
    resume,
    allocate,
    backfill,
    take_back,
    borrow,
    move,
    preempt,
    opportunistic,
    reserve,
)

# A nomination that moves wakes its neighbours, whose best nodes or cards may then move it back. So
# a job whose nomination keeps moving listens to nothing for a moment.
_FREE_MOVES, _SETTLE_SECONDS = 3, 1.0


class Turns:
    """Takes one job through its cheap checks and its actions, and parks it if it must wait."""

    def __init__(
        self, state: ClusterState, pending: PendingQueue, requeuer: Requeuer, dispatcher: Dispatcher
    ) -> None:
        self._dispatcher, self._searches = dispatcher, dispatcher.searches
        self._state, self._ledger = state, state.ledger
        self._pending, self._requeuer = pending, requeuer
        self.admission = Admission(state)
        self.gates = QueueGates(state, pending)
        self.keeper = Keeper(state, pending)
        self._heads: dict[str, Job] = {}  # by queue: the refused job that later ones may not pass
        self.first_round = FirstRound()

    def take(self, job: Job, now: float) -> Decision:
        """The job has just been popped from the pending queue."""
        self.first_round.before_turn(job, now)
        reserved, due = job.reservation, self._due(job)
        overdue, kept = now >= due, self.keeper.before_turn(job, now)
        signature: Hashable = job
        kinds: Kinds = {}
        until, tried = math.inf, False
        decision = self._barred(job, overdue, now)
        if decision.refusal is None and (refusal := standing_refusal(job, now)):
            decision.refusal, decision.retry_at = refusal, job.next_look
        elif decision.refusal is None and (later := self._dispatcher.prepare(job, now)):
            decision = later
        elif decision.refusal is None and (waiting := job.waiting()):
            ready = ready_pods(self._ledger, job, waiting, now)
            kinds, decision.refusal = ready.kinds, ready.refusal
            if ready.refusal is None:
                signature = self._signature(job, kinds, overdue, now)
                decision = self._attempt(job, kinds, signature, overdue, now)
                until, tried = decision.retry_at, True
            if self.gates.closed and (gate := self._at_gate(decision, waiting, tried, overdue)):
                signature = gate.signature or signature
            decision.retry_at = min(decision.retry_at, ready.retry_at)
            if decision.refusal and ready.wake:
                decision.refusal = decision.refusal.awaiting(*ready.wake)
        if not decision.waits:
            self._cancel_search(job)
            self.first_round.after_turn(decision)
        job.moves += decision.moved
        if decision.refusal and decision.moved and job.moves > _FREE_MOVES:
            decision.refusal = replace(decision.refusal, wake=())
            decision.retry_at = min(decision.retry_at, now + _SETTLE_SECONDS)
        if decision.unresolvable:
            self._drop_nominations(job)
        self.keeper.after_turn(decision, kept, now)
        for holder, when in decision.displaced.items():
            self._pending.set_alarm(holder, when)
        if decision.refusal is None:
            hold_to_run_time(self._state, self._pending, decision, bool(reserved), now)
            self._proceed(decision, now)
        else:
            # Waiting may yet change the verdict.
            if not (overdue or (decision.unresolvable and kinds)):
                decision.retry_at = min(decision.retry_at, due)
            decision.retry_at = min(decision.retry_at, job.seniority.passed_until)
            if math.inf in job.ranks:  # a policy has failed to rank it
                decision.retry_at = min(decision.retry_at, now + RETRY_SECONDS)
            self._park(decision, signature, overdue, until, tried)
        if reserved and not job.reservation:
            self._requeuer.add(ClusterEvent.RESERVATION)
        if job.reservation and job.reservation.start != (reserved.start if reserved else math.inf):
            self._offer_backfill()
        return decision

    def retire(self, job: Job) -> None:
        """The job waits for nothing any more."""
        self._pending.withdraw(job)
        self.first_round.forget(job)
        self._set_head(job, False)
        if job.reservation:
            self._requeuer.add(ClusterEvent.RESERVATION)
        job.refusal = job.reservation = job.hold = None
        job.moves = job.overruns = 0
        job.provisioning, job.asks_nothing_for = "", None
        job.not_before = 0.0
        self._set_unfit(job, False)
        self._cancel_search(job)

    def defer(self, job: Job) -> None:
        """The job's namespace has had its part of the loop. A FIFO queue keeps its order."""
        self._pending.defer(job)
        if self._is_fifo(job) and not job.placed:
            self._set_head(job, True)

    def _cancel_search(self, job: Job) -> None:
        if self._searches.cancel(job):
            self._requeuer.add(searched(job))

    def _due(self, job: Job) -> float:
        """When room starts to be held for it. A gang that has begun does not wait for that."""
        if not self._ledger.policy.reservations:
            return math.inf
        if has_begun(job) or is_resuming(job):
            return -math.inf
        since = max(job.created, job.members.waiting_since.value if job.grouped else 0.0)
        return since + patience(self._state, job)

    def _barred(self, job: Job, overdue: bool, now: float) -> Decision:
        """What stops the job whatever its pods are. Admits its group if nothing does."""
        group, decision = job.group, Decision(job, unresolvable=True)
        if job.grouped and group is None:
            decision.refusal = self._missing(job)
        elif group and group.unsupported:
            text = f"PodGroup {job.name}: {group.unsupported} is not supported"
            decision.refusal = Refusal(Reason.UNSUPPORTED, text)
        elif group and group.problem:
            kind = group.subject.kind.name if group.subject else "PodGroup"
            decision.refusal = Refusal(Reason.INVALID, f"{kind} {job.name}: {group.problem}")
        elif now < job.held_until:
            text = "the gang was given back after it was only partly placed, and backs off"
            decision.refusal, decision.retry_at = Refusal(Reason.BIND_FAILED, text), job.held_until
        else:
            decision.refusal = self._outside_queue(job) or self._state.queues.refusal(job.queue)
        if group and not (decision.refusal or job.admitted):
            decision.refusal = self.admission.refusal(job, overdue)
            job.admitted = decision.refusal is None
            self.admission.note(job)
        return decision

    def _at_gate(
        self, decision: Decision, waiting: list[PodInfo], tried: bool, overdue: bool
    ) -> Verdict:
        """This adds to a decision what becomes of the pods behind the queue allocation gate."""
        job = decision.job
        verdict = self.gates.review(
            job,
            [info for info in waiting if info.waiting],
            overdue or self._is_fifo(job),
            lambda pods: self._behind_head(job, dict.fromkeys(pods)),
        )
        decision.ungated = verdict.lifted
        for info in verdict.held:
            info.refusal = verdict.refusal if tried else None
        if verdict.refusal and not tried:
            decision.refusal, decision.unresolvable = verdict.refusal, verdict.unresolvable
        elif verdict.refusal and decision.refusal:
            decision.refusal = decision.refusal.awaiting(*verdict.refusal.wake)
        elif verdict.lifted and not tried:
            decision.unresolvable = False  # it keeps its turn in a FIFO queue
        return verdict

    def _outside_queue(self, job: Job) -> Refusal | None:
        """A job with placed pods goes on in their queue. Any other needs the one that it names."""
        name = job.queue if job.bound_in and job.placed else job.named_queue
        if closed := barring(self._ledger.all(Queue), name, job.namespace):
            text = f"namespace {job.namespace} may not use queue {name}"
            text += f", which is below queue {closed}" * (closed != name)
            return Refusal(Reason.QUEUE_FORBIDDEN, text)
        if name != job.queue:
            text = f"it moves to queue {name} once its pods in queue {job.queue} have ended"
            return Refusal(Reason.QUEUE_ORDER, text)
        return None

    def _missing(self, job: Job) -> Refusal:
        text, api = "does not exist", job.key.removeprefix(job.name)
        if forbidden := self._ledger.all(ForbiddenGroups).get(api):
            text = f"cannot be read, as Gangline's role may not list and watch {forbidden.resource}"
        return Refusal(
            Reason.GROUP_MISSING, f"PodGroup {job.name} {text}", ((ForbiddenGroups, api),)
        )

    def _signature(self, job: Job, kinds: Kinds, overdue: bool, now: float) -> Hashable:
        """Of two jobs with equal signatures, the later in line is refused if the earlier is."""
        group, nominations = job.group, self._ledger.nominations
        if len(kinds) < len(job.pods) or job in nominations or (group and group.subgroups):
            return job
        if job.hold or self.keeper.has_asked(job):
            return job
        pods: dict[Hashable, int] = {}
        for info, kind in kinds.items():
            key = kind, info.pod.task, info.pod.may_evict, info.pod.topology
            pods[key] = pods.get(key, 0) + 1
        backfills = self._backfills(job, kinds, now)
        willing = opportunistic.is_willing(self._state, job, kinds)
        terms = group and (
            group.priority_class,
            group.may_evict,
            group.topology,
            *group.task_minimums.items(),
            *group.min_free.items(),
        )
        borrows = bool(self._ledger.spares) and borrow.may_borrow(self._state, job)
        return job.account, job.minimum, terms, overdue, backfills, willing, borrows, *pods.items()

    def _backfills(self, job: Job, kinds: Kinds, now: float) -> Hashable:
        """This part of a signature stands for the reservations before which the job would end."""
        if (seconds := run_seconds(self._state, kinds)) == math.inf:
            return None
        if goes_by_run_time(job, seconds):  # the first of them ends soonest, whoever holds room
            return job.namespace
        holders = frozenset(h for h in self._ledger.holders() if ends_in_time(h, seconds, now))
        shared = holders if self._state.past.is_shared else ()
        return holders, frozenset(h for h in shared if not ends_in_time(h, MARGIN * seconds, now))

    def _attempt(
        self, job: Job, kinds: Kinds, signature: Hashable, overdue: bool, now: float
    ) -> Decision:
        own = self._searches.knows(job)
        eq_class = None if own else self._pending.asleep(signature, now)
        if eq_class and not self._may_pass_its_class(job, kinds, eq_class, overdue, now):
            return Decision(
                job,
                refusal=eq_class.refusal,
                unresolvable=eq_class.unresolvable,
                retry_at=eq_class.until,
            )
        if refusal := self._behind_head(job, kinds):  # even if its search began before that waited
            if job.refusal and self._heads[job.queue].unfit:
                # A job that could never fit is the head only while it is looked at again. Those
                # behind it wait for that, and keep their reasons so that no status flaps.
                kept = replace(job.refusal, wake=refusal.wake)
                return Decision(job, refusal=kept, unresolvable=True, waits=True)
            return Decision(job, refusal=refusal, unresolvable=True)
        # Pods beyond the minimum take turns with other jobs, in strides that grow with the job.
        stride = 1 + job.placed // 16 if self._pending.lines else len(kinds)
        actions = self.keeper.actions(job, now) or ACTIONS
        waiting, known_at = self._pending.parked, self.first_round.shares_known_at
        turn = Turn(job, kinds, actions, overdue, waiting, stride, known_at, signature)
        return self._dispatcher.decide(turn, now)

    def _may_pass_its_class(
        self, job: Job, kinds: Kinds, eq_class: EquivalenceClass, overdue: bool, now: float
    ) -> bool:
        """This says whether the job may take reserved room that the class's first may not."""
        state, first = self._state, eq_class.jobs[0][1]
        if self._pending.places[job][1] > eq_class.jobs[0][0]:
            return False
        seconds = run_seconds(state, kinds)
        return any(
            ends_in_time(holder, seconds, now)
            or (
                is_senior(state, job, holder, overdue)
                and not is_senior(state, first, holder, overdue)
            )
            for holder in self._ledger.holders()
        )

    def _behind_head(self, job: Job, kinds: Kinds) -> Refusal | None:
        head, places = self._heads.get(job.queue, job), self._pending.places
        evicted_for = job in self._ledger.nominations and job.reservation is None
        if head is job or evicted_for or places[job][0] == URGENT or places[job] < places[head]:
            return None
        wake: list[Topic] = [("head", job.queue)]
        if not self._is_fifo(job):
            # The head waits for quota, so only work that would use up the same quota stays back.
            limits = self._state.queues.limits(job.queue)
            contested = [
                limit.resource for limit in limits if self._uses(head.waiting(), limit.resource)
            ]
            if not any(self._uses(kinds, resource) for resource in contested):
                return None
            if any(queue.stated for queue in self._state.queues.paths[job.queue]):
                wake.append(ClusterEvent.QUOTA)
                if may_pass(self._state, job, kinds, head):
                    return None
        name = named_for(job.namespace, head.name)
        text = f"{name} is ahead of it in queue {job.queue}, and waits"
        if head.refusal and head.refusal.reason is Reason.QUEUE_QUOTA:
            text += " for quota"
        return Refusal(Reason.QUEUE_ORDER, text, tuple(wake))

    def _uses(self, infos: Iterable[PodInfo], resource: str) -> bool:
        """This says whether the pods could be charged for a resource, which may be a pool's."""
        shapes = {info.pod.shape for info in infos if base_of(resource) in info.charge}
        if not (shapes and pool_of(resource)):
            return bool(shapes)
        nodes = self._ledger.nodes
        pool = in_pool(nodes, self._ledger.policy, pool_of(resource))
        return any((selected(nodes, shape) & pool).any() for shape in shapes)

    def _is_fifo(self, job: Job) -> bool:
        queue = self._ledger.all(Queue).get(job.queue)
        return queue is not None and queue.fifo

    def _drop_nominations(self, job: Job) -> None:
        job.reservation = None
        for info in list(self._ledger.nominations.get(job, ())):
            self._ledger.assign(info, None)

    def _proceed(self, decision: Decision, now: float) -> None:
        job = decision.job
        if job.started is None and job.placed == len(decision.placed):
            job.started = False
        for info in decision.placed:
            info.since = now
        self.retire(job)
        if job.placed < len(job.pods) and decision.placed:
            self._pending.stale[job] = None

    def _park(
        self, decision: Decision, signature: Hashable, overdue: bool, until: float, tried: bool
    ) -> None:
        job, refusal = decision.job, decision.refusal
        assert refusal
        job.refusal = refusal
        signature = job if job in self._ledger.nominations else signature
        unfit = decision.unresolvable and tried and refusal.reason is not Reason.QUEUE_ORDER
        if not unfit:  # those that share its verdict are not tried again to learn this
            self._set_class_unfit(signature, False)
        least, unresolvable = decision.least, decision.unresolvable
        for_all = self._pending.park(job, signature, refusal, least, unresolvable, until)
        if not decision.waits:  # once it is parked, so that it hears of its own queue's new share
            self._set_unfit(job, unfit)
            if unfit and for_all:
                self._set_class_unfit(signature, True)
        self._pending.set_alarm(job, decision.retry_at)
        # Quota cannot be reserved without idling nodes, so an overdue job holds its turn instead.
        starved = overdue and refusal.reason is Reason.QUEUE_QUOTA
        self._set_head(
            job, not (decision.unresolvable or job.placed) and (starved or self._is_fifo(job))
        )

    def _set_class_unfit(self, signature: Hashable, unfit: bool) -> None:
        for job in self._pending.unresolvable_like(signature):
            if bool(job.unfit) != unfit:
                self._set_unfit(job, unfit)

    def _set_unfit(self, job: Job, unfit: bool) -> None:
        if unfit or job.unfit:
            before = job.unfit
            self._ledger.set_unfit(job, unfit)
            if job.unfit != before:  # the other queues' shares have changed
                self._requeuer.add(ClusterEvent.VICTIMS)
                if self._heads.get(job.queue) is job:
                    self._requeuer.add(("head", job.queue))

    def _set_head(self, job: Job, blocks: bool) -> None:
        for queue, head in list(self._heads.items()):
            if head is job and not (blocks and queue == job.queue):
                del self._heads[queue]
                self._requeuer.add(("head", queue))
        places = self._pending.places
        if blocks and places[job] <= places[self._heads.get(job.queue, job)]:
            self._heads[job.queue] = job

    def _offer_backfill(self) -> None:
        for eq_class in dict.fromkeys(self._pending.parked.values()):
            first = eq_class.jobs[0][1]
            pods = first.waiting()
            if first.reservation or not pods:
                continue
            if goes_by_run_time(first, seconds := run_seconds(self._state, pods)):
                self._pending.rouse(eq_class)
            elif seconds < math.inf:
                self._pending.stale.update({job: None for _, job in eq_class.jobs})

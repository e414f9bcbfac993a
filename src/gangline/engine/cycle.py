"""A job's turn: whether it is worth a search, and where it stands afterwards."""

import math
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from gangline.engine.actions.attempt import Attempt, Outcome, ends_in_time, run_seconds
from gangline.engine.ledger.records import Entry, Job
from gangline.engine.pending.admission import Admission
from gangline.engine.pending.order import is_senior, patience
from gangline.engine.pending.queue import URGENT, Agenda
from gangline.engine.pending.requeue import Wakeups
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.state import View
from gangline.model.groups import Queue
from gangline.model.reasons import Reason, Refusal, Wake

Kinds = Mapping[Entry, Hashable]

# A promise that moves wakes its neighbours, whose best nodes or cards may then move it back. So a
# job whose promise keeps moving listens to nothing for a moment.
_FREE_MOVES, _SETTLE_SECONDS = 3, 1.0


class Turns:
    def __init__(self, view: View, agenda: Agenda, wakeups: Wakeups) -> None:
        self._view, self._ledger = view, view.ledger
        self._agenda, self._wakeups = agenda, wakeups
        self.admission = Admission(view)
        self._heads: dict[str, Job] = {}  # by queue: the refused job that later ones may not pass

    def take(self, job: Job, now: float) -> Outcome:
        """The job has just been popped from the agenda."""
        reserved, waiting = job.reservation, job.waiting()
        due = self._due(job, waiting)
        overdue = now >= due
        signature: Hashable = job
        kinds: Kinds = {}
        until = math.inf
        outcome = self._barred(job, overdue, now)
        if outcome.refusal is None and waiting:
            ready = ready_pods(self._ledger, job, waiting, now)
            kinds, outcome.refusal = ready.kinds, ready.refusal
            if ready.refusal is None:
                signature = self._signature(job, kinds, overdue, now)
                outcome = self._attempt(job, kinds, signature, overdue, now)
                until = outcome.retry_at
            outcome.retry_at = min(outcome.retry_at, ready.retry_at)
            if outcome.refusal and ready.wake:
                outcome.refusal = replace(outcome.refusal, wake=outcome.refusal.wake + ready.wake)
        job.moves += outcome.moved
        if outcome.refusal and outcome.moved and job.moves > _FREE_MOVES:
            outcome.refusal = replace(outcome.refusal, wake=())
            outcome.retry_at = min(outcome.retry_at, now + _SETTLE_SECONDS)
        if outcome.hopeless:
            self._drop_promises(job)
        for holder, when in outcome.displaced.items():
            self._agenda.set_alarm(holder, when)
        if outcome.refusal is None:
            self._proceed(outcome, now)
        else:
            if not (overdue or (outcome.hopeless and kinds)):  # waiting may yet change the verdict
                outcome.retry_at = min(outcome.retry_at, due)
            self._park(outcome, signature, overdue, until)
        if reserved and not job.reservation:
            self._wakeups.add(Wake.RESERVATION)
        if job.reservation and job.reservation.start != (reserved.start if reserved else math.inf):
            self._offer_backfill()
        return outcome

    def retire(self, job: Job) -> None:
        """The job waits for nothing any more."""
        self._agenda.withdraw(job)
        self._set_head(job, False)
        if job.reservation:
            self._wakeups.add(Wake.RESERVATION)
        job.refusal = job.reservation = None
        job.moves = 0

    def _due(self, job: Job, waiting: list[Entry]) -> float:
        """When room starts to be held for it. A gang that has begun does not wait for that."""
        if not self._ledger.policy.reservations:
            return math.inf
        since = max(job.created, min((entry.pod.created for entry in waiting), default=0.0))
        return -math.inf if job.placed else since + patience(self._view, job)

    def _barred(self, job: Job, overdue: bool, now: float) -> Outcome:
        """What stops the job whatever its pods are. Admits its group if nothing does."""
        group, outcome = job.group, Outcome(job, hopeless=True)
        if job.grouped and group is None:
            outcome.refusal = Refusal(Reason.GROUP_MISSING, f"PodGroup {job.name} does not exist")
        elif group and group.problem:
            outcome.refusal = Refusal(Reason.INVALID, f"PodGroup {job.name}: {group.problem}")
        elif now < job.held_until:
            text = "the gang was given back after it was only partly placed, and backs off"
            outcome.refusal, outcome.retry_at = Refusal(Reason.BIND_FAILED, text), job.held_until
        else:
            outcome.refusal = self._view.queues.refusal(job.queue)
        if group and not (outcome.refusal or job.admitted):
            outcome.refusal = self.admission.refusal(job, overdue)
            job.admitted = outcome.refusal is None
            self.admission.note(job)
        return outcome

    def _signature(self, job: Job, kinds: Kinds, overdue: bool, now: float) -> Hashable:
        """Equal for jobs that would get the same verdict."""
        group, promises = job.group, self._ledger.promises
        if len(kinds) < len(job.entries) or job in promises or (group and group.subgroups):
            return job
        pods: dict[Hashable, int] = {}
        for entry, kind in kinds.items():
            key = kind, entry.pod.task, entry.pod.may_evict, entry.pod.topology
            pods[key] = pods.get(key, 0) + 1
        seconds = run_seconds(kinds) if promises else math.inf
        reserved = [h for h in promises if h.reservation] if overdue or seconds < math.inf else []
        ways_in = (
            (h, ends_in_time(h, seconds, now), overdue and is_senior(self._view, job, h))
            for h in reserved
        )
        terms = group and (
            group.priority_class,
            group.topology,
            *group.task_minimums.items(),
            *group.min_free.items(),
        )
        ways = frozenset(way for way in ways_in if any(way[1:]))
        return job.account, job.minimum, terms, overdue, ways, *pods.items()

    def _attempt(
        self, job: Job, kinds: Kinds, signature: Hashable, overdue: bool, now: float
    ) -> Outcome:
        if cohort := self._agenda.asleep(signature, now):
            return Outcome(
                job, refusal=cohort.refusal, hopeless=cohort.hopeless, retry_at=cohort.until
            )
        if refusal := self._behind_head(job, kinds):
            return Outcome(job, refusal=refusal, hopeless=True)
        attempt = Attempt(self._view, job, kinds, now)
        if not attempt.gang.satisfied:
            return attempt.start(overdue, self._agenda.parked)
        # Pods beyond the minimum take turns with other jobs, in strides that grow with the job.
        return attempt.grow(1 + job.placed // 16 if self._agenda.lines else len(kinds))

    def _behind_head(self, job: Job, kinds: Kinds) -> Refusal | None:
        head, places = self._heads.get(job.queue, job), self._agenda.places
        evicted_for = job in self._ledger.promises and job.reservation is None
        if head is job or evicted_for or places[job][0] == URGENT or places[job] < places[head]:
            return None
        if not self._is_fifo(job):
            # The head waits for quota, so only work that would use up the same quota stays back.
            limits = self._view.queues.limits(job.queue)
            wanted = {name for entry in head.waiting() for name in entry.charge}
            contested = wanted.intersection(limit.resource for limit in limits)
            if all(contested.isdisjoint(entry.charge) for entry in kinds):
                return None
        text = f"{head.name} is ahead of it in queue {job.queue}, and waits"
        if head.refusal and head.refusal.reason is Reason.QUEUE_QUOTA:
            text += " for quota"
        return Refusal(Reason.QUEUE_ORDER, text, (("head", job.queue),))

    def _is_fifo(self, job: Job) -> bool:
        queue = self._ledger.all(Queue).get(job.queue)
        return queue is not None and queue.fifo

    def _drop_promises(self, job: Job) -> None:
        job.reservation = None
        for entry in list(self._ledger.promises.get(job, ())):
            self._ledger.assign(entry, None)

    def _proceed(self, outcome: Outcome, now: float) -> None:
        job = outcome.job
        if job.started is None and job.placed == len(outcome.placed):
            job.started = False
        for entry in outcome.placed:
            entry.since = now
        self.retire(job)
        if job.placed < len(job.entries) and outcome.placed:
            self._agenda.stale[job] = None

    def _park(self, outcome: Outcome, signature: Hashable, overdue: bool, until: float) -> None:
        job, refusal = outcome.job, outcome.refusal
        assert refusal
        job.refusal = refusal
        signature = job if job in self._ledger.promises else signature
        self._agenda.park(job, signature, refusal, outcome.least, outcome.hopeless, until)
        self._agenda.set_alarm(job, outcome.retry_at)
        # Quota cannot be reserved without idling nodes, so an overdue job holds its turn instead.
        starved = overdue and refusal.reason is Reason.QUEUE_QUOTA
        self._set_head(
            job, not (outcome.hopeless or job.placed) and (starved or self._is_fifo(job))
        )

    def _set_head(self, job: Job, blocks: bool) -> None:
        for queue, head in list(self._heads.items()):
            if head is job and not (blocks and queue == job.queue):
                del self._heads[queue]
                self._wakeups.add(("head", queue))
        places = self._agenda.places
        if blocks and places[job] <= places[self._heads.get(job.queue, job)]:
            self._heads[job.queue] = job

    def _offer_backfill(self) -> None:
        for job in self._agenda.parked:
            if job.reservation is None and any(e.pod.run_seconds for e in job.entries.values()):
                self._agenda.stale[job] = None

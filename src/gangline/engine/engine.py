"""Takes changes to the cluster, and decides about one job at a time."""

import math
from collections.abc import Hashable, Iterable

from gangline.engine.admission import Admission
from gangline.engine.agenda import URGENT, Agenda, Cohort, Order
from gangline.engine.attempt import Attempt, Outcome, ends_in_time, run_seconds
from gangline.engine.ledger import Ledger
from gangline.engine.members import counted, lack
from gangline.engine.readiness import ready_pods
from gangline.engine.records import Entry, Job, State
from gangline.engine.rules import RULES
from gangline.engine.victims import budgets_of
from gangline.engine.view import View
from gangline.model.groups import Budget, Group, NamespaceQuota, PriorityClass, Queue
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.quantity import add
from gangline.model.reasons import Reason, Refusal, Topic, Wake

# Looking for victims is dear, and nearly every change could matter to it. So jobs that wait
# for victims look again only this often, plus a little for each of them.
_VICTIMS_SECONDS = 1.0
_VICTIMS_SECONDS_EACH = 0.01


class Engine:
    def __init__(self, policy: Policy | None = None) -> None:
        self.ledger = Ledger(policy or Policy(), RULES)
        self.view = View(self.ledger)
        self.agenda = Agenda()
        self.changed: dict[
            Job, None
        ] = {}  # jobs whose status may be stale, for the caller to empty
        self._admission = Admission(self.view)
        self._dirty: dict[Job, None] = {}  # jobs to put in line afresh
        self._topics: dict[Topic, None] = {}
        self._freed: set[int] = set()
        self._heads: dict[str, Job] = {}  # by queue: the refused job that later ones may not pass
        self._shares: dict[str, float] = {}
        self._victims_at = 0.0

    # Changes

    def put(self, new: object, key: str) -> None:
        self._store(type(new), key, new)

    def remove(self, kind: type, key: str) -> None:
        self._store(kind, key, None)

    def put_pod(self, pod: Pod) -> Entry:
        entry = self.ledger.entries.get(pod.uid)
        old, job = (entry.pod, entry.job) if entry else (None, None)
        if entry and old == pod:
            return entry
        entry = self.ledger.put_pod(pod)
        if old and old.labels != pod.labels and entry.booking:
            self.wake(Wake.PODS)
        if old is None or old.node != pod.node or not pod.node or pod.finished or pod.terminating:
            self._demand_changed()
        if job is not None and job is not entry.job:
            self._touch(job)
        self._absorb(entry)
        return entry

    def remove_pod(self, uid: str) -> None:
        if entry := self.ledger.remove_pod(uid):
            self._demand_changed()
            self._absorb(entry)

    def configure(self, policy: Policy) -> None:
        self.ledger.policy = policy
        self.view.forget_tree()
        self.reconsider()

    def reconsider(self) -> None:
        """Try every waiting job again."""
        self.wake(Wake.ALL)
        self._dirty.update(dict.fromkeys(self.agenda.places))

    def wake(self, *topics: Topic) -> None:
        for topic in topics:
            if topic in self.agenda.listeners:
                self._topics[topic] = None

    def release(self, entry: Entry, refusal: Refusal | None = None, until: float = 0.0) -> None:
        """Give back the room of a pod that will certainly not be bound there."""
        if entry.booking and entry.booking.state is State.ASSUMED:
            entry.refusal, entry.retry_at = refusal, until
            self.ledger.assign(entry, None)
            self._absorb(entry)

    def spare(self, entry: Entry, until: float) -> None:
        """A victim stays after all, and is not chosen again for a while."""
        if entry.booking and entry.booking.state is State.RELEASING and not entry.pod.terminating:
            entry.retry_at = until
            for names in self.view.disrupted.values():
                names.discard(entry.pod.key)
            self.ledger.restate(entry, State.BOUND)
            self._absorb(entry)

    def hold(self, job: Job, members: list[Entry], until: float) -> None:
        """A partial gang's members are being deleted. Do not try it again for a while."""
        job.releases += 1
        job.held_until = until
        for entry in members:
            self.ledger.restate(entry, State.RELEASING)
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
                self._demand_changed()
            else:
                self.wake(topic)
        if kind is Node or kind is HyperNode:
            self.view.forget_tree()
            self.wake(HyperNode)
        elif kind is Queue:
            self.view.forget_queues()
            self.wake(Wake.ALL)
        elif kind is Group:
            job = job or self.ledger.jobs[key]
            self._touch(job)
            self.view.tenants.note(job.entries.values())
        elif kind is PriorityClass:
            self.reconsider()
        elif kind is Budget:
            self._settle_budget(key)
        if kind in (Group, NamespaceQuota) or Wake.QUOTA in topics:
            self._demand_changed()
        if kind is NamespaceQuota:
            self.wake(Wake.QUOTA)
        self._absorb()

    def _settle_budget(self, key: str) -> None:
        self.wake(Wake.VICTIMS)
        budget, unseen = self.ledger.all(Budget).get(key), self.view.disrupted.pop(key, None)
        if budget and unseen:
            running = {e.pod.key for e in self.ledger.entries.values() if not e.pod.terminating}
            self.view.disrupted[key] = (unseen - budget.disrupted) & running

    def _demand_changed(self) -> None:
        self.view.forget_shares()
        self._shares.clear()
        self._topics[Wake.VICTIMS] = None

    def _touch(self, job: Job) -> None:
        self.changed[job] = None
        if self.ledger.jobs.get(job.key) is not job:
            self._retire(job)
            self._dirty.pop(job, None)
            del self.changed[job]
        elif job.placed < len(job.entries) or not job.admitted or job in self.agenda.places:
            self._dirty[job] = None
        if self._admission.note(job):
            self.wake(Wake.QUOTA)

    def _absorb(self, changed: Entry | None = None) -> None:
        """Work out whom the journal's changes concern."""
        ledger, topics = self.ledger, self._topics
        names = ledger.nodes.names
        moved = [(e, old) for e, old in ledger.before().items() if old != e.booking]
        for entry, old in moved:
            new = entry.booking
            if old is None or new is None or old.row != new.row:
                topics[Wake.PODS] = None
            if old and (new is None or old.row != new.row or old.charge != new.charge):
                self._freed.add(old.row)
                topics[Wake.QUOTA] = None
            if old and entry.pod.mounts:
                self.wake(*(topic for rule in ledger.rules for topic in rule.released(entry, old)))
            if ledger.promises:
                self.wake(*((Node, names[booking.row]) for booking in (old, new) if booking))
            if entry.job.queue in self._shares:
                for queue in self.view.queues.paths[entry.job.queue]:
                    self._shares.pop(queue.key, None)
        ledger.commit()
        self.view.tenants.note(entry for entry, _ in moved)
        if changed is not None:
            self.view.tenants.note((changed,))
            job = changed.job
            if job.grouped and not job.started and changed.pod.node and job.placed >= job.minimum:
                job.started = _has_started(job) or job.started
            if job.grouped or changed.waiting or job in self.changed or job in self.agenda.places:
                self._touch(job)

    # Decisions

    def next_alarm(self) -> float:
        """When `decide` may have work again, if nothing changes meanwhile."""
        waiting = Wake.VICTIMS in self._topics and Wake.VICTIMS in self.agenda.listeners
        return min(self.agenda.next_alarm(), self._victims_at if waiting else math.inf)

    def refusal(self, entry_or_job: Entry | Job) -> Refusal | None:
        """Why a waiting pod, or a job, waits."""
        if isinstance(entry_or_job, Entry):
            return entry_or_job.refusal or self.refusal(entry_or_job.job)
        cohort = self.agenda.parked.get(entry_or_job)
        return cohort.refusal if cohort else entry_or_job.refusal

    def decide(self, now: float) -> Outcome | None:
        """Try the next job in line. None means that no job is worth trying."""
        self._line_up(now)
        if not self.agenda.lines:
            return None
        job = self.agenda.pop(self._next_line())
        try:
            with self.ledger.trial() as trial:
                outcome = self._try(job, now)
                trial.keep()
        except Exception as error:
            text = f"deciding about this job failed ({type(error).__name__}); see the log"
            self.agenda.withdraw(job)
            job.refusal = Refusal(Reason.INTERNAL_ERROR, text)
            self.agenda.set_alarm(job, now + 60)
            self.changed[job] = None
            raise
        finally:
            self._absorb()
        return outcome

    def _line_up(self, now: float) -> None:
        agenda = self.agenda
        if self._freed:
            self._wake_for_room()
        later = self._topics.pop(Wake.VICTIMS, False) is None
        if later and now >= self._victims_at:
            waiting = len(agenda.listeners.get(Wake.VICTIMS, ()))
            self._victims_at = now + _VICTIMS_SECONDS + waiting * _VICTIMS_SECONDS_EACH
            agenda.wake(Wake.VICTIMS)
        topics = self._topics
        self._topics = {Wake.VICTIMS: None} if later and now < self._victims_at else {}
        for topic in topics:
            agenda.wake(topic)
        self._dirty.update(dict.fromkeys(agenda.due(now)))
        dirty, self._dirty = self._dirty, {}
        for job in dirty:
            if job.waiting() or (job.group and not job.admitted):
                agenda.enqueue(job, *self._place_in_line(job))
            else:
                self._retire(job)
        for topic in [topic for topic in self._topics if topic is not Wake.VICTIMS]:
            agenda.wake(topic)
            del self._topics[topic]

    def _wake_for_room(self) -> None:
        ledger, rows = self.ledger, self._freed
        self._freed = set()
        if Wake.ROOM not in self.agenda.listeners:
            return
        most: dict[str, int] = {}
        for row in rows:
            # A promise may give way to the job that is woken, so its room counts as free.
            free = {name: column.item(row) for name, column in ledger.free.items()}
            for entry in ledger.tenants.get(row, ()) if ledger.promises else ():
                if entry.promised:
                    add(free, entry.pod.shape.requests)
            most |= {name: units for name, units in free.items() if units > most.get(name, 0)}

        def helps(cohort: Cohort) -> bool:
            return not cohort.requests or any(
                all(most.get(name, 0) >= units for name, units in requests.items())
                for requests in cohort.requests
            )

        self.agenda.wake(Wake.ROOM, helps)

    def _retire(self, job: Job) -> None:
        self.agenda.withdraw(job)
        self._set_head(job, False)
        if job.reservation:
            self.wake(Wake.RESERVATION)
        job.refusal = job.reservation = None

    def _place_in_line(self, job: Job) -> tuple[str, Order]:
        policy = self.ledger.policy
        begun = job.placed > 0
        partial = begun and bool(lack(job, counted(job)))
        share = self._dominant_share(job) if begun and policy.order_by_share else 0.0
        priority = job.priority if policy.order_by_priority else 0
        order = -priority, begun, share, job.created + self._patience(job), job.key
        return URGENT if partial else job.queue, order

    def _dominant_share(self, job: Job) -> float:
        used: dict[str, int] = {}
        for entry in job.entries.values():
            if entry.booking and entry.placed:
                add(used, entry.booking.charge)
        capacity = self.view.queues.capacity
        return max((n / capacity[name] for name, n in used.items() if name in capacity), default=0)

    def _patience(self, job: Job) -> float:
        own = job.group.max_wait_seconds if job.group else 0.0
        return own or self.ledger.policy.reserve_after_seconds

    def _next_line(self) -> str:
        lines = self.agenda.lines
        if len(lines) == 1 or URGENT in lines:
            return URGENT if URGENT in lines else next(iter(lines))
        return min(lines, key=self.queue_order)

    def queue_order(self, name: str) -> tuple[int, list[tuple[float, str]]]:
        """By priority, then by the shares of the branches where two queues part."""
        queues = self.view.queues
        path = queues.paths.get(name, [])
        for queue in path:
            if queue.key not in self._shares:
                self._shares[queue.key] = queues.share(queue.key)
        branches = [(self._shares[queue.key], queue.key) for queue in reversed(path[:-1])]
        return -path[0].priority if path else 0, branches

    def _try(self, job: Job, now: float) -> Outcome:
        self.changed[job] = None
        reserved = job.reservation
        waiting = job.waiting()
        since = max(job.created, min((entry.pod.created for entry in waiting), default=0.0))
        due = -math.inf if job.placed else since + self._patience(job)
        overdue = now >= due and self.ledger.policy.reservations > 0
        signature: Hashable = job
        outcome = Outcome(job, refusal=self._barred(job, overdue), hopeless=True)
        kinds: dict[Entry, Hashable] = {}
        if waiting and now < job.held_until:
            text = "the gang was given back after it was only partly placed, and backs off"
            outcome.refusal, outcome.retry_at = Refusal(Reason.BIND_FAILED, text), job.held_until
        if outcome.refusal is None and waiting:
            kinds, outcome.refusal, wake, retry_at = ready_pods(self.ledger, job, waiting, now)
            if outcome.refusal is None:
                signature = self._signature(job, kinds, overdue, now) if not wake else job
                outcome = self._attempt(job, kinds, signature, overdue, now)
            outcome.retry_at = min(outcome.retry_at, retry_at)
            if outcome.refusal and wake:
                refusal = outcome.refusal
                outcome.refusal = Refusal(refusal.reason, refusal.message, (*refusal.wake, *wake))
        if outcome.hopeless:
            job.reservation = None
            for entry in list(self.ledger.promises.get(job, ())):
                self.ledger.assign(entry, None)
        if outcome.refusal is None:
            self._proceed(outcome, now)
        else:
            if now < due and self.ledger.policy.reservations:
                outcome.retry_at = min(outcome.retry_at, due)
            self._park(outcome, signature, kinds, overdue)
        if reserved and not job.reservation:
            self.wake(Wake.RESERVATION)
        if job.reservation and job.reservation.start != (reserved.start if reserved else math.inf):
            self._offer_backfill()
        return outcome

    def _barred(self, job: Job, overdue: bool) -> Refusal | None:
        """What stops the job whatever its pods are. Admits its group if nothing does."""
        group = job.group
        if job.grouped and group is None:
            return Refusal(Reason.GROUP_MISSING, f"PodGroup {job.name} does not exist")
        if group and group.problem:
            return Refusal(Reason.INVALID, f"PodGroup {job.name}: {group.problem}")
        refusal = self.view.queues.refusal(job.queue)
        if group and not (refusal or job.admitted):
            refusal = self._admission.refusal(job, overdue)
            job.admitted = refusal is None
            self._admission.note(job)
        return refusal

    def _signature(
        self, job: Job, kinds: dict[Entry, Hashable], overdue: bool, now: float
    ) -> Hashable:
        """Equal for jobs that would get the same verdict."""
        group, promises = job.group, self.ledger.promises
        if len(kinds) < len(job.entries) or job in promises or (group and group.subgroups):
            return job
        pods: dict[Hashable, int] = {}
        for entry, kind in kinds.items():
            key = kind, entry.pod.task, entry.pod.may_evict, entry.pod.topology
            pods[key] = pods.get(key, 0) + 1
        seconds = run_seconds(kinds) if promises else math.inf
        backfills = (
            [h for h in promises if ends_in_time(h, seconds, now)] if seconds < math.inf else []
        )
        terms = group and (group.topology, *group.task_minimums.items(), *group.min_free.items())
        return job.account, job.minimum, terms, overdue, *pods.items(), *backfills

    def _attempt(
        self, job: Job, kinds: dict[Entry, Hashable], signature: Hashable, overdue: bool, now: float
    ) -> Outcome:
        if verdict := self.agenda.verdict(signature):
            return Outcome(job, refusal=verdict, hopeless=True)
        head = self._heads.get(job.queue, job)
        line, order = self.agenda.places[job]
        if head is not job and line != URGENT and self.agenda.places[head][1] < order:
            text = f"{head.name} is ahead of it in queue {job.queue}, and waits"
            refusal = Refusal(Reason.QUEUE_ORDER, text, (("head", job.queue),))
            return Outcome(job, refusal=refusal, hopeless=True)
        attempt = Attempt(self.view, job, kinds, now)
        if not attempt.gang.satisfied:
            return attempt.start(overdue, self.agenda.parked)
        # Pods beyond the minimum take turns with other jobs, in strides that grow with the job.
        return attempt.grow(1 + job.placed // 16 if self.agenda.lines else len(kinds))

    def _proceed(self, outcome: Outcome, now: float) -> None:
        job = outcome.job
        if job.started is None and job.placed == len(outcome.placed):
            job.started = False
        for entry in outcome.placed:
            entry.since = now
        self._retire(job)
        if job.placed < len(job.entries) and outcome.placed:
            self._dirty[job] = None

    def _park(
        self, outcome: Outcome, signature: Hashable, kinds: Iterable[Entry], overdue: bool
    ) -> None:
        job, refusal = outcome.job, outcome.refusal
        assert refusal
        job.refusal = refusal
        if job in self.ledger.promises:
            signature = job
        plain = refusal.reason is not Reason.NOT_FOUND
        requests = tuple(shape.requests for shape in dict.fromkeys(e.pod.shape for e in kinds))
        changed = self.agenda.park(job, signature, refusal, requests if plain else ())
        self.changed.update(dict.fromkeys(changed))
        self.agenda.set_alarm(job, outcome.retry_at)
        # Quota cannot be reserved without idling nodes, so an overdue job holds its turn instead.
        queue = self.ledger.all(Queue).get(job.queue)
        starved = overdue and refusal.reason is Reason.QUEUE_QUOTA
        blocks = not outcome.hopeless and not job.placed and (starved or bool(queue and queue.fifo))
        self._set_head(job, blocks)
        for entry in outcome.victims:
            for budget in budgets_of(self.view, entry):
                self.view.disrupted.setdefault(budget.key, set()).add(entry.pod.key)
            self._touch(entry.job)

    def _set_head(self, job: Job, blocks: bool) -> None:
        for queue, head in list(self._heads.items()):
            if head is job and not (blocks and queue == job.queue):
                del self._heads[queue]
                self.wake(("head", queue))
        if blocks:
            self._heads[job.queue] = job

    def _offer_backfill(self) -> None:
        for job in self.agenda.parked:
            if job.reservation is None and any(e.pod.run_seconds for e in job.entries.values()):
                self._dirty[job] = None


def _has_started(job: Job) -> bool:
    return not lack(job, [entry for entry in counted(job) if entry.pod.node])

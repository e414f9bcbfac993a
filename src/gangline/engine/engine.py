"""Takes changes to the cluster, and decides about one job at a time."""

from gangline.engine.actions.attempt import Outcome
from gangline.engine.actions.victims import budgets_of
from gangline.engine.cycle import Turns
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Booking, Entry, Job, State
from gangline.engine.pending import order
from gangline.engine.pending.queue import Agenda
from gangline.engine.pending.requeue import Wakeups
from gangline.engine.plugins.registry import RULES
from gangline.engine.state import View
from gangline.model.groups import Budget, Group, NamespaceQuota, PriorityClass, Queue
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.reasons import Reason, Refusal, Wake

_SET_ASIDE_SECONDS = 60.0


class Engine:
    def __init__(self, policy: Policy | None = None) -> None:
        self.ledger = Ledger(policy or Policy(), RULES)
        self.view = View(self.ledger)
        self.agenda = Agenda()
        self.changed = self.agenda.changed  # for the caller to empty
        self._wakeups = Wakeups(self.view, self.agenda)
        self.wake = self._wakeups.add
        self._turns = Turns(self.view, self.agenda, self._wakeups)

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
        elif old.evictable != pod.evictable or old.cooldown_seconds != pod.cooldown_seconds:
            self.wake(Wake.VICTIMS)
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
        self.agenda.stale.update(dict.fromkeys(self.agenda.places))

    def release(self, entry: Entry, refusal: Refusal | None = None, until: float = 0.0) -> None:
        """Give back the room of a pod that will certainly not be bound there."""
        if entry.booking and entry.booking.state in (State.ASSUMED, State.PROMISED):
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
                self.view.tenants.note(topic.entries.values())
                self._demand_changed()
            else:
                self.wake(topic)
        if kind is Node:
            self._wakeups.node_changed(self.ledger.all(Node).get(key))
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
        if kind in (Node, Group, NamespaceQuota) or Wake.QUOTA in topics:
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
        self.view.queues.forget()
        self.wake(Wake.VICTIMS)

    def _touch(self, job: Job) -> None:
        self.changed[job] = None
        if self.ledger.jobs.get(job.key) is not job:
            self._turns.retire(job)
            self.agenda.stale.pop(job, None)
            del self.changed[job]
        elif job.placed < len(job.entries) or not job.admitted or job in self.agenda.places:
            self.agenda.stale[job] = None
        if self._turns.admission.note(job):
            self.wake(Wake.QUOTA)

    def _absorb(self, changed: Entry | None = None) -> None:
        """Work out whom the journal's changes concern."""
        ledger = self.ledger
        moved = []
        for entry, old in ledger.before().items():
            if old != entry.booking:
                moved.append(entry)
                self.view.queues.forget_usage(entry.job.queue)
                if self.agenda.listeners:  # none while the first lists load
                    self._wake_for_move(entry, old)
        ledger.commit()
        for news in ledger.reporters:
            if topics := news():
                self.wake(*topics)
        self.view.tenants.note(moved)
        if changed is not None:
            self.view.tenants.note((changed,))
            job = changed.job
            if job.grouped and not job.started and changed.pod.node and job.placed >= job.minimum:
                job.started = _has_started(job) or job.started
            if job.grouped or changed.waiting or job in self.changed or job in self.agenda.places:
                self._touch(job)

    def _wake_for_move(self, entry: Entry, old: Booking | None) -> None:
        ledger, new = self.ledger, entry.booking
        if old is None or new is None or old.row != new.row:
            self.wake(Wake.PODS)
        if old and (new is None or old.row != new.row or old.charge != new.charge):
            self._wakeups.freed(old.row)
        if old and entry.pod.mounts:
            self.wake(*(topic for rule in ledger.rules for topic in rule.released(entry, old)))
        for booking in filter(None, (old, new)) if ledger.promises else ():
            self._wakeups.moved(booking.row)

    # Decisions

    def next_alarm(self) -> float:
        """When `decide` may have work again, if nothing changes meanwhile."""
        return min(self.agenda.next_alarm(), self._wakeups.next_alarm())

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
        job = None
        try:
            job = self.agenda.pop(order.next_line(self.view, self.agenda.lines))
            self.changed[job] = None
            with self.ledger.trial() as trial:
                outcome = self._turns.take(job, now)
                self._count_evictions(outcome)
                trial.keep()
        except Exception as error:
            # If not even a job could be picked, one must still leave, or this would never end.
            self._set_aside(job or self.agenda.pop(min(self.agenda.lines)), error, now)
            raise
        finally:
            self._absorb()
        return outcome

    def _set_aside(self, job: Job, error: Exception, now: float) -> None:
        error.add_note(f"while deciding about {job.name}")
        self._turns.retire(job)
        for entry in list(self.ledger.promises.get(job, ())):
            self.ledger.assign(entry, None)
        self.view.forget_queues()
        text = f"deciding about this job failed ({type(error).__name__}); see the log"
        job.refusal = Refusal(Reason.INTERNAL_ERROR, text)
        self.changed[job] = None
        self.agenda.set_alarm(job, now + _SET_ASIDE_SECONDS)

    def _line_up(self, now: float) -> None:
        agenda = self.agenda
        self._wakeups.deliver(now)
        agenda.stale.update(dict.fromkeys(agenda.due(now)))
        if not agenda.stale:
            return
        stale, agenda.stale = iter(agenda.stale), {}
        for job in stale:
            try:
                if job.waiting() or (job.group and not job.admitted):
                    agenda.enqueue(job, *order.place_in_line(self.view, job))
                else:
                    self._turns.retire(job)
            except Exception as error:
                agenda.stale.update(dict.fromkeys(stale))  # those that were still to come
                self._set_aside(job, error, now)
                self._absorb()
                raise
        self._wakeups.deliver(now)

    def _count_evictions(self, outcome: Outcome) -> None:
        for entry in outcome.victims:
            for budget in budgets_of(self.view, entry):
                self.view.disrupted.setdefault(budget.key, set()).add(entry.pod.key)
            self._touch(entry.job)


def _has_started(job: Job) -> bool:
    return not lack(job, [entry for entry in counted(job) if entry.pod.node])

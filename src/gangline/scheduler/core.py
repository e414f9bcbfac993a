"""The whole scheduler as a pure machine: changes and replies in, requests out.

The caller feeds `receive`, calls `step` while it returns True, sends what `tasks.take()` gives,
and comes back by `next_alarm()`.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from msgspec import Raw

from gangline.engine import Decision, Engine, Limits
from gangline.formats import kinds
from gangline.formats.sources import Source
from gangline.model.api import Change, Kind, Lane
from gangline.model.policy import Policy
from gangline.model.runs import Purpose
from gangline.scheduler import gates
from gangline.scheduler.binding.binder import Binder
from gangline.scheduler.context import Context, Log
from gangline.scheduler.eviction import Evictor
from gangline.scheduler.gang_timeout import GangTimeout
from gangline.scheduler.hold_records import HoldRecords
from gangline.scheduler.maintenance import ExclusionWriter, WindowWarnings
from gangline.scheduler.notice import Notices
from gangline.scheduler.owner_lookup import OwnerLookup
from gangline.scheduler.past_use import UsageWriter
from gangline.scheduler.provisioner import Provisioner
from gangline.scheduler.recent import Recent
from gangline.scheduler.reconcile.runner import Runner
from gangline.scheduler.status.writer import StatusWriter
from gangline.scheduler.tasks import Task, Together

_RECENTLY_PLACED = 1000
_CHANGED_BATCH = 4000  # jobs
_LIMITS = Limits()


def _action_of(decision: Decision) -> str:
    """This names the action that settled a turn. A refusal counts as `allocate`."""
    job = decision.job
    if decision.victims or decision.notices:
        return "preempt" if decision.victims and decision.purpose is Purpose.PREEMPT else ""
    if decision.placed:
        return "backfill" if decision.backfilled_until else "allocate"
    if job.group and not (job.admitted and job.pods):
        return "enqueue"
    return "reserve" if job.reservation else "allocate"


class Core(Context):
    """The core asks the engine for decisions, and starts the tasks that carry them out."""

    def __init__(
        self, sources: Iterable[Source], policy: Policy, log: Log, limits: Limits = _LIMITS
    ) -> None:
        super().__init__(Engine(policy, limits=limits), sources, log)
        self._notices = Notices(self)
        self.recent = Recent()
        self._evictor = Evictor(self, self._notices, self.recent)
        self._hold_records = HoldRecords(self)
        self._gang_timeout = GangTimeout(self)
        self._status_writer = StatusWriter(self)
        self.binder = Binder(self, self._status_writer.pod_changed, self.recent)
        self._provisioner = Provisioner(self)
        self._usage_writer = UsageWriter(self)
        self._exclusions = ExclusionWriter(self)
        self._leading = False
        # For metrics: the jobs that were last placed, with when, and the last step's outcome.
        self.placed_at: deque[tuple[str, float]] = deque(maxlen=_RECENTLY_PLACED)
        self.last_action, self.last_victims = "", 0
        self.runner: Runner | None = None  # set before the first list, to run controllers

    @property
    def kinds(self) -> list[Kind]:
        """What the caller must list and watch."""
        return list(
            dict.fromkeys((*self.store.caches, *(self.runner.kinds if self.runner else ())))
        )

    def selector(self, kind: Kind) -> str:
        """The caller need only watch the objects that match this label selector."""
        shared = self.runner is not None and kind in self.runner.kinds
        return "" if shared else self.store.caches[kind].source.selector

    def missing(self) -> list[Kind]:
        """The kinds whose first list has not been applied. Nothing is decided until none is."""
        missing = {*self.store.missing(), *(self.runner.unloaded if self.runner else ())}
        return [kind for kind in self.kinds if kind in missing]

    def receive(self, kind: Kind, change: Change, body: Raw | bytes) -> bool:
        """This returns whether the change is news, and not the echo of a write of ours.

        After an exception from this the ledger is not to be trusted, and the caller stops.
        """
        news = kind not in self.store.caches or self.store.receive(kind, change, body)
        if self.runner:
            try:
                self.runner.receive(kind, change, body)
            except Exception as error:
                self.failed(error)
        return news

    def step(self, now: float) -> bool:
        """Decide about one job. Only the leader calls this. Returns whether there was one."""
        if not self._leading:
            if self.missing():
                return False
            self._lead()
            self.engine.take_over(now)
            self.tasks.expect_burst(now)
        self.last_action = ""
        self.tasks.advance(now)
        if self.runner:
            self.runner.step(now)
        try:
            self.store.resolver.settle(now)
            if decision := self.engine.decide(now):
                self._carry_out(decision, now)
            self._usage_writer.step(now)
        except Exception as error:
            self.failed(error)
            return True
        self._exclusions.step()
        changed = list(islice(self.engine.changed, _CHANGED_BATCH))
        for job in changed:
            del self.engine.changed[job]
            self.store.resolver.job_changed(job)
            self._status_writer.job_changed(job)
            self._gang_timeout.note(job)
        self._hold_records.kick()
        if changed:
            self._provisioner.kick()
        self.tasks.deciding = decision is not None
        return decision is not None or bool(self.engine.changed) or self.store.resolver.unsettled

    def next_alarm(self) -> float:
        alarm = min(self.tasks.next_alarm(), self.engine.next_alarm())
        alarm = min(alarm, self.store.resolver.next_alarm(), self._usage_writer.next_alarm())
        return min(alarm, self.runner.next_alarm()) if self.runner else alarm

    def _carry_out(self, decision: Decision, now: float) -> None:
        self.counts["decisions"] += not decision.waits
        self.last_action = "" if decision.waits else _action_of(decision)
        if self.last_action == "preempt":
            self.last_victims = len(decision.victims)
        if decision.placed:
            self.placed_at.append((decision.job.key, now))
            self.binder.start(decision)
        if decision.victims:
            self._make_room(decision)
        for info in decision.ungated:
            self.tasks.start(gates.lift(self, info), Lane.OBJECT)
        if decision.notices:
            notices = [(info, *notice) for info, notice in decision.notices.items()]
            self.tasks.start(self._notices.give(notices), Lane.OBJECT)
        self._notices.withdraw(decision.withdrawn)
        if decision.refusal:
            self.binder.refused(decision.job)

    def _make_room(self, decision: Decision) -> None:
        """A job whose pods could not be bound before must not evict again and again for nothing."""

        def after_a_dry_run() -> Task[None]:
            held = self.ledger.nominations.get(decision.job, ())
            nominated = [info for info in held if not info.pod.placeholder]
            results = yield Together([self.binder.dry_run(info) for info in nominated])
            if all(result is True for result in results):  # one that raised gives its exception
                self._evictor.start(decision)
            else:
                for victim in decision.victims:
                    self.engine.reprieve(victim, 0.0)

        for_its_sake = decision.job is not next(iter(decision.victims)).job
        if for_its_sake and any(info.failures for info in decision.job.pods.values()):
            self.tasks.start(after_a_dry_run(), Lane.BIND)
        else:
            self._evictor.start(decision)

    def _lead(self) -> None:
        self._leading = True
        OwnerLookup(self).begin()
        self.binder.lead()
        self._provisioner.lead()
        self._exclusions.lead()
        WindowWarnings(self).lead()
        self._notices.lead()
        self.watchers.append(self._status_writer.object_changed)
        for kind in (kinds.QUEUE, kinds.HYPERNODE):
            self._status_writer.object_changed(kind, "")

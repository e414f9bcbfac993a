"""The whole scheduler as a pure machine: changes and replies in, requests out.

The caller feeds `receive`, calls `step` while it returns True, sends what `tasks.take()` gives,
and comes back by `next_alarm()`.
"""

from collections import deque
from collections.abc import Iterable

from msgspec import Raw, Struct

from gangline.engine.actions.attempt import Outcome
from gangline.engine.actions.replacement import Vacancies
from gangline.engine.engine import Engine
from gangline.formats import kinds
from gangline.formats.sources import Source
from gangline.model.api import Change, Kind, Lane
from gangline.model.policy import Policy
from gangline.scheduler.binding.binder import Binder
from gangline.scheduler.context import Context, Log
from gangline.scheduler.eviction import Evictor
from gangline.scheduler.gang_timeout import Repairer
from gangline.scheduler.reconcile.runner import Runner
from gangline.scheduler.status.writer import Reporter
from gangline.scheduler.tasks import Task, Together

_RECENT = 100


class Decision(Struct, gc=False):
    at: float
    job: str
    pods: int  # placed, or else evicted
    node: str  # of the first
    victims: str  # some of the jobs that lose pods


class Core(Context):
    def __init__(self, sources: Iterable[Source], policy: Policy, log: Log) -> None:
        super().__init__(Engine(policy), sources, log)
        self.binder = Binder(self)
        self._evictor = Evictor(self)
        self._repairer = Repairer(self)
        self._reporter = Reporter(self)
        self._vacancies = Vacancies(self.engine)
        self._leading = False
        self.recent: deque[Decision] = deque(maxlen=_RECENT)
        self.runner: Runner | None = None  # set before the first list, to run controllers

    @property
    def kinds(self) -> list[Kind]:
        """What the caller must list and watch."""
        return list(
            dict.fromkeys((*self.store.shelves, *(self.runner.kinds if self.runner else ())))
        )

    def missing(self) -> list[Kind]:
        """The kinds whose first list has not been applied. Nothing is decided until none is."""
        missing = {*self.store.missing(), *(self.runner.unloaded if self.runner else ())}
        return [kind for kind in self.kinds if kind in missing]

    def receive(self, kind: Kind, change: Change, body: Raw | bytes) -> None:
        """After an exception from this the ledger is not to be trusted, and the caller stops."""
        if kind in self.store.shelves:
            self.store.receive(kind, change, body)
        if self.runner:
            try:
                self.runner.receive(kind, change, body)
            except Exception as error:
                self.failed(error)

    def step(self, now: float) -> bool:
        """Decide about one job. Only the leader calls this. Returns whether there was one."""
        if not self._leading:
            if self.missing():
                return False
            self._lead()
        self.tasks.advance(now)
        if self.runner:
            self.runner.step(now)
        try:
            self._vacancies.review(now)
            if outcome := self.engine.decide(now):
                self._carry_out(outcome, now)
        except Exception as error:
            self.failed(error)
            return True
        changed = list(self.engine.changed)
        self.engine.changed.clear()
        for job in changed:
            self._reporter.job_changed(job)
            self._repairer.note(job)
        return outcome is not None

    def next_alarm(self) -> float:
        alarm = min(self.tasks.next_alarm(), self.engine.next_alarm(), self._vacancies.next_alarm())
        return min(alarm, self.runner.next_alarm()) if self.runner else alarm

    def _carry_out(self, outcome: Outcome, now: float) -> None:
        self.counts["decisions"] += 1
        if outcome.placed or outcome.victims:
            self._remember(outcome, now)
        if outcome.placed:
            self.binder.start(outcome)
        if outcome.victims:
            self._vacancies.evicting_for(outcome.job)
            self._make_room(outcome)
        if outcome.refusal:
            self.binder.refused(outcome.job)

    def _make_room(self, outcome: Outcome) -> None:
        """A job whose pods could not be bound before must not evict again and again for nothing."""

        def after_a_rehearsal() -> Task[None]:
            promised = self.ledger.promises.get(outcome.job, ())
            results = yield Together([self.binder.rehearse(entry) for entry in promised])
            if all(result is True for result in results):  # one that raised gives its exception
                self._evictor.start(outcome)
            else:
                for victim in outcome.victims:
                    self.engine.spare(victim, 0.0)

        if any(entry.failures for entry in outcome.job.entries.values()):
            self.tasks.start(after_a_rehearsal(), Lane.BIND)
        else:
            self._evictor.start(outcome)

    def _remember(self, outcome: Outcome, now: float) -> None:
        pods = outcome.placed or list(outcome.victims)
        victims = sorted({entry.job.name for entry in outcome.victims})
        named = ", ".join(victims[:3]) + " and others" * (len(victims) > 3)
        node = self.ledger.node_of(pods[0])
        self.recent.append(Decision(now, outcome.job.name, len(pods), node, named))

    def _lead(self) -> None:
        self._leading = True
        self.store.on_pod_end = self._vacancies.note
        self.watchers.append(self._reporter.object_changed)
        for kind in (kinds.QUEUE, kinds.HYPERNODE):
            self._reporter.object_changed(kind, "")

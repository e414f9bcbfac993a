"""Decides beside another scheduler, and only says where it would have done otherwise.

Each round decides about every waiting job, and then takes all of it back.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum

from msgspec import Struct

from gangline.engine import Decision, Job, PodInfo, accelerators_in, counted, is_partial, lack
from gangline.formats.group_apis import api_of
from gangline.formats.sources import Source
from gangline.model.groups import Group
from gangline.model.policy import Policy
from gangline.model.wording import count
from gangline.scheduler.context import Log
from gangline.scheduler.core import Core
from gangline.scheduler.overview.names import charge_of
from gangline.scheduler.overview.nodes import stranded_gpus
from gangline.scheduler.overview.slices import finish
from gangline.scheduler.shadow_summary import Seen, Summary
from gangline.scheduler.tasks import Tasks

# The other scheduler gets this long to do the same, before we say that it has not.
GRACE_SECONDS = 10.0
_PAUSE_SECONDS = 2.0
_PAUSE_PER_SECOND_WORKED = 10


class Difference(StrEnum):
    WOULD_START = "would_start"
    WOULD_ADMIT = "would_admit"
    WOULD_PREEMPT = "would_preempt"
    PARTIAL = "partial"


class Finding(Struct, frozen=True, gc=False):
    difference: Difference
    job: str
    gpus: float
    text: str


class Shadow(Core):
    """A shadow decides as the core does, but reports findings and writes nothing."""

    def __init__(self, sources: Iterable[Source], policy: Policy, log: Log) -> None:
        super().__init__(sources, policy, log)
        # Without a leader's first tasks, or the incumbent would be reported as a second allocator.
        self.tasks = Tasks(self.failed)
        self.findings: list[Finding] = []  # those that have outlasted the grace
        self.stranded = 0.0  # GPUs that are free on nodes with too little else for any GPU pod
        self.summary = Summary()
        self._since: dict[tuple[Difference, str], float] = {}
        self._decisions: list[Decision] = []
        self._began: float | None = None
        self._next_round = 0.0

    def event(self, *_: object, **__: object) -> None:
        """An Event is a write."""

    def next_alarm(self) -> float:
        return self._next_round if self._began is None else self.engine.next_alarm()

    def step(self, now: float) -> bool:
        for job in self.engine.changed:
            self.store.resolver.job_changed(job)
        self.engine.changed.clear()
        if self.missing() or now < self._next_round:
            return False
        self.store.resolver.settle(now)
        if self._began is None:
            self._began = now
            self.engine.reconsider()
        try:
            decision = self.engine.decide(now)
        except Exception as error:
            self.failed(error)
            return True
        if decision is None and self.engine.searching:
            return False
        if decision is None:
            pause = max(_PAUSE_SECONDS, _PAUSE_PER_SECOND_WORKED * (now - self._began))
            self._began, self._next_round = None, now + pause
            self._end_round(now)
            return False
        self.counts["decisions"] += not decision.waits
        if decision.placed or decision.victims:
            self._decisions.append(decision)
        return True

    def _end_round(self, now: float) -> None:
        findings = list(self._decided())
        self.engine.discard_decisions(self._decisions)
        self._decisions = []
        findings += self._take_back_admissions()
        findings += self._partial_gangs()
        before = {(each.difference, each.job) for each in self.findings}
        found = {(each.difference, each.job): each for each in findings}
        self._since = {key: self._since.get(key, now) for key in found}
        lasting = [key for key in found if now - self._since[key] >= GRACE_SECONDS]
        self.findings = [found[key] for key in lasting]
        for each in (found[key] for key in lasting if key not in before):
            fields = {"job": each.job, "gpus": each.gpus, "detail": each.text}
            self.log.info("shadow", finding=each.difference.value, **fields)
        if (stranded := finish(stranded_gpus(self.engine))) != self.stranded:
            self.stranded = stranded
            self.log.info("shadow", finding="stranded", gpus=stranded)
        seen = (Seen(k[0], found[k].gpus, now - self._since[k], k not in before) for k in lasting)
        self.summary.add(now, seen, stranded)

    def _decided(self) -> Iterator[Finding]:
        placed: dict[Job, list[PodInfo]] = {}
        evicted: dict[Job, list[PodInfo]] = {}
        for decision in self._decisions:
            taken = placed if decision.placed else evicted
            taken.setdefault(decision.job, []).extend(decision.placed or decision.victims)
        for job, infos in placed.items():
            if unbound := [info for info in infos if info.booking and not info.pod.node]:
                nodes = sorted({self.ledger.node_of(info) for info in unbound})
                where = nodes[0] if len(nodes) == 1 else count(len(nodes), "node")
                text = f"{count(len(unbound), 'pod')} could start now, on {where}"
                yield Finding(
                    Difference.WOULD_START, job.name, _gpus(self.ledger.policy, unbound), text
                )
        for job, victims in evicted.items():
            names = ", ".join(sorted({victim.job.name for victim in victims})[:5])
            text = f"it could start by evicting {count(len(victims), 'pod')} of {names}"
            yield Finding(
                Difference.WOULD_PREEMPT, job.name, _gpus(self.ledger.policy, job.waiting()), text
            )

    def _take_back_admissions(self) -> list[Finding]:
        """An operator creates no pods until its group is admitted, so only this shows its wait."""
        findings = []
        for key, group in list(self.ledger.all(Group).items()):
            job = self.ledger.jobs[key]
            if job.admitted != group.admitted and not job.placed:
                podless = not (job.pods or key in self.ledger.foreign)
                if job.admitted and podless and not group.derived and api_of(key).admits:
                    text = f"queue {job.queue} could admit it now, so that its pods are created"
                    gpus = accelerators_in(self.ledger.policy, group.min_resources)
                    findings.append(Finding(Difference.WOULD_ADMIT, job.name, gpus, text))
                self.engine.remove(Group, key)
                self.engine.put(group, key)
        return findings

    def _partial_gangs(self) -> Iterator[Finding]:
        for job in map(self.ledger.jobs.__getitem__, self.ledger.all(Group)):
            if is_partial(job):
                held = [info for info in job.pods.values() if info.placed]
                text = f"it holds room, but needs {lack(job, counted(job))}"
                yield Finding(Difference.PARTIAL, job.name, _gpus(self.ledger.policy, held), text)


def _gpus(policy: Policy, infos: list[PodInfo]) -> float:
    return round(sum(accelerators_in(policy, charge_of(info)) for info in infos), 3)

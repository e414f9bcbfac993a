"""Says why a gang waits in an Event on its workload, which has no status of ours to say it in."""

from gangline.engine import Job, LedgerView, PodInfo, lack_now
from gangline.formats import keys, kinds
from gangline.formats.group_apis import subject_of
from gangline.model.containers import Cache
from gangline.model.wording import count
from gangline.scheduler.context import Context
from gangline.scheduler.messages import describe
from gangline.scheduler.tasks import Task
from gangline.scheduler.workloads import fragile

_REMEMBERED = 20_000  # gangs
_PLACED = "placed"  # among the reasons that a gang has been told


class OwnerEvents:
    def __init__(self, context: Context) -> None:
        self._context, self._said = context, Cache(_REMEMBERED)
        self._warned = Cache(_REMEMBERED)  # by a workload's UID

    def sync(self, job: Job) -> Task[bool]:
        """Only a new reason is worth an Event."""
        yield from ()
        refusal = self._context.engine.refusal(job)
        if refusal and job.group and (subject := subject_of(job.group)) and lack_now(job):
            said: set[str] = self._said.fetch(job.key, set)
            if refusal.reason not in said:
                said.add(refusal.reason)
                text = f"{refusal.reason}: {describe(refusal, job)}"
                text = text if subject.key == job.name else f"{job.name}: {text}"
                self._context.event(*subject, "Unschedulable", text, True)
        return True

    def warn_of_start(self, job: Job) -> None:
        """This says once, of a job that has been placed, which of its wishes were not heeded."""
        self._warn_of_eviction(job)
        self._warn_of_spares(job)
        group = job.group
        if not (group and (group.topology or group.subgroups or group.expected)):
            return
        said: set[str] = self._said.fetch(job.key, set)
        if _PLACED not in said and (subject := subject_of(group)):
            said.add(_PLACED)
            if text := self._context.engine.tree.unmet_preference(group):
                self._context.event(*subject, "UnknownTier", text, True)
            if any(each.has_claims for each in group.expected):
                text = "its later pods have resourceClaims, for which no devices are held"
                self._context.event(*subject, "DevicesNotHeld", text, True)

    def _warn_of_eviction(self, job: Job) -> None:
        """A new leader is silent about the pods that its predecessor placed."""
        context, workloads = self._context, self._context.store.resolver.workloads
        real = (info for info in job.pods.values() if not info.pod.placeholder)
        if not (workloads and (info := next(real, None)) and info.since):
            return
        found = fragile.fragility(info, workloads)
        if found is None or found.subject.uid in self._warned:
            return
        if fragile.can_be_evicted(info, context.engine):
            self._warned.fetch(found.subject.uid, lambda: True)
            context.event(*found.subject, "EvictionWouldFail", found.warning, True)

    def _warn_of_spares(self, job: Job) -> None:
        info = next(iter(job.pods.values()))
        if info.options.spare_nodes and (text := unheeded_spares(self._context.ledger, info)):
            said: set[str] = self._said.fetch(job.key, set)
            if text not in said:
                said.add(text)
                subject = job.group and subject_of(job.group)
                about = subject or (kinds.POD, info.pod.key, info.pod.uid)
                self._context.event(*about, "SparesNotAllowed", text, True)


def unheeded_spares(ledger: LedgerView, info: PodInfo) -> str:
    asked, job = info.options.spare_nodes or 0, info.job
    most = ledger.rules(job.queue).max_spare_nodes
    if not asked or (job.grouped and asked <= most):
        return ""
    why = f"queue {job.queue} allows {most}" if job.grouped else "only a gang can have any"
    return f"{keys.SPARE_NODES} asks for {count(asked, 'node')}, but {why}"

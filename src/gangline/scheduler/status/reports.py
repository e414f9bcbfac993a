"""What each object's status should say, worked out from the ledger."""

import math
import re
from collections import Counter

from gangline.engine.engine import Engine
from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Entry, Job, State
from gangline.formats import coscheduling, pods, volcano, wire
from gangline.model.pods import Phase
from gangline.model.quantity import CPU, MEMORY, spell
from gangline.model.reasons import Reason, Refusal

READY = "tasks in gang are ready to be scheduled"

# An autoscaler adds nodes for a pod that is Unschedulable. No new node would help these.
_NOT_FOR_LACK_OF_NODES = (
    Reason.INVALID,
    Reason.UNSUPPORTED,
    Reason.GROUP_MISSING,
    Reason.GANG_INCOMPLETE,
    Reason.CLAIM_NOT_READY,
    Reason.CLASS_MISSING,
    Reason.QUEUE_MISSING,
    Reason.QUEUE_BROKEN,
    Reason.QUEUE_CLOSED,
    Reason.QUEUE_QUOTA,
    Reason.QUEUE_ORDER,
    Reason.NAMESPACE_QUOTA,
)


def describe(refusal: Refusal, job: Job) -> str:
    """The message as this job should read it, with the start that a reservation expects."""
    message, sample = refusal.message, refusal.sample
    if sample and sample.job != job.key:  # alike jobs share a verdict, which names one's pod
        alike = (e.pod.name for e in job.entries.values() if e.pod.shape is sample.shape)
        own, named = next(alike, sample.name), re.escape(sample.name)
        message = re.sub(rf"\b(for|like|pod) {named}(?![\w.-])", lambda m: f"{m[1]} {own}", message)
    if job.reservation and job.reservation.start < math.inf:
        return f"{message}; expected to start by {wire.timestamp(job.reservation.start)}"
    return message


def pod_report(engine: Engine, entry: Entry) -> pods.Shown | None:
    refusal = engine.refusal(entry)
    if refusal is None or not entry.waiting or entry.pod.gates:
        return None
    reason = "Unschedulable"
    if refusal.reason in (Reason.BIND_FAILED, Reason.INTERNAL_ERROR):
        reason = "SchedulerError"
    elif refusal.reason in _NOT_FOR_LACK_OF_NODES:
        reason = refusal.reason.value
    nominated = "" if entry.job.reservation else engine.ledger.node_of(entry)
    return pods.Shown(reason, f"{refusal.reason}: {describe(refusal, entry.job)}", nominated)


def _phases(job: Job) -> tuple[int, int, int]:
    """How many pods are running, have succeeded and have failed."""
    phases = Counter(
        pod.phase for e in job.entries.values() if (pod := e.pod).finished or not pod.terminating
    )
    return phases[Phase.RUNNING], phases[Phase.SUCCEEDED], phases[Phase.FAILED]


def volcano_report(engine: Engine, job: Job, place: int | None) -> volcano.GroupShown:
    running, succeeded, failed = _phases(job)
    bound = [entry.pod for entry in job.entries.values() if entry.pod.node]
    over = len(bound) >= job.minimum and all(pod.finished for pod in bound) and not job.waiting()
    lacking = "" if over else lack(job, counted(job))
    leaving = any(e.booking and e.booking.state is State.RELEASING for e in job.entries.values())
    refusal = engine.refusal(job)
    conditions: tuple[tuple[str, str], ...] = ()
    if not lacking:
        conditions = (("Scheduled", READY),)
    elif refusal:
        text = f"{refusal.reason}: {describe(refusal, job)}"
        if place is not None:
            text += f"; it is {'about ' * (place > 10)}number {place} in queue {job.queue}"
        conditions = (("Unschedulable", text),)
    elif job.placed and not (leaving or job.waiting()):
        conditions = (("Unschedulable", f"{Reason.GANG_INCOMPLETE}: the gang needs {lacking}"),)
    if over:
        phase = "Completed"
    elif running and job.placed and conditions and lacking:
        phase = "Unknown"
    elif len(bound) >= job.minimum:
        phase = "Running"
    else:
        phase = "Inqueue" if job.admitted else "Pending"
    if job.group and job.group.problem:  # its minimum is not known, so it cannot be called whole
        text = f"{Reason.INVALID}: PodGroup {job.name}: {job.group.problem}"
        conditions = (("Unschedulable", text),)
    return volcano.GroupShown(phase, running, succeeded, failed, conditions)


def coscheduling_report(job: Job, shown: coscheduling.Shown | None) -> coscheduling.Shown:
    if shown and shown.phase in ("Finished", "Failed"):
        return shown
    running, succeeded, failed = _phases(job)
    minimum = job.minimum
    if len(job.entries) < minimum:
        phase = "Pending"
    elif succeeded >= minimum:
        phase = "Finished"
    elif failed and failed + running + succeeded >= minimum:
        phase = "Failed"
    else:
        phase = "Running" if running + succeeded >= minimum else "Scheduling"
    return coscheduling.Shown(phase, running, succeeded, failed)


def domain_report(engine: Engine, job: Job) -> str:
    """The tightest network domain that holds all of a topology job's placed pods."""
    rows = {entry.booking.row for entry in job.entries.values() if entry.booking and entry.placed}
    if not (rows and job.group and (job.group.topology or job.group.subgroups)):
        return ""
    root = engine.view.tree.root
    return next((domain.name for domain in root.around(rows, root.tier)), "")


def queue_report(engine: Engine, name: str) -> dict[str, str]:
    allocated = {CPU: 0, MEMORY: 0} | engine.view.queues.allocated(name)
    return {
        resource: spell(CPU, n) if resource == CPU or n % 1000 else spell(resource, n // 1000)
        for resource, n in allocated.items()
    }


def places(engine: Engine) -> dict[Job, int]:
    """Each waiting gang's place in its queue. Past 10 it is rounded, or every start would
    rewrite every waiting group.
    """
    lines: dict[str, list[Job]] = {}
    for job in sorted(engine.agenda.places, key=lambda job: engine.agenda.places[job][1]):
        if not job.placed:
            lines.setdefault(job.queue, []).append(job)
    return {
        job: round(place, 1 - len(str(place)))
        for line in lines.values()
        for place, job in enumerate(line, 1)
    }

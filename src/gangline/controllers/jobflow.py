"""The reconcilers of Volcano's JobFlow and JobTemplate.

A flow goes by its status and not by its Jobs, so a step that has completed stays so when its Job
is deleted, as by a TTL.
"""

from gangline.controllers import parts
from gangline.controllers.cache import View
from gangline.controllers.writes import Create, Delete, Note, Outcome, Patch, Write, difference
from gangline.formats import jobflow, kinds, volcano_job, wire
from gangline.formats.jobflow import BY_FLOW, BY_TEMPLATE, Flow, FlowObject
from gangline.formats.volcano_job import REFUSED, VolcanoJob
from gangline.model.api import Json, Kind
from gangline.model.errors import InvalidError

COUNTERS = {
    "Succeed": "volcano_jobflow_succeed_phase_count",
    "Failed": "volcano_jobflow_failed_phase_count",
}
_LISTS = {
    "Pending": "pendingJobs",
    "Running": "runningJobs",
    "Failed": "failedJobs",
    "Completed": "completedJobs",
    "Terminated": "terminatedJobs",
}
_UNLISTED = ("Completing", "Terminating")
_ENDED = ("Completed", "Failed", "Terminated")
_LONGEST_HISTORY = 20  # phases of one Job, which an eviction can repeat without limit
_LONGEST_LABEL = 63


def reconcile(stored: FlowObject, view: View, now: float) -> Outcome:
    meta, before = stored.metadata, _phase(stored.status)
    if meta.deletion_timestamp or before == "Terminating":
        return Outcome()
    try:
        flow = jobflow.read(stored)
    except InvalidError as error:
        return Outcome([Note(REFUSED, str(error), warning=True)])
    jobs = view.owned(kinds.VOLCANO_JOB, meta, VolcanoJob)
    if before == "Succeed":
        left = (job.metadata for job in jobs.values() if not job.metadata.deletion_timestamp)
        return Outcome([Delete(kinds.VOLCANO_JOB, job) for job in left if flow.deletes_jobs])
    status = _status(flow, stored.status, jobs, now)
    writes, phase = _set_status(kinds.JOB_FLOW, stored, status), _phase(status)
    if not before:
        writes += [Note("UnusedField", text, warning=True) for text in flow.warnings]
    if phase in COUNTERS:
        counter = f"{COUNTERS[phase]}/{meta.namespace}"
        ended = Note(phase, f"the JobFlow is {phase}", phase == "Failed", counter)
        return Outcome([*writes, ended] if phase != before else writes)
    completed, changed = set(status.get("completedJobs", ())), bool(writes)
    for step, targets in flow.steps.items():
        name = flow.job_name(step)
        if name in jobs or name in completed or not completed >= {*map(flow.job_name, targets)}:
            continue
        try:
            writes += [job_for(flow, step, view), Note("Created", f"Created job {name}")]
        except InvalidError as error:
            writes += [Note("FailedCreate", f"{name} waits: {error}", warning=True)] * changed
    return Outcome(writes)


def job_for(flow: Flow, step: str, view: View) -> Create:
    """Raises InvalidError if the step's template is missing or invalid."""
    namespace, name = flow.meta.namespace, flow.job_name(step)
    template = view.get(kinds.JOB_TEMPLATE, f"{namespace}/{step}", FlowObject)
    if template is None:
        raise InvalidError("", f"there is no JobTemplate {step}")
    volcano_job.check_template(name, template.spec, f"JobTemplate {step}: ")
    marks = {BY_FLOW: f"{namespace}.{flow.meta.name}", BY_TEMPLATE: f"{namespace}.{step}"}
    labels = {key: value for key, value in marks.items() if len(value) <= _LONGEST_LABEL}
    body = parts.child(
        kinds.VOLCANO_JOB, name, kinds.JOB_FLOW, flow.meta, labels=labels, annotations=marks
    )
    return Create(kinds.VOLCANO_JOB, body | {"spec": template.spec})


def reconcile_template(template: FlowObject, view: View, _: float) -> Outcome:
    meta = template.metadata
    jobs = view.find(kinds.VOLCANO_JOB, "template", f"{meta.namespace}.{meta.name}", VolcanoJob)
    names = [job.metadata.name for job in jobs if job.metadata.namespace == meta.namespace]
    status = {"jobDependsOnList": names} if names else {}
    return Outcome(_set_status(kinds.JOB_TEMPLATE, template, status))


def _phase(status: Json) -> str:
    return str((status.get("state") or {}).get("phase", ""))


def _set_status(kind: Kind, stored: FlowObject, status: Json) -> list[Write]:
    patch = difference(stored.status, status)
    return (
        [Patch(kind, stored.metadata, {"status": patch}, "status", guarded=True)] if patch else []
    )


def _status(flow: Flow, old: Json, jobs: dict[str, VolcanoJob], now: float) -> Json:
    earlier = {entry.get("name", ""): entry for entry in old.get("jobStatusList") or ()}
    entries = {name: entry for name, entry in earlier.items() if entry.get("state") in _ENDED}
    conditions = {n: each for n, each in (old.get("conditions") or {}).items() if n in entries}
    for name, job in jobs.items():
        entries[name] = _entry(job, earlier.get(name, {}), now)
        conditions[name] = _set(
            phase=job.status.state.phase,
            createTime=entries[name]["startTimestamp"],
            runningDuration=job.status.running_duration,
            taskStatusCount={
                t: {"phase": c.phase} for t, c in job.status.task_status_count.items()
            },
        )
    lists: dict[str, list[str]] = {}
    for name in sorted(entries):
        if (state := entries[name].get("state", "")) not in _UNLISTED:
            lists.setdefault(_LISTS.get(state, "unKnowJobs"), []).append(name)
    completed = set(lists.get("completedJobs", ()))
    if _phase(old) == "Failed" or lists.keys() & {"failedJobs", "terminatedJobs"}:
        phase = "Failed"
    elif flow.steps and completed >= {*map(flow.job_name, flow.steps)}:
        phase = "Succeed"
    else:
        begun = _phase(old) == "Running" or completed or "runningJobs" in lists
        phase = "Running" if begun else "Pending"
    listed = [entries[name] for name in sorted(entries)]
    return _set(**lists, jobStatusList=listed, conditions=conditions, state={"phase": phase})


def _entry(job: VolcanoJob, old: Json, now: float) -> Json:
    state, stamp = job.status.state, wire.timestamp(now)
    history = list(old.get("runningHistories") or ())
    if state.phase and not (history and history[-1].get("state") == state.phase):
        closed = [each | {"endTimestamp": stamp} for each in history[-1:]]
        history = [*history[:-1], *closed, {"startTimestamp": stamp, "state": state.phase}]
    return _set(
        name=job.metadata.name,
        state=state.phase,
        startTimestamp=wire.timestamp(wire.seconds(job.metadata.creation_timestamp)),
        endTimestamp=state.last_transition_time if state.phase in _ENDED else "",
        restartCount=job.status.retry_count,
        runningHistories=history[-_LONGEST_HISTORY:],
    )


def _set(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}

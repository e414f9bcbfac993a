"""The reconciler of Volcano's CronJob. A Job's name holds its time, so none is made twice."""

from datetime import datetime

from gangline.controllers import parts
from gangline.controllers.cache import View
from gangline.controllers.writes import Create, Delete, Note, Outcome, Patch, Write, set_status
from gangline.formats import kinds, volcano_cron_job, wire
from gangline.formats.templates import whole_number
from gangline.formats.volcano_cron_job import CronJob, CronJobObject, Status
from gangline.formats.volcano_job import REFUSED, VolcanoJob
from gangline.model.errors import InvalidError

_KIND = kinds.VOLCANO_CRON_JOB
_SCHEDULED = "volcano.sh/cronjob-scheduled-timestamp"
_FAILED = ("Failed", "Terminated")
# The Event for a run that is held back is sent only by a pass this soon after its time.
_JUST_NOW_SECONDS = 2
_CLOCK_SKEW_SECONDS = 300


def reconcile(stored: CronJobObject, view: View, now: float) -> Outcome:
    meta = stored.metadata
    if meta.deletion_timestamp:
        return Outcome()
    try:
        cron = volcano_cron_job.read(stored)
    except InvalidError as error:
        return Outcome([Note(REFUSED, str(error), warning=True)])
    owned = view.owned(kinds.VOLCANO_JOB, meta, VolcanoJob).values()
    jobs = sorted(owned, key=lambda job: wire.seconds(job.metadata.creation_timestamp))
    kept = [job for job in jobs if not job.metadata.deletion_timestamp]
    active = [job for job in kept if job.status.state.phase not in ("Completed", *_FAILED)]
    status = _status(stored, jobs, active)
    # The status goes first, since it must remember the Jobs that are deleted next.
    writes = set_status(_KIND, meta, stored.status, status) + _trim_history(cron, kept)
    if cron.spec.suspend:
        return Outcome(writes)
    last = parts.seconds(status.last_schedule_time) or wire.seconds(meta.creation_timestamp)
    due, deadline = cron.schedule.due(last, now), cron.spec.starting_deadline_seconds
    if due is not None and (deadline is None or int(now) <= due + deadline):
        writes += _run(cron, due, active, now)
    return Outcome(writes, cron.schedule.next_after(last, now))


def _scheduled(cron_name: str, job: VolcanoJob) -> float:
    """A Job that was started by hand may end in any number, which must not put off the next run."""
    meta = job.metadata
    at = 60 * (whole_number(meta.name.removeprefix(f"{cron_name}-")) or 0)
    return at if at <= wire.seconds(meta.creation_timestamp) + _CLOCK_SKEW_SECONDS else 0


def _status(stored: CronJobObject, jobs: list[VolcanoJob], active: list[VolcanoJob]) -> Status:
    def latest(recorded: str, *times: float) -> str:
        newest = max(times, default=0)
        return wire.timestamp(newest) if newest > parts.seconds(recorded) else recorded

    old = stored.status
    completed = (job.status.state for job in jobs if job.status.state.phase == "Completed")
    return Status(
        tuple(
            kinds.VOLCANO_JOB.typed(namespace=meta.namespace, name=meta.name, uid=meta.uid)
            for meta in (job.metadata for job in active)
        ),
        latest(old.last_schedule_time, *(_scheduled(stored.metadata.name, job) for job in jobs)),
        latest(
            old.last_successful_time, *(parts.seconds(s.last_transition_time) for s in completed)
        ),
    )


def _trim_history(cron: CronJob, oldest_first: list[VolcanoJob]) -> list[Write]:
    writes: list[Write] = []
    for phases, limit in (
        (("Completed",), cron.spec.successful_jobs_history_limit),
        (_FAILED, cron.spec.failed_jobs_history_limit),
    ):
        ended = [job for job in oldest_first if job.status.state.phase in phases]
        writes += _delete(ended[: max(len(ended) - limit, 0)])
    return writes


def _delete(jobs: list[VolcanoJob]) -> list[Write]:
    notes = (Note("SuccessfulDelete", f"Deleted job {job.metadata.name}") for job in jobs)
    return [*(Delete(kinds.VOLCANO_JOB, job.metadata) for job in jobs), *notes]


def _run(cron: CronJob, due: float, active: list[VolcanoJob], now: float) -> list[Write]:
    name, policy = cron.job_name(due), cron.spec.concurrency_policy
    if active and policy == "Forbid":
        text = f"{name} is held back, since {active[0].metadata.name} has not ended"
        return [Note("ForbidConcurrent", text, True)] if now < due + _JUST_NOW_SECONDS else []
    ran = {"status": {"lastScheduleTime": wire.timestamp(due)}}
    return [
        *_delete(active if policy == "Replace" else []),
        job_for(cron, due),
        Note("SuccessfulCreate", f"Created job {name}"),
        Patch(_KIND, cron.meta, ran, "status"),
    ]


def job_for(cron: CronJob, due: float) -> Create:
    template, stamp = cron.spec.job_template, datetime.fromtimestamp(int(due), cron.schedule.zone)
    body = parts.child(
        kinds.VOLCANO_JOB,
        cron.job_name(due),
        _KIND,
        cron.meta,
        labels=template.metadata.labels,
        annotations=template.metadata.annotations
        | {_SCHEDULED: stamp.isoformat().replace("+00:00", "Z")},
    )
    return Create(kinds.VOLCANO_JOB, body | {"spec": template.spec})

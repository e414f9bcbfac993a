"""Volcano's CronJob (batch.volcano.sh/v1alpha1): its fields, defaults and rules."""

from typing import Literal

from msgspec import Struct

from gangline.formats import cron, volcano_job
from gangline.formats.templates import convert, require
from gangline.formats.wire import Meta, Object, Wire
from gangline.model.api import Json

_LONGEST_NAME = 52


class _TemplateMeta(Wire):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _JobTemplate(Wire):
    metadata: _TemplateMeta = _TemplateMeta()
    spec: Json = {}


class Spec(Wire):
    schedule: str
    job_template: _JobTemplate
    time_zone: str | None = None
    starting_deadline_seconds: int | None = None
    concurrency_policy: Literal["Allow", "Forbid", "Replace"] = "Allow"
    suspend: bool = False
    successful_jobs_history_limit: int = 3
    failed_jobs_history_limit: int = 1


class Status(Wire):
    active: tuple[Json, ...] = ()
    last_schedule_time: str = ""
    last_successful_time: str = ""


class CronJobObject(Object):
    """The spec stays plain JSON, so that one with a bad spec can still be told so."""

    spec: Json = {}
    status: Status = Status()


class CronJob(Struct, frozen=True):
    meta: Meta
    spec: Spec
    schedule: cron.Schedule

    def job_name(self, scheduled: float) -> str:
        return f"{self.meta.name}-{int(scheduled) // 60}"


def read(source: CronJobObject) -> CronJob:
    """Raises InvalidError."""
    meta, spec = source.metadata, convert(source.spec, Spec, "spec")
    problem = f"is longer than {_LONGEST_NAME} characters"
    require(len(meta.name) <= _LONGEST_NAME, "metadata.name", problem)
    for name, value in (
        ("startingDeadlineSeconds", spec.starting_deadline_seconds or 0),
        ("successfulJobsHistoryLimit", spec.successful_jobs_history_limit),
        ("failedJobsHistoryLimit", spec.failed_jobs_history_limit),
    ):
        require(value >= 0, f"spec.{name}", "is negative")
    schedule = cron.read(spec.schedule, spec.time_zone)
    # The minutes since 1970 have eight digits.
    volcano_job.check_template(f"{meta.name}-{10**7}", spec.job_template.spec, "spec.jobTemplate.")
    return CronJob(meta, spec, schedule)

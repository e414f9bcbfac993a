"""An MPIJob's status, as it follows from its launcher and workers."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from gangline.controllers.writes import Note
from gangline.formats import wire
from gangline.formats.controlled import BatchJob, Pod
from gangline.formats.mpijob import Condition, Job, Status
from gangline.model.api import Json

EVICTED = "MPIJobEvicted"
WORKER_ENDED = "MPIJobWorkerEnded"
COUNTERS = {
    "Created": "mpi_operator_jobs_created",
    "Succeeded": "mpi_operator_jobs_successful",
    "Failed": "mpi_operator_jobs_failed",
}


class Members(Struct, frozen=True):
    """What exists of a job. `workers` holds those that the spec wants and that are not going."""

    launcher: BatchJob | None
    launcher_pods: list[Pod]
    workers: list[Pod]
    evicted: list[Pod]  # by their nodes
    excused: int = 0  # launcher pods that our own evictions cost

    def launchers_in(self, phase: str) -> list[Pod]:
        return [p for p in self.launcher_pods if p.status.phase == phase and not p.terminating]


def evicted(job: Job, workers: list[Pod], status: Status) -> list[Pod]:
    """A pod has a reason of its own when its node, not its program, ended it.

    mpi-operator lets a job run on after that, whether it says Failed or only counts the pod.
    Such a job has outlived its loss, and taking it over must not stop it.
    """
    failed = [pod for pod in workers if pod.status.phase == "Failed"]
    counted = len(failed) <= status.replica_statuses.get("Worker", {}).get("failed", 0)
    elastic = job.minimum <= job.workers
    if status.holds("Failed") or (counted and status.holds("Running") and not elastic):
        return []
    return [pod for pod in failed if pod.status.reason not in ("", "DeadlineExceeded")]


class Report:
    """A report brings a status up to date, with an Event for each condition that changes."""

    def __init__(self, status: Status, now: float) -> None:
        self.status = status
        self.notes: list[Note] = []
        self.now = wire.timestamp(now)

    def set(self, type_: str, holds: bool, reason: str, message: str) -> None:
        old = self.status.condition(type_)
        if old and (old.status, old.reason) == (str(holds), reason):
            return
        since = old.last_transition_time if old and old.status == str(holds) else self.now
        self.drop(type_)
        new = Condition(type_, str(holds), reason, message, self.now, since)
        self.status = replace(self.status, conditions=(*self.status.conditions, new))
        if holds or type_ == "Suspended":
            warning = type_ in ("Failed", "Invalid", "Restarting")
            self.notes.append(Note(reason, message, warning, COUNTERS.get(type_, "")))

    def drop(self, type_: str) -> None:
        kept = tuple(each for each in self.status.conditions if each.type != type_)
        self.status = replace(self.status, conditions=kept)

    def end(self, *types: str) -> None:
        """Turn conditions to False where they stand."""
        conditions = tuple(
            replace(each, status="False") if each.type in types else each
            for each in self.status.conditions
        )
        self.status = replace(self.status, conditions=conditions)

    def refuse(self, problem: str) -> None:
        message = f"Found validation errors: {problem}"[:1024]
        old = self.status.condition("Invalid")
        if old is None or old.message != message:
            self.drop("Invalid")
            self.set("Invalid", True, "ValidationError", message)

    def finish(self, job: Job, type_: str, reason: str, message: str, at: str = "") -> None:
        self.end("Running", "Restarting", "Failed")
        self.set(type_, True, reason, message)
        if self.status.condition("Running") is None:
            self.set("Running", False, "MPIJobRunning", f"MPIJob {job.meta.key} has ended.")
        self.status = replace(self.status, completion_time=at or self.now)


def can_spare(job: Job, members: Members) -> bool:
    """Whether the gang keeps its minimum without the evicted workers."""
    return len(members.workers) - len(members.evicted) + 1 >= job.minimum


def update(report: Report, job: Job, members: Members) -> None:
    subject = f"MPIJob {job.meta.key}"
    report.set("Created", True, "MPIJobCreated", f"{subject} is created.")
    launcher = members.launcher
    if launcher and launcher.condition("Complete"):
        message, at = f"{subject} successfully completed.", launcher.status.completion_time
        report.finish(job, "Succeeded", "MPIJobSucceeded", message, at)
    elif launcher and (failure := launcher.condition("Failed")):
        reason, message = failure.reason or "MPIJobFailed", failure.message
        last = _last_failed(members.launcher_pods)
        if reason == "BackoffLimitExceeded" and last and last.status.reason:
            reason, message = f"{reason}/{last.status.reason}", f"{message}: {last.status.message}"
        if report.status.holds("Restarting"):
            reason, message = EVICTED, f"cannot restart after an eviction: {message or reason}"
        report.finish(job, "Failed", reason, message or f"{subject} has failed")
    elif job.spec.run_policy.suspend:
        report.end("Restarting")
        report.set("Suspended", True, "MPIJobSuspended", "MPIJob suspended")
        report.set("Running", False, "MPIJobSuspended", f"{subject} is suspended.")
    else:
        if report.status.holds("Suspended") or not report.status.start_time:
            report.status = replace(report.status, start_time=report.now)
        if report.status.holds("Suspended"):
            report.set("Suspended", False, "MPIJobResumed", "MPIJob resumed")
        _follow_pods(report, job, members)
    idle = bool(report.status.completion_time) or job.spec.run_policy.suspend
    report.status = replace(report.status, replica_statuses=_counts(members, idle))


def _follow_pods(report: Report, job: Job, members: Members) -> None:
    ended = [pod for pod in members.workers if pod.ended]
    if job.worker and members.evicted:
        message = f"{len(members.evicted)}/{job.workers} workers are evicted"
        if can_spare(job, members):
            return
        if job.restart_policy(job.worker) == "Never":
            report.finish(job, "Failed", EVICTED, message)
        else:
            report.end("Running")
            report.set("Restarting", True, EVICTED, message)
    elif ended and job.waits_for_workers and members.launchers_in("Pending"):
        message = f"{ended[0].metadata.name} has ended, so the launcher would wait for ever"
        report.finish(job, "Failed", WORKER_ENDED, message)
    elif members.launchers_in("Running") and _phases(members.workers)["Running"] == job.workers:
        report.end("Restarting")
        report.set("Running", True, "MPIJobRunning", f"MPIJob {job.meta.key} is running.")


def _last_failed(pods: list[Pod]) -> Pod | None:
    failed = (pod for pod in pods if pod.status.phase == "Failed")
    return max(failed, key=lambda pod: wire.seconds(pod.metadata.creation_timestamp), default=None)


def _phases(pods: list[Pod]) -> Counter[str]:
    return Counter(pod.status.phase for pod in pods)


def _counts(members: Members, idle: bool) -> dict[str, Json]:
    def nonzero(active: int, succeeded: int, failed: int) -> Json:
        counts = {"active": active, "succeeded": succeeded, "failed": failed}
        return {name: count for name, count in counts.items() if count}

    phases = _phases([] if idle else members.workers)
    counts = {"Worker": nonzero(phases["Running"], phases["Succeeded"], phases["Failed"])}
    if launcher := members.launcher:
        active = 0 if idle else len(members.launchers_in("Running"))
        succeeded = 1 if launcher.condition("Complete") else 0
        counts["Launcher"] = nonzero(
            active, succeeded, max(launcher.status.failed - members.excused, 0)
        )
    return counts

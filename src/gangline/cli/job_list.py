"""Joins the scheduler's rows with the Volcano Jobs and MPIJobs, which may have no pod or group."""

import msgspec
import typer

from gangline.cli import asking, job_client, overview
from gangline.cli.job_summary import summary
from gangline.cli.remote import Remote
from gangline.formats import kinds, wire
from gangline.formats.templates import require
from gangline.kube.client import ReplyError
from gangline.model.api import Json
from gangline.model.overview import VOLCANO_JOB, JobList, JobQuestion, JobRow, JobState, is_kind

_STATES = {
    "Pending": JobState.WAITING,
    "Completed": JobState.SUCCEEDED,
    "Terminated": JobState.FAILED,
    "Aborted": JobState.SUSPENDED,
    **dict.fromkeys(("Completing", "Terminating", "Aborting"), JobState.ENDING),
    **{state.value: state for state in JobState},
}


def rows(remote: Remote, wanted: JobQuestion, asker: str, scheduler: str) -> list[Json]:
    """Each has the fields of a JobRow, and those that the first release printed."""
    unasked = None
    try:
        listed = overview.jobs(remote.access, wanted, asker, scheduler)
    except asking.NoSchedulerError as error:
        listed, unasked = JobList(jobs=[], total=0), error
    try:
        stored = job_client.listed(remote, listed.tenant or wanted.namespace)
    except ReplyError as error:
        if unasked or error.reply.status != 403:
            raise unasked or error from None
        stored = []
    if isinstance(unasked, asking.NotTakenError) and not stored:
        raise unasked  # an empty list would say that nothing runs
    _warn(listed, wanted, unasked)
    objects = {_key(job): job for job in stored}
    found = []
    for row in listed.jobs:
        job = objects.pop((row.namespace, row.kind, row.name), None)
        found.append(_joined(row, summary(job) if job else _summary_of(row)))
    rest = [_from_object(key, job) for key, job in sorted(objects.items())]
    # Of a list that was filtered or cut short, the scheduler has left the live ones out.
    whole = listed.total == len(listed.jobs) and not (wanted.states or wanted.node or wanted.reason)
    found += [row for row in rest if _matches(row, wanted, whole)]
    found.sort(key=lambda row: (row["state"] != JobState.WAITING, row["queue"]))
    return [row for row in found if _is_named(row, wanted, scheduler)]


def as_in_vcctl(remote: Remote, wanted: JobQuestion, scheduler: str) -> list[Json]:
    """This asks no scheduler."""
    require(not (wanted.node or wanted.reason), "--output", "vcctl takes no --node or --reason")
    stored = sorted(job_client.listed(remote, wanted.namespace), key=lambda job: _key(job)[::2])
    found = (_from_object(_key(job), job) for job in stored)
    return [
        row | {"creation": row["creation"][:10]}
        for row in found
        if _matches(row, wanted, True) and _is_named(row, wanted, scheduler)
    ][: wanted.limit]


def _is_named(row: Json, wanted: JobQuestion, scheduler: str) -> bool:
    return wanted.text in row["name"] and scheduler in ("", row["scheduler"])


def _warn(listed: JobList, wanted: JobQuestion, unasked: Exception | None) -> None:
    notes = {
        f"{unasked}. So only Volcano Jobs and MPIJobs are listed": unasked,
        f"you may view only namespace {listed.tenant}": listed.tenant and not wanted.namespace,
        f"these are {len(listed.jobs)} of {listed.total} jobs; give a filter, or raise --limit": (
            listed.total > len(listed.jobs)
        ),
    }
    for note in filter(notes.get, notes):
        typer.echo(f"warning: {note}", err=True)


def _key(job: Json) -> tuple[str, str, str]:
    kind = VOLCANO_JOB if job_client.kind_of(job) == kinds.VOLCANO_JOB else job["kind"]
    return job["metadata"]["namespace"], kind, job["metadata"]["name"]


def _joined(row: JobRow, stated: Json) -> Json:
    ours: Json = msgspec.to_builtins(row)
    del ours["pods"]
    return stated | ours | {"message": stated["message"], "reasonMessage": row.message}


def _summary_of(row: JobRow) -> Json:
    """This has what a Volcano Job's summary has, as far as the scheduler knows it."""
    return {
        "creation": wire.timestamp(row.created),
        "replicas": row.running_pods + row.waiting_pods,
        "jobType": row.kind,
        "scheduler": "",
        "phase": "Pending" if row.state in (JobState.WAITING, JobState.STARTING) else row.state,
        "message": "",
        "min": row.minimum,
        "tasks": [],
        "pending": row.waiting_pods,
        "running": row.running_pods,
    } | dict.fromkeys(("succeeded", "failed", "unknown", "retryCount"), 0)


def _from_object(key: tuple[str, str, str], job: Json) -> Json:
    stated, (namespace, kind, name) = summary(job), key
    row = JobRow(
        namespace=namespace,
        kind=kind,
        name=name,
        state=_STATES.get(stated["phase"], JobState.WAITING),
        queue=stated["queue"],
        priority=0,
        created=wire.moment(stated["creation"], "metadata.creationTimestamp"),
        minimum=stated["min"],
        running_pods=stated["running"],
        waiting_pods=stated["pending"],
    )
    return _joined(row, stated)


def _matches(row: Json, wanted: JobQuestion, whole: bool) -> bool:
    live = row["state"] in (JobState.WAITING, JobState.RUNNING)
    return (
        (whole or not (live or wanted.node or wanted.reason))
        and (not wanted.states or row["state"] in wanted.states)
        and is_kind(row["kind"], wanted.kind)
        and wanted.queue in ("", row["queue"])
    )

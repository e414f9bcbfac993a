"""Volcano Jobs and MPIJobs as one kind of thing, for `gangline job`."""

from collections.abc import Callable, Iterable, Iterator

import typer

from gangline.cli.remote import FailedError, Remote, path
from gangline.cli.vcctl import table
from gangline.formats import kinds, mpijob, volcano_job, wire
from gangline.formats.documents import printable
from gangline.formats.templates import convert, require
from gangline.kube.client import ReplyError
from gangline.model import api
from gangline.model.api import Json, Kind
from gangline.model.errors import InvalidError
from gangline.offline import files

_KINDS = {"vcjob": kinds.VOLCANO_JOB, "mpijob": kinds.MPI_JOB}
# The first of these conditions that holds stands for an MPIJob's phase.
_MPI_PHASES = ("Succeeded", "Failed", "Invalid", "Suspended", "Restarting", "Running")
_ENDED = ("Completed", "Succeeded", "Failed", "Terminated")
_HEADLINES = (
    *("name", "namespace", "jobType", "creation", "queue", "scheduler"),
    *("phase", "message", "min", "retryCount"),
)


def kind_of(job: Json) -> Kind:
    """Raises InvalidError."""
    for kind in _KINDS.values():
        if (job.get("apiVersion"), job.get("kind")) == (kind.api_version, kind.name):
            return kind
    wanted = " or ".join(f"{kind.name} of {kind.api_version}" for kind in _KINDS.values())
    raise InvalidError("kind", f"must be {wanted}")


def from_file(filename: str) -> list[Json]:
    """Every job is checked before any is created. Raises InvalidError."""
    documents = files.read([filename])
    require(documents, printable(filename), "holds no job")
    for document in documents:
        with document.blamed():
            _check(document.body)
    return [document.body for document in documents]


def from_flags(
    name: str, image: str, replicas: int, requests: str, limits: str, spec: Json
) -> Json:
    """Raises InvalidError."""
    resources = {
        "requests": _amounts(requests, "--requests"),
        "limits": _amounts(limits, "--limits"),
    }
    container = {"name": name.replace(".", "-"), "image": image, "resources": resources}
    task = {
        "name": "default0",
        "replicas": replicas,
        "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
    }
    job = {
        "apiVersion": kinds.VOLCANO_JOB.api_version,
        "kind": kinds.VOLCANO_JOB.name,
        "metadata": {"name": name},
        "spec": {key: value for key, value in spec.items() if value} | {"tasks": [task]},
    }
    _check(job)
    return job


def _amounts(text: str, flag: str) -> dict[str, str]:
    amounts = {}
    for pair in filter(None, text.split(",")):
        name, _, amount = map(str.strip, pair.partition("="))
        require(name and amount, flag, f"{pair[:80]!r} is not like cpu=2")
        amounts[name] = amount
    wire.resources(amounts, flag)
    return amounts


def _check(job: Json) -> None:
    # The API server will add five characters to a prefix.
    kind, meta = kind_of(job), job.get("metadata")
    if isinstance(meta, dict) and not meta.get("name"):
        require(meta.get("generateName"), "metadata.name", "is required")
        job = job | {"metadata": meta | {"name": f"{meta['generateName']}xxxxx"}}
    if kind == kinds.MPI_JOB:
        mpijob.read(convert(job, mpijob.MPIJob, ""))
    else:
        volcano_job.read(convert(job, volcano_job.VolcanoJob, ""))


def listed(remote: Remote, namespace: str) -> list[Json]:
    return _gather(_KINDS.values(), lambda kind: remote.items(kind, namespace))


def find(remote: Remote, namespace: str, name: str) -> Json:
    """By NAME, or by vcjob/NAME or mpijob/NAME."""
    prefix, slash, bare = name.rpartition("/")
    require(not slash or prefix in _KINDS, "", f"{name[:80]!r} is not [vcjob/|mpijob/]NAME")
    require(namespace, "--namespace", "is empty")
    found = _gather(
        [_KINDS[prefix]] if prefix else _KINDS.values(),
        lambda kind: filter(None, [remote.find(path(kind, namespace, bare))]),
    )
    if not found:
        raise FailedError(f"there is no job {name} in namespace {namespace}")
    require(len(found) == 1, "", f"two jobs are named {name}: say vcjob/{name} or mpijob/{name}")
    return found[0]


def _gather(among: Iterable[Kind], read: Callable[[Kind], Iterable[Json]]) -> list[Json]:
    """Many users have rights to only one kind of job."""
    found: list[Json] = []
    among, forbidden = list(among), []
    for kind in among:
        try:
            found += read(kind)
        except ReplyError as error:
            forbidden.append(kind)
            if error.reply.status != 403 or forbidden == among:
                raise
    for kind in forbidden:
        typer.echo(f"warning: you may not read {kind}", err=True)
    return found


def suspend(remote: Remote, job: Json, suspended: bool) -> None:
    meta, phase = job["metadata"], summary(job)["phase"]
    if phase in _ENDED:
        raise FailedError(f"job {meta['name']} has ended: it is {phase}")
    if kind_of(job) == kinds.VOLCANO_JOB:
        remote.command("AbortJob" if suspended else "ResumeJob", kinds.VOLCANO_JOB, job)
    else:
        change = {"metadata": {"uid": meta["uid"]}, "spec": {"runPolicy": {"suspend": suspended}}}
        remote.call(api.patch(kinds.MPI_JOB.path(meta["namespace"], meta["name"]), change))


def summary(job: Json) -> Json:
    """Reads plain JSON, which the CRD has typed, so that an invalid job is listed too."""
    meta = job["metadata"]
    particular = _mpi if kind_of(job) == kinds.MPI_JOB else _volcano
    row = particular(meta, job.get("spec", {}), job.get("status", {}))
    return {
        "name": meta["name"],
        "namespace": meta["namespace"],
        "creation": meta["creationTimestamp"],
        "replicas": sum(task["replicas"] for task in row["tasks"]),
    } | row


def _task(name: str, spec: Json, default: int = 0) -> Json:
    containers = spec.get("template", {}).get("spec")
    containers = containers.get("containers") if isinstance(containers, dict) else None
    images = [str(c.get("image", "")) for c in containers or () if isinstance(c, dict)]
    return {"task": name, "replicas": spec.get("replicas", default), "images": ",".join(images)}


def _volcano(meta: Json, spec: Json, status: Json) -> Json:
    state, tasks = status.get("state", {}), spec.get("tasks", ())
    minimum = sum(task.get("minAvailable", task.get("replicas", 0)) for task in tasks)
    counts = ("pending", "running", "succeeded", "failed", "unknown", "retryCount")
    return {
        "jobType": meta.get("labels", {}).get("volcano.sh/job-type", "Batch"),
        "queue": spec.get("queue") or "default",
        "scheduler": spec.get("schedulerName", ""),
        "phase": state.get("phase") or "Pending",
        "message": state.get("message", ""),
        "min": spec.get("minAvailable") or minimum,
        "tasks": [_task(t.get("name") or f"default{i}", t) for i, t in enumerate(tasks)],
    } | {name: status.get(name, 0) for name in counts}


def _mpi(_: Json, spec: Json, status: Json) -> Json:
    roles = spec.get("mpiReplicaSpecs", {})
    tasks = [_task(name, role, int(name == "Launcher")) for name, role in roles.items()]
    policy = spec.get("runPolicy", {}).get("schedulingPolicy", {})
    held = {c["type"]: c for c in status.get("conditions", ()) if c["status"] == "True"}
    phase = next((name for name in _MPI_PHASES if name in held), "Pending")
    replicas, pods = sum(task["replicas"] for task in tasks), status.get("replicaStatuses", {})
    running, succeeded, failed = (
        sum(role.get(name, 0) for role in pods.values())
        for name in ("active", "succeeded", "failed")
    )
    wanted = replicas if phase in ("Pending", "Restarting", "Running") else 0
    launcher = roles.get("Launcher", {}).get("template", {}).get("spec")
    return {
        "jobType": "MPI",
        "queue": policy.get("queue") or "default",
        "scheduler": launcher.get("schedulerName", "") if isinstance(launcher, dict) else "",
        "phase": phase,
        "message": held.get(phase, {}).get("message", ""),
        "min": policy.get("minAvailable", replicas),
        "tasks": tasks,
        "pending": max(wanted - running - succeeded - failed, 0),
        "running": running,
        "succeeded": succeeded,
        "failed": failed,
        "unknown": 0,
        "retryCount": pods.get("Launcher", {}).get("failed", 0),
    }


def details(remote: Remote, job: Json) -> Json:
    meta = job["metadata"]
    about = f"fieldSelector=involvedObject.uid={meta['uid']}"
    events = [
        {"time": event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]}
        | {name: event.get(name, "") for name in ("type", "reason", "message")}
        for event in remote.items(kinds.EVENT, meta["namespace"], about)
    ]
    return summary(job) | {"events": sorted(events, key=lambda event: event["time"])}


def describe(job: Json) -> Iterator[str]:
    for name in _HEADLINES:
        if job[name] != "":
            yield f"{name[0].upper() + name[1:] + ':':<13}{printable(str(job[name]))}"
    phases = ("pending", "running", "succeeded", "failed", "unknown")
    yield f"{'Pods:':<13}" + ", ".join(f"{job[phase]} {phase}" for phase in phases)
    for rows in (job["tasks"], job["events"]):
        if rows:
            yield from ("", *table(rows, list(rows[0])))

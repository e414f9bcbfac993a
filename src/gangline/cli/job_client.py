"""What `gangline job` asks of the cluster, for Volcano Jobs and MPIJobs alike."""

from collections.abc import Callable, Iterable, Iterator

import typer

from gangline.cli.job_summary import summary
from gangline.cli.remote import FailedError, Remote, path
from gangline.formats import kinds, mpijob, volcano_job, wire
from gangline.formats.documents import printable
from gangline.formats.templates import convert, is_extended, require
from gangline.kube.client import ReplyError
from gangline.model import api, quantity
from gangline.model.api import Json, Kind
from gangline.model.errors import InvalidError
from gangline.offline.loading import files

_KINDS = {"vcjob": kinds.VOLCANO_JOB, "mpijob": kinds.MPI_JOB}
_ENDED = ("Completed", "Succeeded", "Failed", "Terminated")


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
    wanted = wire.listed_resources(requests, "--requests")
    # The API server takes no request for a GPU without an equal limit.
    extended = {key: amount for key, amount in wanted.items() if is_extended(key)}
    resources = {"requests": wanted, "limits": extended | wire.listed_resources(limits, "--limits")}
    for key, limit in resources["limits"].items():
        within = quantity.parse(wanted.get(key, 0)) <= quantity.parse(limit)
        require(within, f"--requests[{key}]", f"is above --limits, which has {limit}")
    container = {"name": name.replace(".", "-"), "image": image, "resources": resources}
    task = {
        "name": "default0",
        "replicas": replicas,
        "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
    }
    stated = {key: value for key, value in spec.items() if value}
    job = kinds.VOLCANO_JOB.typed(metadata={"name": name}, spec=stated | {"tasks": [task]})
    _check(job)
    return job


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


def create(remote: Remote, namespace: str, manifests: list[Json]) -> Iterator[Json]:
    """A dry run of them all comes first, so that a misspelt field leaves no file half submitted."""
    jobs = [(kind_of(job), job["metadata"].get("namespace") or namespace, job) for job in manifests]
    if len(jobs) > 1:
        for job in jobs:
            remote.create(*job, dry_run=True)
    return (remote.create(*job) for job in jobs)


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
        _check_obeys(job, resuming=not suspended)
        remote.command("AbortJob" if suspended else "ResumeJob", kinds.VOLCANO_JOB, job)
    else:
        change = {"metadata": {"uid": meta["uid"]}, "spec": {"runPolicy": {"suspend": suspended}}}
        remote.call(api.patch(kinds.MPI_JOB.path(meta["namespace"], meta["name"]), change))


def _check_obeys(manifest: Json, resuming: bool) -> None:
    """The controller would leave the Command waiting, or answer it by failing the job."""
    stored = convert(manifest, volcano_job.VolcanoJob, "")
    name, status = stored.metadata.name, stored.status
    if status.state.reason == volcano_job.REFUSED:
        raise FailedError(f"job {name} takes no command until corrected: {status.state.message}")
    most = volcano_job.read(stored).max_retry
    if resuming and status.state.phase.startswith("Abort") and status.retry_count + 1 >= most:
        problem = f"that counts as a retry, and its maxRetry of {most} is spent"
        raise FailedError(f"resuming would fail job {name}: {problem}")


def details(remote: Remote, job: Json) -> Json:
    meta = job["metadata"]
    about = f"fieldSelector=involvedObject.uid={meta['uid']}"
    events = [
        {"time": event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]}
        | {name: event.get(name, "") for name in ("type", "reason", "message")}
        for event in remote.items(kinds.EVENT, meta["namespace"], about)
    ]
    return summary(job) | {"events": sorted(events, key=lambda event: event["time"])}

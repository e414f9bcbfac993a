"""Finds the jobs that a name on the command line stands for."""

from collections.abc import Callable, Iterator, Mapping

from gangline.engine import Job
from gangline.formats.documents import printable
from gangline.model.errors import InvalidError
from gangline.model.overview import is_kind
from gangline.model.workloads import Workload
from gangline.offline.explain.cluster import Cluster
from gangline.scheduler.overview.names import kind_named, name_of

_LISTED = 10

Names = Iterator[tuple[str, str]]  # kinds and names


def jobs_for(cluster: Cluster, text: str, namespace: str = "") -> list[Job]:
    """`text` is [NAMESPACE/][KIND/]NAME. Only `namespace` is searched. Raises InvalidError."""
    *prefix, name = text.split("/")
    if len(prefix) > 2:
        raise InvalidError(printable(text), "is not [NAMESPACE/][KIND/]NAME")
    first, second = (*prefix, "", "")[:2]
    readings = [(first, second), ("", first)] if len(prefix) == 1 else [(first, second)]
    jobs = [job for job in cluster.engine.ledger.jobs.values() if namespace in ("", job.namespace)]
    jobs = [job for job in jobs if not any(info.pod.held_for for info in job.pods.values())]
    workloads = cluster.resolver.workloads
    ways: tuple[Callable[[Job], Names], ...] = _own, _pods, lambda job: _owners(job, workloads)
    for within, kind in readings:
        inside = [job for job in jobs if within in ("", job.namespace)]
        for names in ways:
            found = [j for j in inside if any(n == name and is_kind(k, kind) for k, n in names(j))]
            if len(namespaces := sorted({job.namespace for job in found})) > 1:
                listed = ", ".join(f"{each}/{name}" for each in namespaces[:_LISTED])
                raise InvalidError(printable(text), printable(f"could be any of {listed}"))
            if found:
                return found
    where = f" in namespace {namespace}" if namespace else ""
    problem = f"there is no pod or group with this name{where}, and no job by this name has any"
    raise InvalidError(printable(text), printable(problem))


def _own(job: Job) -> Names:
    if job.grouped:
        yield "PodGroup", job.name.partition("/")[2]
        listed = name_of(job)
        yield listed.kind, listed.name


def _pods(job: Job) -> Names:
    return (("Pod", info.pod.name) for info in job.pods.values())


def _owners(job: Job, workloads: Mapping[str, Workload]) -> Names:
    """An owner is written name/Kind.group. Those further up count too, as a CronJob does."""
    owners = {job.group.controller if job.group else ""}
    for pod in (info.pod for info in job.pods.values()):
        member = pod.membership.owner if pod.membership else ""
        owners |= {pod.controller, pod.maker.partition("/")[2], member.partition("/")[2]}
        if hashed := pod.labels.get("pod-template-hash"):  # a ReplicaSet has its Deployment's name
            yield "Deployment", pod.controller.partition("/")[0].removesuffix(f"-{hashed}")
    seen = {""}
    while owners := owners - seen:
        seen.add(owner := owners.pop())
        name, _, kind = owner.partition("/")
        yield kind_named(kind), name
        if workload := workloads.get(f"{job.namespace}/{owner}"):
            owners.add(workload.parent.partition("/")[2])

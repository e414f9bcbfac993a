"""Jobs, Deployments, ReplicaSets and StatefulSets. Only an annotation makes one a gang."""

from msgspec.structs import replace

from gangline.formats import keys
from gangline.formats.wire import Meta, Object, Wire
from gangline.formats.workloads import job_failure, wishes
from gangline.formats.workloads.reading import BriefTemplate, Count, Reading, Status, Template
from gangline.model.workloads import Completions, Role, Workload

_TEMPLATE = ("spec", "template")


class _JobSpec(job_failure.Retries):
    parallelism: Count = 1
    completions: Count | None = None
    suspend: bool = False
    template: BriefTemplate = BriefTemplate()


class _JobStatus(Status):
    succeeded: Count = 0
    failed: Count = 0


class JobObject(Object):
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()


class _ReplicasSpec(Wire):
    replicas: Count = 1
    template: BriefTemplate = BriefTemplate()


class ReplicasObject(Object):
    spec: _ReplicasSpec = _ReplicasSpec()


class _StatefulSpec(Wire):
    replicas: Count = 1
    pod_management_policy: str = ""
    template: Template = Template()


class StatefulObject(Object):
    spec: _StatefulSpec = _StatefulSpec()


def at_once(parallelism: int, completions: int | None) -> int:
    return parallelism if completions is None else min(parallelism, completions)


def read_job(source: JobObject, reading: Reading) -> Workload:
    meta, spec, done = source.metadata, source.spec, source.status.succeeded
    role = reading.role("", at_once(spec.parallelism, spec.completions), spec.template, _TEMPLATE)
    counted = Completions(meta.uid, "", "", done)
    if meta.controller and keys.JOBSET_ROLE in meta.labels:
        attempt, name = meta.labels.get(keys.JOBSET_ATTEMPT, ""), meta.labels[keys.JOBSET_ROLE]
        counted = Completions(meta.controller.uid, attempt, name, done)
    roles = _gang(meta, role, parallel=True)
    idle = spec.suspend or source.status.ended
    return reading.workload(meta, roles, completions=counted if done else None, idle=idle)


def eviction_remedy(source: JobObject) -> str:
    """The Jobs of an operator are not the user's to edit, so the operator's row speaks for them."""
    spec, owner = source.spec, source.metadata.controller
    if owner and owner.kind != "CronJob":
        return ""
    if not spec.failure(at_once(spec.parallelism, spec.completions) + source.status.failed):
        return ""
    rule = job_failure.rule("Ignore")
    return f"put {rule} first in spec.podFailurePolicy.rules, which needs restartPolicy: Never"


def read_replicas(source: ReplicasObject, reading: Reading) -> Workload:
    role = reading.role("", source.spec.replicas, source.spec.template, _TEMPLATE)
    return reading.workload(source.metadata, _gang(source.metadata, role, parallel=False))


def read_stateful_set(source: StatefulObject, reading: Reading) -> Workload:
    meta, spec = source.metadata, source.spec
    role = reading.role("", spec.replicas, spec.template, _TEMPLATE)
    parallel = spec.pod_management_policy == "Parallel"
    roles = _gang(meta, role, parallel)
    if roles and not parallel:  # each pod is created when the one before it is Ready
        roles = (replace(roles[0], shape=reading.shape(meta, spec.template, _TEMPLATE)),)
    return reading.workload(meta, roles)


def read_metadata(source: Object, reading: Reading) -> Workload:
    """Such a kind only passes its labels and annotations down to what it owns."""
    return reading.workload(source.metadata)


def _gang(meta: Meta, role: Role, parallel: bool) -> tuple[Role, ...]:
    """Pods that all run at once and must share a domain have to be placed together too."""
    own, template = wishes.read(meta), role.wishes
    if minimum := own.minimum or template.minimum:
        return (replace(role, minimum=minimum),)
    if own.topology or own.own_topology:
        return (role if parallel else replace(role, minimum=1),)
    return (role,) if parallel and (template.own_topology or template.segment_topology) else ()

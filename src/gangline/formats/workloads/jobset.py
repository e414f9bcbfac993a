"""JobSet, which also stands behind every TrainJob."""

from msgspec.structs import replace

from gangline.formats import keys
from gangline.formats.wire import Meta, Object, Wire
from gangline.formats.workloads import job_failure, wishes
from gangline.formats.workloads.builtin import at_once
from gangline.formats.workloads.reading import Count, Reading, Status, Template
from gangline.model.workloads import Exclusion, Role, Workload


class _Dependency(Wire):
    name: str = ""
    status: str = ""


class _JobSpec(job_failure.Retries):
    parallelism: Count = 1
    completions: Count | None = None
    template: Template = Template()


class _JobTemplate(Wire):
    metadata: Meta = Meta()
    spec: _JobSpec = _JobSpec()


class _ReplicatedJob(Wire):
    name: str = ""
    replicas: Count = 1
    depends_on: tuple[_Dependency, ...] = ()
    template: _JobTemplate = _JobTemplate()


class _Startup(Wire):
    startup_policy_order: str = ""


class _FailureRule(Wire):
    action: str = ""
    on_job_failure_reasons: tuple[str, ...] = ()
    target_replicated_jobs: tuple[str, ...] = ()


class _FailurePolicy(Wire):
    max_restarts: int = 0
    rules: tuple[_FailureRule, ...] = ()

    def survives(self, job: str, reason: str) -> bool:
        for rule in self.rules:
            reasons, jobs = rule.on_job_failure_reasons, rule.target_replicated_jobs
            if reason in (reasons or [reason]) and job in (jobs or [job]):
                free = rule.action.endswith("IgnoreMaxRestarts")
                return free or (rule.action != "FailJobSet" and self.max_restarts > 0)
        return self.max_restarts > 0


class _Spec(Wire):
    failure_policy: _FailurePolicy = _FailurePolicy()
    replicated_jobs: tuple[_ReplicatedJob, ...] = ()
    startup_policy: _Startup = _Startup()
    suspend: bool = False


class JobSetObject(Object):
    spec: _Spec = _Spec()
    status: Status = Status()


def read(source: JobSetObject, reading: Reading) -> Workload:
    meta, spec = source.metadata, source.spec
    in_order = spec.startup_policy.startup_policy_order == "InOrder"
    after: dict[str, set[str]] = {}  # by replicated job: those that complete before it starts
    roles = []
    for i, job in enumerate(spec.replicated_jobs):
        before = after[job.name] = set[str]()
        for other in job.depends_on:
            before |= after.get(other.name, set())
            before |= {other.name} if other.status == "Complete" else set()
        later = (in_order and i > 0) or any(each.status != "Complete" for each in job.depends_on)
        role = _role(meta, job, i, later, reading)
        roles.append(replace(role, stage=",".join(sorted(before))))
    return reading.workload(meta, tuple(roles), idle=spec.suspend or source.status.ended)


def eviction_remedy(source: JobSetObject) -> str:
    owner = source.metadata.controller
    for job in source.spec.replicated_jobs:
        spec = job.template.spec
        reason = spec.failure(at_once(spec.parallelism, spec.completions) * bool(job.replicas))
        if reason and not source.spec.failure_policy.survives(job.name, reason):
            where = "in its runtime's JobSet, " * bool(owner and owner.kind == "TrainJob")
            return (
                f"{where}put {job_failure.rule('FailJob')} first in podFailurePolicy.rules of "
                f"the replicated job {job.name}, which needs restartPolicy: Never, and {{name: "
                "evicted, action: RestartJobSetAndIgnoreMaxRestarts, onJobFailureReasons: "
                f"[{job_failure.POLICY_REASON}]}} first in spec.failurePolicy.rules"
            )
    return ""


def exclusive_label(annotations: dict[str, str]) -> str:
    """Each Job gets a value of this node label to itself, unless an admin has assigned them."""
    assigned = keys.JOBSET_NODE_SELECTOR in annotations
    return "" if assigned else annotations.get(keys.JOBSET_EXCLUSIVE, "")


def _role(meta: Meta, job: _ReplicatedJob, i: int, later: bool, reading: Reading) -> Role:
    spec, at = job.template.spec, ("spec", "replicatedJobs", i, "template")
    path, each = (*at, "spec", "template"), at_once(spec.parallelism, spec.completions)
    role = reading.role(job.name, job.replicas * each, spec.template, path, per_replica=each or 1)
    of_job = wishes.read(job.template.metadata, f"spec.replicatedJobs[{i}].template.metadata")
    if of_job.minimum:
        role = replace(role, minimum=job.replicas * min(of_job.minimum, each))
    stated = replace(
        role.wishes,
        queue=role.wishes.queue or of_job.queue,
        own_topology=role.wishes.own_topology or of_job.own_topology,
    )
    # The webhook refuses the other pods of such a Job until its first is bound.
    label = exclusive_label(meta.annotations | job.template.metadata.annotations)
    if domain := wishes.label_topology(label):
        stated, later = replace(stated, segment_size=each, segment_topology=domain), True
        rule = Exclusion(label, keys.JOBSET_JOB_KEY, keys.JOBSET_PRIORITY, all_namespaces=True)
        role = replace(role, exclusion=rule)
    shape = reading.shape(meta, spec.template, path) if later else None
    return replace(role, wishes=stated, shape=shape)

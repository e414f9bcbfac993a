"""The jobs of Kubeflow's training operator, kubeflow.org/v1."""

from collections.abc import Mapping

from msgspec.structs import replace

from gangline.formats.wire import Object, Wire
from gangline.formats.workloads import wishes
from gangline.formats.workloads.reading import BriefTemplate, Count, Path, Reading, Status
from gangline.model.workloads import Role, Workload

_FIRST = ("master", "chief", "launcher")  # it has rank 0
_RESTART_BY_DEFAULT = ("pytorch", "paddle")
_FAIL_ON_ANY_FAILED_POD = ("tf", "xgb")  # unless its exit code has them restart it


class ReplicaSpec(Wire):
    replicas: Count = 1
    restart_policy: str = ""
    template: BriefTemplate = BriefTemplate()


class _Scheduling(Wire):
    min_available: Count = 0
    queue: str = ""
    priority_class: str = ""


class _RunPolicy(Wire):
    scheduling_policy: _Scheduling = _Scheduling()
    suspend: bool = False
    backoff_limit: int | None = None


class _Elastic(Wire):
    min_replicas: Count = 0
    max_replicas: Count = 0


class _Spec(Wire):
    """The six kinds' specs in one: each uses one of the maps."""

    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    tf_replica_specs: dict[str, ReplicaSpec] = {}
    xgb_replica_specs: dict[str, ReplicaSpec] = {}
    paddle_replica_specs: dict[str, ReplicaSpec] = {}
    jax_replica_specs: dict[str, ReplicaSpec] = {}
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    run_policy: _RunPolicy = _RunPolicy()
    elastic_policy: _Elastic = _Elastic()


class JobObject(Object):
    spec: _Spec = _Spec()
    status: Status = Status()


def roles_in(specs: Mapping[str, ReplicaSpec], path: Path, reading: Reading) -> list[Role]:
    return [
        reading.role(name.lower(), spec.replicas, spec.template, (*path, name, "template"))
        for name, spec in sorted(specs.items(), key=lambda s: (s[0].lower() not in _FIRST, s[0]))
    ]


def eviction_remedy(framework: str, source: JobObject) -> str:
    specs: dict[str, ReplicaSpec] = getattr(source.spec, f"{framework}_replica_specs")
    default = "OnFailure" if framework in _RESTART_BY_DEFAULT else "Never"
    strict = framework in _FAIL_ON_ANY_FAILED_POD
    safe = ("ExitCode",) if strict else ("OnFailure", "ExitCode", "Always")
    steps = [
        f"set spec.{framework}ReplicaSpecs.{name}.restartPolicy: {safe[0]}"
        for name, spec in sorted(specs.items())
        if spec.replicas and (spec.restart_policy or default) not in safe
    ]
    # The restarts of the pods that lose their peers add up against it.
    limit = source.spec.run_policy.backoff_limit
    if limit is not None and limit < sum(spec.replicas for spec in specs.values()):
        steps.append("remove spec.runPolicy.backoffLimit")
    return " and ".join(steps)


def read(framework: str, source: JobObject, reading: Reading) -> Workload:
    meta, spec, policy = source.metadata, source.spec, source.spec.run_policy.scheduling_policy
    specs = getattr(spec, f"{framework}_replica_specs")
    fewest = spec.elastic_policy.min_replicas or spec.elastic_policy.max_replicas
    roles = tuple(
        replace(role, minimum=min(fewest, role.pods)) if fewest and role.name == "worker" else role
        for role in roles_in(specs, ("spec", f"{framework}ReplicaSpecs"), reading)
    )
    own = wishes.read(meta)
    own = replace(
        own,
        queue=policy.queue or own.queue,
        priority_class=policy.priority_class or own.priority_class,
        minimum=policy.min_available or own.minimum,
    )
    idle = spec.run_policy.suspend or source.status.ended
    return reading.workload(meta, roles, wishes=own, idle=idle)

"""MPIJob (kubeflow.org/v2beta1): its fields, defaults and rules."""

from typing import Literal

from msgspec import Struct

from gangline.formats import keys, wire
from gangline.formats.templates import MAX_PODS, Role, convert, is_dns_label, read_template, require
from gangline.formats.wire import Meta, Object, Wire
from gangline.model.api import Json
from gangline.model.quantity import Quantity

OPERATOR = "kubeflow.org/mpi-operator"


class SchedulingPolicy(Wire):
    min_available: int | None = None
    queue: str = ""
    min_resources: dict[str, Quantity] | None = None
    priority_class: str = ""
    schedule_timeout_seconds: int = 0


class RunPolicy(Wire):
    clean_pod_policy: str = "None"
    ttl_seconds_after_finished: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    suspend: bool = False
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()


class ReplicaSpec(Wire):
    replicas: int | None = None
    restart_policy: str = ""
    template: Json = {}


class Spec(Wire):
    slots_per_worker: int = 1
    run_launcher_as_worker: bool = False
    ssh_auth_mount_path: str = "/root/.ssh"
    launcher_creation_policy: str = "AtStartup"
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    run_policy: RunPolicy = RunPolicy()


class Condition(Wire):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_update_time: str = ""
    last_transition_time: str = ""


class Status(Wire):
    conditions: tuple[Condition, ...] = ()
    replica_statuses: dict[str, Json] = {}
    start_time: str = ""
    completion_time: str = ""

    def condition(self, type_: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == type_), None)

    def holds(self, type_: str) -> bool:
        return any(each.type == type_ and each.status == "True" for each in self.conditions)


class MPIJob(Object):
    """The spec stays plain JSON, so that a job with a bad one can still be told so."""

    spec: Json = {}
    status: Status = Status()

    @property
    def managed_elsewhere(self) -> bool:
        policy = self.spec.get("runPolicy")
        return isinstance(policy, dict) and policy.get("managedBy") not in (None, OPERATOR)


class Job(Struct, frozen=True):
    """A valid MPIJob with its defaults filled in."""

    meta: Meta
    spec: Spec
    launcher: Role
    worker: Role | None

    @property
    def roles(self) -> list[Role]:
        return [role for role in (self.launcher, self.worker) if role]

    @property
    def queue(self) -> str:
        stated = self.spec.run_policy.scheduling_policy.queue
        return stated or self.meta.annotations.get(keys.QUEUE_NAME, "")

    @property
    def workers(self) -> int:
        return self.worker.replicas if self.worker else 0

    @property
    def minimum(self) -> int:
        stated = self.spec.run_policy.scheduling_policy.min_available
        return self.workers + 1 if stated is None else stated

    @property
    def waits_for_workers(self) -> bool:
        return self.spec.launcher_creation_policy not in ("", "AtStartup")

    def restart_policy(self, role: Role) -> str:
        default = "OnFailure" if role is self.launcher else "Never"
        return self.spec.mpi_replica_specs[role.name].restart_policy or default


def read(job: MPIJob) -> Job:
    """Apply the defaults and check every rule. Raises InvalidError."""
    spec = convert(job.spec, Spec, "spec")
    roles = spec.mpi_replica_specs
    require("Launcher" in roles, "spec.mpiReplicaSpecs.Launcher", "is required")
    launcher = _role("Launcher", roles["Launcher"], default=1, most=1)
    worker = None
    if "Worker" in roles:
        worker = _role("Worker", roles["Worker"], default=0, most=MAX_PODS)
    valid = Job(job.metadata, spec, launcher, worker)

    host = f"{job.metadata.name}-worker-{max(valid.workers, 1) - 1}"
    problem = f"the host name {host!r} must be a DNS label that starts with a letter"
    require(is_dns_label(host) and host[0].isalpha(), "metadata.name", problem)
    require(spec.slots_per_worker >= 0, "spec.slotsPerWorker", "is negative")
    require(spec.ssh_auth_mount_path, "spec.sshAuthMountPath", "is empty")
    _check_run_policy(spec.run_policy, "spec.runPolicy")
    return valid


def _role(name: str, spec: ReplicaSpec, default: int, most: int) -> Role:
    field = f"spec.mpiReplicaSpecs.{name}"
    replicas = default if spec.replicas is None else spec.replicas
    allowed = "1" if most == 1 else f"from 1 to {most}"
    require(1 <= replicas <= most, f"{field}.replicas", f"must be {allowed}, not {replicas}")
    known = spec.restart_policy in ("", "Never", "OnFailure")
    require(known, f"{field}.restartPolicy", "must be Never or OnFailure")
    pod = read_template(spec.template, f"{field}.template")
    return Role(name, replicas, replicas, spec.template, pod)


def _check_run_policy(policy: RunPolicy, field: str) -> None:
    known = policy.clean_pod_policy in ("None", "Running", "All")
    require(known, f"{field}.cleanPodPolicy", "must be None, Running or All")
    for name, value in (
        ("ttlSecondsAfterFinished", policy.ttl_seconds_after_finished),
        ("activeDeadlineSeconds", policy.active_deadline_seconds),
        ("backoffLimit", policy.backoff_limit),
        ("schedulingPolicy.minAvailable", policy.scheduling_policy.min_available),
    ):
        require((value or 0) >= 0, f"{field}.{name}", "is negative")
    stated = policy.scheduling_policy.min_resources or {}
    wire.resources(stated, f"{field}.schedulingPolicy.minResources")

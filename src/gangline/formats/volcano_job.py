"""Volcano's Job (batch.volcano.sh/v1alpha1): its fields, defaults and rules."""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gangline.formats import keys, volcano_plugins, wire
from gangline.formats.templates import MAX_PODS, Role, convert, is_dns_label, read_template, require
from gangline.formats.volcano_plugins import Flag, Flags
from gangline.formats.wire import Meta, Object, Wire
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.errors import InvalidError

EVENTS = (
    *("*", "PodPending", "PodFailed", "PodEvicted"),
    *("TaskCompleted", "TaskFailed", "Unknown", "JobUpdated"),
)
ACTIONS = (
    *("RestartJob", "RestartTask", "RestartPod", "RestartPartition"),
    *("AbortJob", "TerminateJob", "CompleteJob", "ResumeJob"),
)
# The reason in the status of a job that the controller turns away.
REFUSED = "ValidationError"
WHOLE_JOB = "*"  # in place of a task's name
_DEFAULT_RETRIES = 3
# Linux starts no program that has a longer environment variable.
_LONGEST_VARIABLE = 128 * 1024


class Policy(Wire):
    action: str = ""
    event: str = ""
    events: tuple[str, ...] = ()
    exit_code: int | None = None
    timeout: str = ""

    @property
    def all_events(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (*self.events, self.event))))

    @property
    def delay_seconds(self) -> float:
        return wire.duration(self.timeout or "0", "timeout")


class Topology(Wire, omit_defaults=False):
    mode: str = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str | None = None


class Partitions(Wire):
    total_partitions: int
    partition_size: int
    min_partitions: int = 0
    network_topology: Topology | None = None


class DependsOn(Wire):
    name: tuple[str, ...] = ()
    iteration: str = ""


class TaskSpec(Wire):
    name: str = ""
    replicas: int = 0
    min_available: int | None = None
    max_retry: int = 0
    template: Json = {}
    policies: tuple[Policy, ...] = ()
    depends_on: DependsOn = DependsOn()
    partition_policy: Partitions | None = None
    topology_policy: str = ""


class Volume(Wire):
    mount_path: str = ""
    volume_claim_name: str = ""
    volume_claim: Json | None = None


class Spec(Wire):
    scheduler_name: str = ""
    queue: str = ""
    priority_class_name: str = ""
    min_available: int = 0
    min_success: int | None = None
    max_retry: int = 0
    ttl_seconds_after_finished: int | None = None
    network_topology: Topology | None = None
    tasks: tuple[TaskSpec, ...] = ()
    policies: tuple[Policy, ...] = ()
    plugins: dict[str, tuple[str, ...]] = {}
    volumes: tuple[Volume, ...] = ()


class State(Wire):
    phase: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""


class TaskCounts(Wire):
    phase: dict[str, int] = {}


class Status(Wire):
    state: State = State()
    min_available: int = 0
    pending: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    terminating: int = 0
    unknown: int = 0
    version: int = 0
    retry_count: int = 0
    running_duration: str = ""
    task_status_count: dict[str, TaskCounts] = {}
    controlled_resources: dict[str, str] = {}
    conditions: tuple[Json, ...] = ()


class VolcanoJob(Object):
    """The spec stays plain JSON, so that a job with a bad one can still be told so."""

    spec: Json = {}
    status: Status = Status()


class Task(Role, frozen=True):
    spec: TaskSpec
    max_retry: int


class Job(Struct, frozen=True):
    """A valid Job with its defaults filled in."""

    meta: Meta
    spec: Spec
    tasks: dict[str, Task]
    minimum: int
    queue: str
    max_retry: int
    plugins: dict[str, Flags]
    warnings: list[str]

    @property
    def replicas(self) -> int:
        return sum(task.replicas for task in self.tasks.values())


def read(job: VolcanoJob) -> Job:
    """Apply the defaults and check every rule that needs no other object. Raises InvalidError."""
    spec = _without_outgrown_defaults(convert(job.spec, Spec, "spec"), job.metadata)
    require(spec.tasks, "spec.tasks", "needs at least one task")
    plugins, warnings = volcano_plugins.read(spec.plugins)
    tasks: dict[str, Task] = {}
    for position, task_spec in enumerate(spec.tasks):
        field = f"spec.tasks[{position}]"
        task = _task(task_spec, task_spec.name or f"default{position}", field)
        require(task.name not in tasks, f"{field}.name", f"{task.name!r} is used twice")
        # Volcano measures the task's position, but every index must fit once it is a host name.
        index = max(task.replicas - 1, 0) if "svc" in plugins else position
        name = f"{job.metadata.name}-{task.name}-{index}"
        require(len(name) <= 63, f"{field}.name", f"the pod name {name!r} is over 63 characters")
        tasks[task.name] = task
    valid = Job(
        job.metadata,
        spec,
        tasks,
        spec.min_available or sum(task.minimum for task in tasks.values()),
        spec.queue or "default",
        spec.max_retry or _DEFAULT_RETRIES,
        plugins,
        warnings,
    )
    _check_counts(valid)
    _check_dependencies(tasks)
    _check_plugins(valid)
    _check_host_lists(valid)
    _check_policies(spec.policies, "spec.policies")
    _check_topology(spec.network_topology, "spec.networkTopology")
    _check_volumes(spec.volumes, job.status)
    return valid


def check_template(name: str, spec: Json, prefix: str) -> None:
    """Raises InvalidError, with the prefix before its field, unless such a Job would be valid."""
    valid = all(map(is_dns_label, name.split(".")))
    require(valid, "metadata.name", f"its Job's name, {name[:80]!r}, would not be a DNS name")
    try:
        read(VolcanoJob(Meta(name), spec))
    except InvalidError as error:
        raise InvalidError(prefix + error.field, error.problem) from None


def stored_minimums(meta: Meta) -> dict[str, int]:
    """The values of minAvailable that we wrote into the spec, by task."""
    try:
        return msgspec.json.decode(meta.annotations.get(keys.DEFAULTED, "{}"), type=dict[str, int])
    except msgspec.DecodeError:
        return {}


def _without_outgrown_defaults(spec: Spec, meta: Meta) -> Spec:
    """A minimum that the user never wrote must not make the job invalid when it is scaled down."""
    if not (ours := stored_minimums(meta)):
        return spec
    tasks = tuple(
        replace(task, min_available=None)
        if task.replicas < ours.get(task.name, 0) == task.min_available
        else task
        for task in spec.tasks
    )
    outgrown = sum(task.replicas for task in tasks) < ours.get(WHOLE_JOB, 0) == spec.min_available
    return replace(spec, tasks=tasks, min_available=0 if outgrown else spec.min_available)


def _task(spec: TaskSpec, name: str, field: str) -> Task:
    require(is_dns_label(name), f"{field}.name", f"{name!r} is not a DNS label")
    require(spec.replicas >= 0, f"{field}.replicas", "is negative")
    partitions = spec.partition_policy
    partitioned = partitions.min_partitions * partitions.partition_size if partitions else 0
    minimum = (partitioned or spec.replicas) if spec.min_available is None else spec.min_available
    within = 0 <= minimum <= spec.replicas
    require(within, f"{field}.minAvailable", f"must be from 0 to the {spec.replicas} replicas")
    if partitions:
        size = partitions.partition_size
        require(size > 0, f"{field}.partitionPolicy.partitionSize", "must be at least 1")
        whole = spec.replicas == partitions.total_partitions * size
        require(whole, f"{field}.replicas", "must equal totalPartitions x partitionSize")
        agrees = partitioned in (0, minimum)
        require(agrees, f"{field}.minAvailable", "must equal minPartitions x partitionSize")
        _check_topology(partitions.network_topology, f"{field}.partitionPolicy.networkTopology")
    _check_policies(spec.policies, f"{field}.policies")
    pod = read_template(spec.template, f"{field}.template")
    if spec.topology_policy not in ("", "none"):
        for container in (*pod.init_containers, *pod.containers):
            wanted = container.resources.limits | container.resources.requests
            cpus = quantity.parse(wanted.get(quantity.CPU, 0))
            whole = cpus > 0 and cpus.denominator == 1
            require(whole, f"{field}.topologyPolicy", "needs whole CPUs in every container")
    retries = spec.max_retry or _DEFAULT_RETRIES
    return Task(name, spec.replicas, minimum, spec.template, pod, spec, retries)


def _check_counts(job: Job) -> None:
    spec, replicas = job.spec, job.replicas
    require(replicas <= MAX_PODS, "spec.tasks", f"{replicas} pods are over the limit of {MAX_PODS}")
    problem = f"must be from 0 to the {replicas} replicas of all tasks, not {job.minimum}"
    require(0 <= job.minimum <= replicas, "spec.minAvailable", problem)
    require(spec.min_success is None or spec.min_success > 0, "spec.minSuccess", "is below 1")
    require(spec.max_retry >= 0, "spec.maxRetry", "is negative")
    ttl = spec.ttl_seconds_after_finished or 0
    require(ttl >= 0, "spec.ttlSecondsAfterFinished", "is negative")


def _check_dependencies(tasks: dict[str, Task]) -> None:
    for position, task in enumerate(tasks.values()):
        for name in task.spec.depends_on.name:
            require(name in tasks, f"spec.tasks[{position}].dependsOn", f"no task is {name!r}")
    try:
        TopologicalSorter({t.name: t.spec.depends_on.name for t in tasks.values()}).prepare()
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InvalidError("spec.tasks", f"dependsOn forms a cycle: {cycle}") from None


def _check_plugins(job: Job) -> None:
    for plugin, role in (("mpi", "master"), ("ray", "head")):
        if flags := job.plugins.get(plugin):
            problem = f"no task is {flags[role]!r}; name the {role} task with --{role}"
            require(flags[role] in job.tasks, f"spec.plugins.{plugin}", problem)
    if ssh := job.plugins.get("ssh"):
        paired = bool(ssh["ssh-private-key"]) == bool(ssh["ssh-public-key"])
        require(paired, "spec.plugins.ssh", "needs both halves of a key pair, or neither")
    if "svc" in job.plugins:
        name = job.meta.name
        problem = "names a Service, so it must be a DNS label that starts with a letter"
        require(is_dns_label(name) and name[0].isalpha(), "metadata.name", problem)


def _check_host_lists(job: Job) -> None:
    def check(plugin: str, variable: str, names: Collection[Flag], advice: str = "") -> None:
        tasks = [t for t in job.tasks.values() if t.name in names and not t.pod.hostname]
        size = sum(
            task.replicas
            * len(f"{job.meta.name}-{task.name}-0.{task.pod.subdomain or job.meta.name},")
            for task in tasks
        )
        problem = f"{variable} would be over 128 KiB, so no container could start{advice}"
        require(size <= _LONGEST_VARIABLE, f"spec.plugins.{plugin}", problem)

    if flags := job.plugins.get("tensorflow"):
        check("tensorflow", "TF_CONFIG", flags.values())
    if flags := job.plugins.get("mpi"):
        check("mpi", "MPI_HOST", [flags["worker"]])
    if job.plugins.get("svc", {}).get("inject-hosts-env"):
        largest = max(job.tasks.values(), key=lambda task: task.replicas).name
        check("svc", f"the host list of {largest}", [largest], "; set --inject-hosts-env=false")


def _check_policies(policies: tuple[Policy, ...], field: str) -> None:
    seen: set[str | int] = set()
    for position, policy in enumerate(policies):
        at, events, code = f"{field}[{position}]", policy.all_events, policy.exit_code
        require(bool(events) == (code is None), at, "needs either events or an exitCode")
        require(code != 0, f"{at}.exitCode", "0 is not a failure")
        require(policy.action in ACTIONS, f"{at}.action", f"must be one of {', '.join(ACTIONS)}")
        for event in events:
            require(event in EVENTS, f"{at}.event", f"must be one of {', '.join(EVENTS)}")
        for trigger in events if code is None else (code,):
            require(trigger not in seen, at, f"{trigger} already has a policy")
            seen.add(trigger)
        wire.duration(policy.timeout or "0", f"{at}.timeout")
    alone = "*" not in seen or sum(isinstance(trigger, str) for trigger in seen) == 1
    require(alone, field, "'*' cannot stand beside other events")


def _check_topology(topology: Topology | None, field: str) -> None:
    both = topology and topology.highest_tier_allowed is not None and topology.highest_tier_name
    require(not both, field, "takes highestTierAllowed or highestTierName, not both")


def _check_volumes(volumes: tuple[Volume, ...], status: Status) -> None:
    paths: set[str] = set()
    for position, volume in enumerate(volumes):
        field = f"spec.volumes[{position}]"
        require(volume.mount_path, f"{field}.mountPath", "is required")
        require(volume.mount_path not in paths, f"{field}.mountPath", "is used twice")
        paths.add(volume.mount_path)
        # A controller writes the name of a claim that it made beside the claim's spec.
        made = f"volume-pvc-{volume.volume_claim_name}" in status.controlled_resources
        named_later = volume.volume_claim_name and (made or status.min_available)
        one = bool(volume.volume_claim_name) == (volume.volume_claim is None)
        require(one or named_later, field, "needs either volumeClaimName or volumeClaim")

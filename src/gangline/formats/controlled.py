"""What the controllers read of the objects around a job."""

from datetime import datetime

from gangline.formats import keys
from gangline.formats.templates import Container, PodSpec
from gangline.formats.wire import ExplainedCondition, Meta, Object, Owner, PhaseStatus, Wire
from gangline.model.api import Json
from gangline.model.quantity import Quantity


def workload_group(owner: Owner | Meta) -> str:
    return f"podgroup-{owner.uid}"


class _Exit(Wire):
    exit_code: int = 0
    reason: str = ""
    finished_at: datetime | None = None


class _ContainerState(Wire):
    terminated: _Exit | None = None


class _ContainerStatus(Wire):
    ready: bool = False
    restart_count: int = 0
    state: _ContainerState = _ContainerState()


class _PodStatus(Wire):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[ExplainedCondition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class _Placement(Wire):
    scheduler_name: str = ""
    node_name: str = ""


class Pod(Object):
    """The controllers read these fields of a pod."""

    spec: _Placement = _Placement()
    status: _PodStatus = _PodStatus()

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def grouped(self) -> bool:
        meta = self.metadata
        return bool(
            meta.annotations.get(keys.GROUP_NAME) or meta.labels.get(keys.COSCHEDULING_GROUP)
        )

    @property
    def own_group(self) -> str:
        """The name of the group that is made for it if it comes with none."""
        return workload_group(self.metadata.controller or self.metadata)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def containers_ready(self) -> bool:
        return all(status.ready for status in self.status.container_statuses)

    @property
    def restarts(self) -> int:
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        return sum(status.restart_count for status in statuses)

    @property
    def progress(self) -> tuple[object, ...]:
        """What a reconciler must hear of at once. Being bound, or refused a node, is no news."""
        meta, status = self.metadata, self.status
        identity = (meta.uid, meta.owner_references, self.grouped, self.terminating)
        return (
            *identity,
            status.phase,
            status.reason,
            self.ready,
            self.containers_ready,
            self.restarts,
        )

    @property
    def failure(self) -> _Exit | None:
        """The end of the first of its containers that has failed."""
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        exits = (status.state.terminated for status in statuses)
        return next((each for each in exits if each and each.exit_code), None)

    @property
    def exit_code(self) -> int:
        """That of its first container, or 0."""
        exits = [status.state.terminated for status in self.status.container_statuses[:1]]
        return exits[0].exit_code if exits and exits[0] else 0


class _Demand(_Placement):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: dict[str, Quantity] = {}
    priority_class_name: str = ""

    @property
    def pod(self) -> PodSpec:
        return PodSpec(self.containers, self.init_containers, self.overhead)


class LonePod(Pod):
    """A pod whose group is ours to make. That takes its requests, which other pods do not keep."""

    spec: _Demand = _Demand()


class Child(Object):
    """A Service, ConfigMap or NetworkPolicy."""

    spec: Json = {}
    data: dict[str, str] = {}


class Group(Child):
    status: PhaseStatus = PhaseStatus()

    @property
    def queue(self) -> str:
        return str(self.spec.get("queue") or "default")


class _BatchStatus(Wire):
    conditions: tuple[ExplainedCondition, ...] = ()
    failed: int = 0
    start_time: str = ""
    completion_time: str = ""


class BatchJob(Child):
    status: _BatchStatus = _BatchStatus()

    def condition(self, type_: str) -> ExplainedCondition | None:
        held = (c for c in self.status.conditions if c.type == type_ and c.status == "True")
        return next(held, None)


class _Scale(Wire):
    replicas: int | None = None


class Workload(Object):
    """A ReplicaSet, StatefulSet or DaemonSet."""

    spec: _Scale = _Scale()


class PriorityClass(Object):
    value: int = 0


class _QueueSpec(Wire):
    parent: str = ""
    reclaimable: bool | None = None
    weight: int = 0


class _QueueStatus(Wire):
    state: str = ""


class Queue(Object):
    spec: _QueueSpec = _QueueSpec()
    status: _QueueStatus = _QueueStatus()

    @property
    def closed(self) -> bool:
        return self.status.state in ("Closing", "Closed")


class Command(Object):
    action: str = ""
    target: Owner = Owner()

    @property
    def target_key(self) -> str:
        """A queue's name, or a job's namespace and name."""
        if self.target.kind == "Queue":
            return self.target.name
        return f"{self.metadata.namespace}/{self.target.name}"

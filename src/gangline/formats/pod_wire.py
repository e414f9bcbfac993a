"""The fields of a Pod that the scheduler reads."""

from datetime import datetime
from typing import Any

from gangline.formats import wire
from gangline.formats.affinity import PodAffinity, SpreadConstraint, read_weight
from gangline.formats.mounts import PodVolume
from gangline.formats.wire import (
    Named,
    NodeSelectorTerm,
    NodeSelectorTerms,
    Object,
    Requirements,
    Wire,
)
from gangline.model.pods import Phase
from gangline.model.quantity import Quantity
from gangline.model.selectors import NodeTerm, Toleration


class ContainerPort(Wire, rename={"host_port": "hostPort", "host_ip": "hostIP"}):
    host_port: int = 0
    host_ip: str = ""
    protocol: str = "TCP"


class RestartRule(Wire):
    action: str = ""


class VolumeMount(Wire):
    bind_mount_options: Any = None


class Container(wire.Container):
    ports: tuple[ContainerPort, ...] = ()
    restart_policy_rules: tuple[RestartRule, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()


class NodePreference(Wire):
    weight: int = 1
    preference: NodeSelectorTerm = NodeSelectorTerm()

    def read(self, field: str) -> tuple[int, NodeTerm]:
        return read_weight(self.weight, field), self.preference.read(f"{field}.preference")


class NodeAffinity(Wire):
    required_during_scheduling_ignored_during_execution: NodeSelectorTerms | None = None
    preferred_during_scheduling_ignored_during_execution: tuple[NodePreference, ...] = ()


class Affinity(Wire):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class PodClaim(Wire):
    """An entry of `resourceClaims`, or the status that names a claim made for the pod."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class SchedulingGroup(Wire):
    pod_group_name: str = ""


class PodSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: dict[str, Quantity] = {}
    resources: Requirements = Requirements()
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    host_network: bool = False
    host_users: bool = True
    scheduling_group: SchedulingGroup | None = None
    workload_ref: Any = None

    node_name: str = ""
    scheduler_name: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    active_deadline_seconds: int = 0
    termination_grace_period_seconds: int = 30


class Condition(wire.ExplainedCondition):
    last_transition_time: datetime | None = None

    @property
    def cause(self) -> str:
        """Our messages start with a Reason and a colon, as `reason` holds a coarser word."""
        return self.message.partition(":")[0]


class Terminated(Wire):
    finished_at: datetime | None = None
    reason: str = ""
    exit_code: int = 0


class ContainerState(Wire):
    terminated: Terminated | None = None


class ContainerStatus(Wire):
    name: str = ""
    state: ContainerState = ContainerState()
    resources: Requirements | None = None
    allocated_resources: dict[str, Quantity] = {}


class DeviceCost(Wire):
    name: str = ""
    quantity: Quantity = 0
    per_pod: Quantity = 0
    per_container: Quantity = 0


class ClaimCost(Wire):
    """A claim's devices take this much of the node. 1.36 has `resources`, and 1.37 the lists."""

    containers: tuple[str, ...] = ()
    resources: dict[str, Quantity] = {}
    mapping: tuple[DeviceCost, ...] = ()
    overhead: tuple[DeviceCost, ...] = ()


class PodStatus(Wire):
    phase: Phase = Phase.PENDING
    reason: str = ""
    conditions: tuple[Condition, ...] = ()
    nominated_node_name: str = ""
    start_time: datetime | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: PodClaim | None = None
    node_allocatable_resource_claim_statuses: tuple[ClaimCost, ...] = ()
    resources: Requirements | None = None
    allocated_resources: dict[str, Quantity] = {}
    resize: str = ""  # before 1.33, in place of the condition PodResizePending

    def condition(self, name: str) -> Condition | None:
        for condition in self.conditions:
            if condition.type == name:
                return condition
        return None


class PodObject(Object):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

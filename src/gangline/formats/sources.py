"""The table of what the scheduler reads: each kind, and how it becomes a model value."""

from collections.abc import Callable, Container
from typing import Any

from msgspec import Raw, Struct

from gangline.formats import (
    bad_nodes,
    dra,
    holds,
    kinds,
    limits,
    nodes,
    numa,
    past_use,
    pods,
    provisioning,
    slices,
    volcano,
    volumes,
    windows,
    wire,
)
from gangline.formats.affinity import read_namespace
from gangline.formats.group_apis import GROUP_APIS, GroupApi
from gangline.formats.hami.pods import without_shares
from gangline.formats.hami.vendors import DEFAULT_VENDORS, Vendors
from gangline.formats.pod_wire import PodObject
from gangline.formats.workloads.reading import Reading
from gangline.formats.workloads.table import Row, table_for
from gangline.model.affinity import Namespace
from gangline.model.api import Kind
from gangline.model.devices import Claim, DeviceClass, Slice, TaintRule
from gangline.model.errors import InvalidError
from gangline.model.groups import DisruptionBudget, Group, PriorityClass, Queue, ResourceQuota
from gangline.model.holds import RoomHold
from gangline.model.maintenance import NodeExclusion, NodeWindow
from gangline.model.membership import NO_WISHES
from gangline.model.nodes import HyperNode, Node
from gangline.model.numa import NumaTopology
from gangline.model.past_use import UsageRecord
from gangline.model.pods import Pod
from gangline.model.policy import WorkloadKinds
from gangline.model.provisioning import ProvisioningRequest
from gangline.model.volumes import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    StorageClass,
    Volume,
    VolumeAttachment,
    VolumeClaim,
)
from gangline.model.workloads import Workload

_BUILT_IN = WorkloadKinds()

Salvage = Callable[[Raw | bytes, InvalidError], Any]


class Source(Struct, frozen=True):
    kind: Kind
    wire: type  # has `metadata`
    model: type  # has `key`, which is namespace/name plus `suffix`
    read: Callable[[Any], Any]  # raises InvalidError
    salvage: Salvage | None = None  # what stands in for a malformed object; by default, nothing
    observed: Callable[[Any], Any] | None = None  # the part of its status that we write
    suffix: str = ""
    selector: str = ""  # objects whose labels do not match it are of no use


def _from_meta(broken: Callable[[wire.Meta, InvalidError], Any]) -> Salvage:
    return lambda body, error: broken(wire.identify(body), error)


def _group_source(api: GroupApi, vendors: Vendors) -> Source:
    def read(group: Any) -> Group:
        return without_shares(vendors, api.read(group))

    return Source(api.kind, api.wire, Group, read, api.salvage, api.observed, api.suffix)


def _workload_source(row: Row, scheduler_names: Container[str], reader: pods.Pods) -> Source:
    reading = Reading(row.kind, scheduler_names, reader.shape)

    def salvage(body: Raw | bytes, error: InvalidError) -> Workload:
        """A gang of unknown size waits. Other pods go on as if their owner said nothing."""
        problem = str(error) if row.gangs else ""
        return reading.workload(wire.identify(body), wishes=NO_WISHES, problem=problem)

    def read(source: Any) -> Workload:
        return row.workload(source, reading)

    return Source(row.kind, row.wire, Workload, read, salvage, None, row.suffix, row.selector)


def sources(
    scheduler_names: Container[str],
    vendors: Vendors = DEFAULT_VENDORS,
    workloads: WorkloadKinds = _BUILT_IN,
) -> list[Source]:
    reader = pods.Pods(scheduler_names, vendors, table_for(workloads))
    return [
        Source(
            kinds.NODE,
            nodes.NodeObject,
            Node,
            lambda node: nodes.read(node, vendors),
            observed=nodes.observed,
        ),
        Source(kinds.NAMESPACE, wire.Object, Namespace, read_namespace),
        Source(
            kinds.PRIORITY_CLASS,
            limits.PriorityClassObject,
            PriorityClass,
            limits.read_priority_class,
        ),
        Source(
            kinds.BUDGET,
            limits.BudgetObject,
            DisruptionBudget,
            limits.read_budget,
            _from_meta(limits.closed_budget),
        ),
        Source(kinds.RESOURCE_QUOTA, limits.QuotaObject, ResourceQuota, limits.read_quota),
        Source(
            kinds.QUEUE,
            volcano.QueueObject,
            Queue,
            volcano.read_queue,
            volcano.broken_queue,
            volcano.queue_observed,
        ),
        Source(
            kinds.HYPERNODE,
            volcano.HyperNodeObject,
            HyperNode,
            volcano.read_hypernode,
            _from_meta(volcano.broken_hypernode),
            volcano.hypernode_observed,
        ),
        Source(kinds.NUMA_TOPOLOGY, numa.TopologyObject, NumaTopology, numa.read),
        *(_group_source(api, vendors) for api in GROUP_APIS),
        Source(kinds.NODE_WINDOW, windows.WindowObject, NodeWindow, windows.read, windows.salvage),
        Source(
            kinds.NODE_EXCLUSION,
            bad_nodes.ExclusionObject,
            NodeExclusion,
            bad_nodes.read_exclusion,
            observed=bad_nodes.observed,
        ),
        Source(kinds.STORAGE_CLASS, volumes.ClassObject, StorageClass, volumes.read_class),
        Source(kinds.CSI_DRIVER, volumes.DriverObject, CSIDriver, volumes.read_driver),
        Source(kinds.CSI_NODE, volumes.NodeObject, CSINode, volumes.read_node),
        Source(
            kinds.STORAGE_CAPACITY,
            volumes.CapacityObject,
            CSIStorageCapacity,
            volumes.read_capacity,
        ),
        Source(kinds.VOLUME, volumes.VolumeObject, Volume, volumes.read_volume),
        Source(kinds.VOLUME_CLAIM, volumes.ClaimObject, VolumeClaim, volumes.read_claim),
        Source(
            kinds.VOLUME_ATTACHMENT,
            volumes.AttachmentObject,
            VolumeAttachment,
            volumes.read_attachment,
        ),
        Source(kinds.DEVICE_CLASS, dra.ClassObject, DeviceClass, dra.read_class),
        Source(kinds.RESOURCE_SLICE, slices.SliceObject, Slice, slices.read_slice),
        Source(kinds.TAINT_RULE, slices.TaintRuleObject, TaintRule, slices.read_taint_rule),
        Source(
            kinds.RESOURCE_CLAIM,
            dra.ClaimObject,
            Claim,
            dra.read_claim,
            _from_meta(dra.broken_claim),
        ),
        *(_workload_source(row, scheduler_names, reader) for row in table_for(workloads).rows),
        Source(
            kinds.PROVISIONING_REQUEST,
            provisioning.RequestObject,
            ProvisioningRequest,
            provisioning.read,
        ),
        Source(kinds.ROOM_HOLD, holds.HoldObject, RoomHold, holds.read, observed=holds.observed),
        Source(
            kinds.USAGE_RECORD,
            past_use.RecordObject,
            UsageRecord,
            past_use.read,
            observed=past_use.observed,
        ),
        Source(kinds.POD, PodObject, Pod, reader.read, reader.salvage, pods.observed),
    ]

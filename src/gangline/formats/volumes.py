"""Claims, volumes and the storage API's objects, and the patches that start a claim's binding."""

from functools import lru_cache
from sys import intern
from typing import Any, Literal

from gangline.formats import keys, wire
from gangline.formats.mounts import MIGRATED, Disks
from gangline.formats.wire import LabelSelector, Meta, NodeSelectorTerms, Object, Wire
from gangline.model.api import Json
from gangline.model.quantity import LARGEST, Quantity
from gangline.model.selectors import NodeTerm, Requirement, Selector
from gangline.model.volumes import (
    ZONE_LABELS,
    Attachment,
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    Reach,
    StorageClass,
    Traits,
    Volume,
    VolumeAttachment,
    VolumeClaim,
    VolumePhase,
)

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"

_Mode = Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"]


@lru_cache(maxsize=8192)
def _shared(value: Any) -> Any:
    """One object for the equal values that thousands of claims and volumes hold."""
    return value


class _Spec(Disks):
    storage_class_name: str = ""
    access_modes: frozenset[_Mode] = frozenset()
    volume_mode: Literal["Filesystem", "Block"] = "Filesystem"
    volume_attributes_class_name: str = ""


def _traits(meta: Meta, spec: _Spec, selector: Selector = ()) -> Traits:
    name = meta.annotations.get(keys.OLD_CLASS, spec.storage_class_name)
    block, attributes = spec.volume_mode == "Block", spec.volume_attributes_class_name
    traits: Traits = _shared(Traits(name, spec.access_modes, block, attributes, selector))
    return traits


class _Status(Wire):
    phase: VolumePhase = VolumePhase.NONE


class _Requests(Wire):
    requests: dict[str, Quantity] = {}


class _ClaimSpec(_Spec):
    resources: _Requests = _Requests()
    selector: LabelSelector = LabelSelector()
    volume_name: str = ""


class ClaimObject(Object):
    spec: _ClaimSpec = _ClaimSpec()
    status: _Status = _Status()


def read_claim(claim: ClaimObject) -> VolumeClaim:
    meta, spec = claim.metadata, claim.spec
    return VolumeClaim(
        key=meta.key,
        uid=intern(meta.uid),
        traits=_traits(meta, spec, spec.selector.read("spec.selector")),
        size=wire.resources(spec.resources.requests, "spec.resources.requests").get("storage", 0),
        phase=claim.status.phase,
        volume=intern(spec.volume_name),
        bound=bool(spec.volume_name) and keys.BIND_COMPLETED in meta.annotations,
        selected_node=intern(meta.annotations.get(keys.SELECTED_NODE, "")),
        owner=meta.controller.uid if meta.controller else "",
        terminating=meta.deletion_timestamp is not None,
    )


class _Affinity(Wire):
    required: NodeSelectorTerms | None = None


class _Csi(Wire):
    driver: str = ""
    volume_handle: str = ""


class _Reference(Wire):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _VolumeSpec(_Spec):
    capacity: dict[str, Quantity] = {}
    node_affinity: _Affinity = _Affinity()
    claim_ref: _Reference | None = None
    csi: _Csi | None = None


class VolumeObject(Object):
    spec: _VolumeSpec = _VolumeSpec()
    status: _Status = _Status()


def read_volume(volume: VolumeObject) -> Volume:
    meta, spec = volume.metadata, volume.spec
    required, claim, csi = spec.node_affinity.required, spec.claim_ref, spec.csi
    return Volume(
        key=intern(meta.name),
        traits=_traits(meta, spec),
        size=wire.resources(spec.capacity, "spec.capacity").get("storage", 0),
        phase=volume.status.phase,
        reach=_shared(required.read("spec.nodeAffinity.required")) if required else None,
        zones=_shared(_zones(meta)),
        labels=meta.labels,
        claim=intern(claim.uid or f"{claim.namespace}/{claim.name}") if claim else "",
        attachment=Attachment(intern(csi.driver), csi.volume_handle) if csi else spec.attachment(),
        terminating=meta.deletion_timestamp is not None,
    )


def _zones(meta: Meta) -> Selector:
    listed = {key: meta.labels[key].split("__") for key in ZONE_LABELS if key in meta.labels}
    return tuple(Requirement(key, "In", tuple(v)) for key, v in listed.items() if all(v))


class _LabelValues(Wire):
    key: str
    values: tuple[str, ...] = ()


class _TopologyTerm(Wire):
    match_label_expressions: tuple[_LabelValues, ...] = ()


class ClassObject(Object):
    provisioner: str = ""
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"
    allowed_topologies: tuple[_TopologyTerm, ...] = ()


def read_class(source: ClassObject) -> StorageClass:
    provisioner = source.provisioner
    terms = tuple(
        NodeTerm(tuple(Requirement(e.key, "In", e.values) for e in term.match_label_expressions))
        for term in source.allowed_topologies
    )
    return StorageClass(
        key=source.metadata.name,
        driver="" if provisioner == _NO_PROVISIONER else MIGRATED.get(provisioner, provisioner),
        waits=source.volume_binding_mode == "WaitForFirstConsumer",
        reach=terms or None,
    )


class _DriverSpec(Wire):
    storage_capacity: bool = False
    prevent_pod_scheduling_if_missing: bool = False


class DriverObject(Object):
    spec: _DriverSpec = _DriverSpec()


def read_driver(driver: DriverObject) -> CSIDriver:
    spec = driver.spec
    return CSIDriver(
        driver.metadata.name, spec.storage_capacity, spec.prevent_pod_scheduling_if_missing
    )


class CapacityObject(Object):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None


def read_capacity(source: CapacityObject) -> CSIStorageCapacity:
    reach: Reach = ()
    if source.node_topology is not None:
        selector = source.node_topology.read("nodeTopology")
        reach = (NodeTerm(selector),) if selector else None
    total = _bytes(source.capacity, "capacity", LARGEST)
    largest = 0 if source.capacity is None else total
    largest = _bytes(source.maximum_volume_size, "maximumVolumeSize", largest)
    return CSIStorageCapacity(source.metadata.key, source.storage_class_name, reach, largest, total)


def _bytes(size: Quantity | None, field: str, default: int) -> int:
    return default if size is None else wire.resources({"storage": size}, field)["storage"]


class _Allocatable(Wire):
    count: int | None = None


class _NodeDriver(Wire):
    name: str
    allocatable: _Allocatable = _Allocatable()
    topology_keys: tuple[str, ...] | None = None


class _NodeSpec(Wire):
    drivers: tuple[_NodeDriver, ...] | None = None


class NodeObject(Object):
    spec: _NodeSpec = _NodeSpec()


def read_node(node: NodeObject) -> CSINode:
    drivers = node.spec.drivers or ()
    return CSINode(
        node.metadata.name,
        {d.name: min(n, LARGEST) for d in drivers if (n := d.allocatable.count) is not None},
        {d.name: d.topology_keys for d in drivers if d.topology_keys},
        tuple(d.name for d in drivers),
    )


class _Source(Wire):
    persistent_volume_name: str = ""


class _AttachmentSpec(Wire):
    attacher: str = ""
    node_name: str = ""
    source: _Source = _Source()


class AttachmentObject(Object):
    spec: _AttachmentSpec = _AttachmentSpec()


def read_attachment(attachment: AttachmentObject) -> VolumeAttachment:
    spec = attachment.spec
    names = spec.node_name, spec.attacher, spec.source.persistent_volume_name
    return VolumeAttachment(attachment.metadata.name, *map(intern, names))


def select_node(node: str | None) -> Json:
    """The patch that asks for a claim to be provisioned, or with None no longer asks."""
    return {"metadata": {"annotations": {keys.SELECTED_NODE: node}}}


def keep_for(claim: VolumeClaim | None) -> Json:
    """The patch that offers a volume to a claim, or with None takes the offer back."""
    reference = None
    if claim:
        namespace, _, name = claim.key.partition("/")
        reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": claim.uid}
        reference |= {"namespace": namespace, "name": name}
    annotations = {_BOUND_BY_CONTROLLER: "yes" if claim else None}
    return {"metadata": {"annotations": annotations}, "spec": {"claimRef": reference}}

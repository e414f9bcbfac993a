"""Nodes."""

from sys import intern

from gangline.formats import wire
from gangline.formats.hami.locks import locks_in
from gangline.formats.hami.nodes import read_cards
from gangline.formats.hami.registers import Host
from gangline.formats.hami.vendors import Vendors
from gangline.formats.wire import Object, Wire
from gangline.model.nodes import Node
from gangline.model.quantity import Quantity
from gangline.model.selectors import Taint


class _Spec(Wire):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Status(Wire):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[wire.Condition, ...] = ()
    declared_features: tuple[str, ...] = ()


class NodeObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read(node: NodeObject, vendors: Vendors) -> Node:
    meta, status = node.metadata, node.status
    allocatable = wire.resources(status.allocatable, "status.allocatable")
    devices = {name: q for name, q in status.capacity.items() if name in vendors.by_resource}
    capacity = wire.resources(devices, "status.capacity") if status.capacity else allocatable
    return Node(
        key=meta.name,
        allocatable=allocatable,
        labels=meta.labels,
        taints=node.spec.taints,
        cordoned=node.spec.unschedulable,
        ready=all(c.status == "True" for c in status.conditions if c.type == "Ready"),
        created=wire.seconds(meta.creation_timestamp),
        cards=read_cards(
            vendors, Host(meta.name, meta.annotations, capacity, allocatable, meta.labels)
        ),
        features=status.declared_features,
        conditions=tuple(sorted(intern(f"{c.type}={c.status}") for c in status.conditions)),
    )


def observed(node: NodeObject) -> dict[str, str] | None:
    """Its locks change with every bind, so they are kept out of the engine."""
    return locks_in(node.metadata.annotations)

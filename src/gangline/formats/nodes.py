"""Nodes."""

from gangline.formats import wire
from gangline.formats.wire import Object, Wire
from gangline.model.nodes import Node
from gangline.model.quantity import Quantity
from gangline.model.selectors import Taint


class _Spec(Wire):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Condition(Wire):
    type: str = ""
    status: str = ""


class _Status(Wire):
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[_Condition, ...] = ()


class NodeObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read(node: NodeObject) -> Node:
    return Node(
        key=node.metadata.name,
        allocatable=wire.resources(node.status.allocatable, "status.allocatable"),
        labels=node.metadata.labels,
        taints=node.spec.taints,
        cordoned=node.spec.unschedulable,
        ready=all(c.status == "True" for c in node.status.conditions if c.type == "Ready"),
    )

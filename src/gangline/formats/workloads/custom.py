"""Reads a kind that an admin has described in the configuration, by the paths given there."""

from typing import Any

import msgspec
from msgspec.structs import replace

from gangline.formats.wire import Object, Wire
from gangline.formats.workloads import wishes
from gangline.formats.workloads.kubeflow import ReplicaSpec, roles_in
from gangline.formats.workloads.reading import BriefTemplate, Count, Reading
from gangline.model.errors import InvalidError
from gangline.model.policy import CustomKind
from gangline.model.workloads import Workload


def wire_of(kind: CustomKind) -> type:
    """This makes a struct with only the fields that the paths name. Raises InvalidError."""
    leaves: list[tuple[str, object]] = [
        (kind.replica_specs, dict[str, ReplicaSpec]),
        (kind.minimum, Count),
        (kind.queue, str),
        (kind.priority_class, str),
        (kind.suspend, bool),
        *((role.replicas, Count) for role in kind.roles),
        *((role.template, BriefTemplate) for role in kind.roles),
    ]
    tree: dict[str, Any] = {}
    for path, leaf in leaves:
        if path:
            *steps, last = path.split(".")
            node: Any = tree
            for step in steps:
                node = node.setdefault(step, {}) if isinstance(node, dict) else node
            if not isinstance(node, dict) or node.setdefault(last, leaf) != leaf:
                raise InvalidError("", f"the path {path} overlaps another")
    return _struct(tree, Object)


def _struct(tree: dict[str, Any], base: type = Wire) -> type:
    fields: list[tuple[str, Any, Any]] = []
    for name, part in tree.items():
        inner: Any = _struct(part) if isinstance(part, dict) else part
        fields.append((f"at_{name}", inner | None, msgspec.field(name=name, default=None)))
    return msgspec.defstruct("Custom", fields, bases=(base,))


def _at(source: object, path: str) -> Any:
    for step in path.split("."):
        source = getattr(source, f"at_{step}", None)
    return source


def read(kind: CustomKind, source: Object, reading: Reading) -> Workload:
    specs = _at(source, kind.replica_specs) or {}
    roles = roles_in(specs, tuple(kind.replica_specs.split(".")), reading)
    for role in kind.roles:
        replicas = _at(source, role.replicas)
        if template := _at(source, role.template):
            pods, path = 1 if replicas is None else replicas, tuple(role.template.split("."))
            roles.append(reading.role(role.name.lower(), pods, template, path))
    own = wishes.read(source.metadata)
    own = replace(
        own,
        queue=_at(source, kind.queue) or own.queue,
        priority_class=_at(source, kind.priority_class) or own.priority_class,
        minimum=_at(source, kind.minimum) or own.minimum,
    )
    idle = bool(_at(source, kind.suspend))
    return reading.workload(source.metadata, tuple(roles), wishes=own, idle=idle)

"""KAI's PodGroup, for pods that name one which their user wrote."""

from typing import Any

from msgspec.structs import replace

from gangline.formats.wire import Object, Wire
from gangline.formats.workloads import wishes
from gangline.formats.workloads.reading import Count, Reading
from gangline.model.workloads import Role, Workload


class _Topology(Wire):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _Spec(Wire):
    min_member: Count = 1
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    topology_constraint: _Topology = _Topology()
    sub_groups: Any = None


class GroupObject(Object):
    spec: _Spec = _Spec()


def read(source: GroupObject, reading: Reading) -> Workload:
    spec, own = source.spec, wishes.read(source.metadata)
    levels = spec.topology_constraint
    own = replace(
        own,
        queue_hints=(spec.queue, *own.queue_hints),
        priority_class=spec.priority_class_name,
        topology=wishes.label_topology(
            levels.required_topology_level, levels.preferred_topology_level
        ),
        evictable=own.evictable and spec.preemptibility != "non-preemptible",
    )
    role = Role(pods=spec.min_member, minimum=spec.min_member)
    problem = "spec.subGroups is not supported" if spec.sub_groups else ""
    return reading.workload(source.metadata, (role,), wishes=own, problem=problem)

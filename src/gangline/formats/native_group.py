"""Kubernetes' own PodGroup, of `scheduling.k8s.io`."""

from typing import Annotated, Any

import msgspec
from msgspec import Raw

from gangline.formats import keys, runs, wire
from gangline.formats.coscheduling import started
from gangline.formats.pod_wire import PodObject
from gangline.formats.unknown_fields import unknown_field
from gangline.formats.wire import Object, Wire, read_later_as
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.groups import Group, GroupCondition, GroupStatus
from gangline.model.nodes import Topology
from gangline.model.reasons import Reason

SUFFIX = "/native"
SCHEDULED = "PodGroupInitiallyScheduled"
DISRUPTED = "DisruptionTarget"

_PLACED = GroupCondition("Scheduled", "Scheduled", "the group has had its minimum of pods placed")
_ERRORS = (Reason.BIND_FAILED, Reason.INTERNAL_ERROR)


class _Chosen(Wire):
    """Its presence says all."""


class _Gang(Wire):
    min_count: int | None = None


class _Policy(Wire):
    basic: _Chosen | None = None
    gang: _Gang | None = None


class _Level(Wire):
    key: str


class _Constraints(Wire):
    topology: tuple[_Level, ...] = ()


class _Disruption(Wire):
    single: _Chosen | None = None
    all: _Chosen | None = None


class _Spec(Wire):
    scheduling_policy: _Policy = _Policy()
    scheduling_constraints: _Constraints = _Constraints()
    disruption_mode: _Disruption = _Disruption()
    priority_class_name: str = ""
    priority: int | None = None
    preemption_policy: str = ""
    # The template that it was made from, which placement does not need.
    workload_ref: Any = None
    pod_group_template_ref: Any = None
    # `resourceClaims` and `parentCompositePodGroupName` are left out, and so refused by name.


class _Status(Wire):
    conditions: tuple[wire.ExplainedCondition, ...] = ()


class GroupObject(Object):
    spec: Annotated[Json, read_later_as(_Spec)] = {}
    status: _Status = _Status()


def group_name(pod: PodObject) -> str | None:
    group = pod.spec.scheduling_group
    return group.pod_group_name if group else None


def read(source: GroupObject) -> Group:
    """Raises InvalidError."""
    meta, spec = source.metadata, wire.decode(msgspec.json.encode(source.spec), _Spec, "spec")
    unknown = unknown_field(source.spec, _Spec)
    return Group(
        key=meta.key + SUFFIX,
        uid=meta.uid,
        created=wire.seconds(meta.creation_timestamp),
        minimum=1 if unknown else _minimum(spec),
        queue=meta.annotations.get(keys.QUEUE_NAME, ""),
        # Users cannot annotate a group that the Job controller makes for them.
        pods_name_queue=keys.QUEUE_NAME not in meta.annotations,
        priority_class=spec.priority_class_name,
        priority=spec.priority,
        may_evict=spec.preemption_policy != "Never",
        topology=_topology(spec.scheduling_constraints),
        evictable=not unknown,
        indivisible=spec.disruption_mode.all is not None,
        unsupported=unknown and f"spec.{unknown}",
        options=runs.options(meta),
        started=started(meta, _PLACED in observed(source).conditions),
    )


def _minimum(spec: _Spec) -> int:
    policy, mode = spec.scheduling_policy, spec.disruption_mode
    if (policy.basic is None) == (policy.gang is None):
        raise InvalidError("spec.schedulingPolicy", "needs exactly one of basic and gang")
    if mode.all is not None and (mode.single is not None or policy.gang is None):
        raise InvalidError("spec.disruptionMode", "all goes only with a gang, and without single")
    minimum = policy.gang.min_count if policy.gang else 1
    if minimum is None or minimum < 1:
        raise InvalidError("spec.schedulingPolicy.gang.minCount", "must be at least 1")
    return minimum


def _topology(constraints: _Constraints) -> Topology | None:
    levels = constraints.topology
    if len(levels) > 1 or not all(level.key for level in levels):
        raise InvalidError("spec.schedulingConstraints.topology", "may name only one node label")
    return Topology(tier_name=levels[0].key) if levels else None


def broken(body: Raw | bytes, error: InvalidError) -> Group:
    meta = wire.identify(body)
    key, queue = meta.key + SUFFIX, meta.annotations.get(keys.QUEUE_NAME, "")
    return Group(key=key, uid=meta.uid, queue=queue, evictable=False, problem=str(error))


def observed(source: GroupObject) -> GroupStatus:
    """This gives its conditions the types that our Events have."""
    by_type, conditions = {each.type: each for each in source.status.conditions}, []
    if said := by_type.get(SCHEDULED):
        waits = GroupCondition("Unschedulable", said.message.partition(":")[0], said.message)
        conditions.append(_PLACED if said.status == "True" else waits)
    if (said := by_type.get(DISRUPTED)) and said.status == "True":
        conditions.append(GroupCondition(DISRUPTED, said.reason, said.message))
    return GroupStatus("", 0, 0, 0, tuple(conditions))


def report(ours: GroupStatus, before: GroupStatus | None, *_: int) -> GroupStatus:
    """Once scheduled, it stays so. It is a disruption target until it is whole again."""
    conditions = before.conditions if before else ()
    if any(each.type == _PLACED.type for each in ours.conditions):
        conditions = (_PLACED,)
    elif ours.conditions and _PLACED not in conditions:
        conditions = (*ours.conditions, *(each for each in conditions if each.type == DISRUPTED))
    return GroupStatus("", 0, 0, 0, conditions)


def status_patch(report: GroupStatus, before: GroupStatus | None, _: str, now: float) -> Json:
    """This is a strategic patch, so that conditions which we do not write stay."""
    old, new = ({each.type for each in s.conditions} if s else set() for s in (before, report))
    conditions = []
    for kind, cause, message in report.conditions:
        if kind != DISRUPTED:
            reason = "SchedulerError" if cause in _ERRORS else kind
            condition = _condition(SCHEDULED, kind == _PLACED.type, reason, message, now)
            if kind in old:
                del condition["lastTransitionTime"]
            conditions.append(condition)
    if DISRUPTED in old - new:
        conditions.append(_condition(DISRUPTED, False, "Scheduled", "it is whole again", now))
    return {"conditions": conditions}


def preempted_patch(message: str, now: float) -> Json:
    return {"conditions": [_condition(DISRUPTED, True, "PreemptionByScheduler", message, now)]}


def _condition(kind: str, holds: bool, reason: str, message: str, now: float) -> Json:
    fields = {"type": kind, "status": str(holds), "reason": reason, "message": message}
    return fields | {"lastTransitionTime": wire.timestamp(now)}

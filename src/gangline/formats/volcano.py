"""Volcano's PodGroup, Queue and HyperNode."""

from typing import Literal

import re2
from msgspec import Raw

from gangline.formats import keys, pool_quotas, runs, wire
from gangline.formats.coscheduling import started
from gangline.formats.limits import charge
from gangline.formats.pod_wire import Condition
from gangline.formats.wire import LabelSelector, Meta, Object, Wire
from gangline.formats.workloads.wishes import tier_topology
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.groups import (
    Group,
    GroupCondition,
    GroupStatus,
    Queue,
    SubgroupPolicy,
    TaskTopology,
)
from gangline.model.nodes import HyperNode, Topology
from gangline.model.policy import ROOT
from gangline.model.quantity import CPU, MEMORY, Quantity
from gangline.model.selectors import NodeTerm, Requirement

_LONGEST_TASK_LIST = 10_000

READY = "tasks in gang are ready to be scheduled"
_MAX_PATTERN = 1024


class _Topology(Wire):
    mode: Literal["hard", "soft", ""] = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""

    def read(self, field: str) -> Topology:
        if self.highest_tier_name and self.highest_tier_allowed is not None:
            raise InvalidError(field, "sets both highestTierAllowed and highestTierName")
        return Topology(self.mode != "soft", self.highest_tier_allowed, self.highest_tier_name)


class _Subgroups(Wire):
    name: str = ""
    label_selector: LabelSelector = LabelSelector()
    match_label_keys: tuple[str, ...] = ()
    sub_group_size: int = 1
    min_sub_groups: int = 0
    network_topology: _Topology | None = None

    def read(self, field: str) -> SubgroupPolicy:
        topology = self.network_topology
        return SubgroupPolicy(
            self.name,
            self.label_selector.read(f"{field}.labelSelector"),
            self.match_label_keys,
            max(self.sub_group_size, 1),
            self.min_sub_groups,
            topology.read(f"{field}.networkTopology") if topology else None,
        )


class _GroupSpec(Wire):
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: dict[str, Quantity] = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: _Topology | None = None
    sub_group_policy: tuple[_Subgroups, ...] = ()


class _GroupStatus(Wire):
    phase: str = ""
    conditions: tuple[Condition, ...] | None = None
    running: int = 0
    succeeded: int = 0
    failed: int = 0


class GroupObject(Object):
    spec: _GroupSpec = _GroupSpec()
    status: _GroupStatus = _GroupStatus()


def read_group(source: GroupObject) -> Group:
    meta, spec, phase = source.metadata, source.spec, source.status.phase
    if spec.min_member < 0:
        raise InvalidError("spec.minMember", f"{spec.min_member} is negative")
    tasks = {task: pods for task, pods in spec.min_task_member.items() if pods > 0}
    # Volcano's job controller repeats each amount under the keys of a ResourceQuota.
    limits = {
        name.removeprefix("limits."): amount
        for name, amount in spec.min_resources.items()
        if name.startswith("limits.")
    } | wire.json_annotation(meta.annotations, keys.MIN_LIMITS, dict[str, Quantity])
    minimums = {
        name: units
        for name, units in charge(spec.min_resources, "spec.minResources").items()
        if units and not name.startswith(("requests.", "limits.", "count/"))
    }
    wait = next((key for key in keys.MAX_WAIT if key in meta.annotations), "")
    seconds = (
        wire.duration(meta.annotations[wait], f"metadata.annotations[{wait}]") if wait else 0.0
    )
    topology = spec.network_topology
    return Group(
        key=meta.key,
        uid=meta.uid,
        created=wire.seconds(meta.creation_timestamp),
        controller=meta.controller.key if meta.controller else "",
        minimum=spec.min_member,
        task_minimums=tasks if sum(tasks.values()) <= spec.min_member else {},
        min_resources=minimums,
        min_limits=charge(limits, "spec.minResources"),
        queue=spec.queue,
        priority_class=spec.priority_class_name,
        topology=topology.read("spec.networkTopology") if topology else tier_topology(meta),
        subgroups=tuple(
            policy.read(f"spec.subGroupPolicy[{i}]")
            for i, policy in enumerate(spec.sub_group_policy)
        ),
        task_topology=_task_topology(meta),
        evictable=wire.is_true((meta.labels | meta.annotations).get(keys.PREEMPTABLE, "true")),
        max_wait_seconds=seconds,
        options=runs.options(meta),
        admitted=phase not in ("", "Pending"),
        started=started(meta, phase == "Running"),
        domain=meta.annotations.get(keys.DOMAIN, ""),
    )


def _task_topology(meta: Meta) -> TaskTopology | None:
    """Commas part the tasks of a set, and semicolons the sets."""
    stating = keys.TASK_AFFINITY, keys.TASK_ANTI_AFFINITY, keys.TASK_ORDER
    if meta.annotations.keys().isdisjoint(stating):
        return None

    def names(text: str) -> list[str]:
        return list(filter(None, map(str.strip, text.split(","))))

    for key in stating:
        if len(meta.annotations.get(key, "")) > _LONGEST_TASK_LIST:
            problem = f"is longer than {_LONGEST_TASK_LIST:,} characters"
            raise InvalidError(f"metadata.annotations[{key}]", problem)
    near, apart = (
        tuple(frozenset(names(part)) for part in meta.annotations.get(key, "").split(";") if part)
        for key in (keys.TASK_AFFINITY, keys.TASK_ANTI_AFFINITY)
    )
    order = names(meta.annotations.get(keys.TASK_ORDER, ""))
    places = {task: -place for place, task in enumerate(reversed(order), 1)}
    return TaskTopology(near, apart, places) if near or apart or places else None


class _Place(Wire):
    queue: str = ""
    parent: str = ""


class _Placed(Wire):
    spec: _Place = _Place()


def _place(body: Raw | bytes) -> _Place:
    """A malformed group or queue keeps its place, or its pods would drop out of their quota."""
    try:
        return wire.decode(body, _Placed).spec
    except InvalidError:
        return _Place()


def broken_group(body: Raw | bytes, error: InvalidError) -> Group:
    meta, queue = wire.identify(body), _place(body).queue
    return Group(key=meta.key, uid=meta.uid, queue=queue, evictable=False, problem=str(error))


def group_observed(source: GroupObject) -> GroupStatus:
    status = source.status
    conditions = tuple(GroupCondition(c.type, c.cause, c.message) for c in status.conditions or ())
    return GroupStatus(status.phase, status.running, status.succeeded, status.failed, conditions)


def group_report(ours: GroupStatus, before: GroupStatus | None, *_: int) -> GroupStatus:
    """As under Volcano, a group that has stopped running reads Pending before it reads Inqueue."""
    stopped = ours.phase == "Inqueue" and before and before.phase in ("Running", "Unknown")
    return ours._replace(phase="Pending") if stopped else ours


def group_status_patch(
    report: GroupStatus, before: GroupStatus | None, transition: str, now: float
) -> Json:
    status = report.without_conditions()
    if report.conditions != (before.conditions if before else ()):
        status["conditions"] = [
            {
                "type": name,
                "status": "True",
                "reason": READY if name == "Scheduled" else "NotEnoughResources",
                "message": message,
                "transitionID": transition,
                "lastTransitionTime": wire.timestamp(now),
            }
            for name, _, message in report.conditions
        ]
    return status


class _NodeGroups(Wire):
    required_during_scheduling_ignored_during_execution: tuple[str, ...] = ()
    preferred_during_scheduling_ignored_during_execution: tuple[str, ...] = ()


class _QueueAffinity(Wire):
    node_group_affinity: _NodeGroups = _NodeGroups()
    node_group_anti_affinity: _NodeGroups = _NodeGroups()


class _Guarantee(Wire):
    resource: dict[str, Quantity] = {}


class _QueueSpec(Wire):
    weight: int = 1
    priority: int = 0
    parent: str = ""
    capability: dict[str, Quantity] = {}
    deserved: dict[str, Quantity] = {}
    guarantee: _Guarantee = _Guarantee()
    reclaimable: bool = True
    affinity: _QueueAffinity = _QueueAffinity()
    dequeue_strategy: Literal["fifo", "traverse", ""] = ""


class _QueueStatus(Wire):
    state: str = ""
    allocated: dict[str, Quantity] = {}


class QueueObject(Object):
    spec: _QueueSpec = _QueueSpec()
    status: _QueueStatus = _QueueStatus()


def read_queue(source: QueueObject) -> Queue:
    spec = source.spec
    if spec.weight < 0:
        raise InvalidError("spec.weight", f"{spec.weight} is negative")
    liked, shunned = spec.affinity.node_group_affinity, spec.affinity.node_group_anti_affinity
    required = liked.required_during_scheduling_ignored_during_execution
    preferred = liked.preferred_during_scheduling_ignored_during_execution
    barred = shunned.required_during_scheduling_ignored_during_execution
    disliked = shunned.preferred_during_scheduling_ignored_during_execution
    allowed = (*required, *preferred, *disliked) if required or preferred else ()
    pools = pool_quotas.read(source.metadata.annotations)
    return Queue(
        key=source.metadata.name,
        parent=spec.parent,
        weight=spec.weight or 1,
        priority=spec.priority,
        capability={
            name: units
            for name, units in charge(spec.capability, "spec.capability").items()
            if units or name not in (CPU, MEMORY)
        }
        | pools["capability"],
        deserved=charge(spec.deserved, "spec.deserved") | pools["deserved"],
        guarantee=charge(spec.guarantee.resource, "spec.guarantee.resource") | pools["guarantee"],
        # Volcano's root says false, which protects nothing: no queue is outside it.
        reclaimable=spec.reclaimable or source.metadata.name == ROOT,
        open=source.status.state in ("", "Open"),
        namespaces=namespaces_of(source.metadata),
        rules=runs.queue_rules(source.metadata.annotations),
        fifo=spec.dequeue_strategy == "fifo",
        nodes=tuple(
            Requirement(keys.NODE_GROUP, operator, names)
            for operator, names in (("In", allowed), ("NotIn", barred))
            if names
        ),
        node_preferences=tuple(
            (weight, NodeTerm((Requirement(keys.NODE_GROUP, "In", names),)))
            for weight, names in ((100, required), (50, preferred), (-50, disliked))
            if names
        ),
    )


def namespaces_of(queue: Meta) -> tuple[str, ...] | None:
    """This returns the patterns of the namespaces that may use a queue, or None if all may."""
    text = queue.annotations.get(keys.QUEUE_NAMESPACES)
    return None if text is None else tuple(text.replace(",", " ").split())


def broken_queue(body: Raw | bytes, error: InvalidError) -> Queue:
    meta, parent = wire.identify(body), _place(body).parent
    users = namespaces_of(meta)
    return Queue(
        key=meta.name, parent=parent, reclaimable=False, namespaces=users, problem=str(error)
    )


def queue_observed(source: QueueObject) -> dict[str, Quantity]:
    return source.status.allocated


class _Exact(Wire):
    name: str = ""


class _Regex(Wire):
    pattern: str = ""


class _MemberSelector(Wire):
    exact_match: _Exact | None = None
    regex_match: _Regex | None = None
    label_match: LabelSelector | None = None


class _Member(Wire):
    type: Literal["Node", "HyperNode"]
    selector: _MemberSelector = _MemberSelector()


class _HyperNodeSpec(Wire):
    tier: int
    tier_name: str = ""
    members: tuple[_Member, ...] = ()


class _HyperNodeStatus(Wire):
    node_count: int = 0
    conditions: tuple[Condition, ...] = ()


class HyperNodeObject(Object):
    spec: _HyperNodeSpec
    status: _HyperNodeStatus = _HyperNodeStatus()


def read_hypernode(source: HyperNodeObject) -> HyperNode:
    children: list[str] = []
    names: list[str] = []
    patterns, selectors, problems = [], [], []
    for i, member in enumerate(source.spec.members):
        field, selector = f"spec.members[{i}].selector", member.selector
        exact, regex, labels = selector.exact_match, selector.regex_match, selector.label_match
        if [exact, regex, labels].count(None) != 2:
            problems.append(f"{field}: needs exactly one of exactMatch, regexMatch and labelMatch")
        elif exact:
            (children if member.type == "HyperNode" else names).append(exact.name)
        elif member.type == "HyperNode":
            problems.append(f"{field}: a HyperNode member can only be named by exactMatch")
        elif regex and (problem := _bad_pattern(regex.pattern)):
            problems.append(f"{field}.regexMatch.pattern: {problem}")
        elif regex:
            patterns.append(regex.pattern)
        elif labels and (requirements := labels.read(f"{field}.labelMatch")):
            selectors.append(requirements)
    return HyperNode(
        source.metadata.name,
        source.spec.tier,
        source.spec.tier_name,
        tuple(children),
        tuple(names),
        tuple(patterns),
        tuple(selectors),
        problem=problems[0] if problems else "",
    )


def _bad_pattern(pattern: str) -> str:
    if len(pattern) > _MAX_PATTERN:
        return f"is longer than {_MAX_PATTERN} characters"
    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(pattern, options)
    except re2.error as error:
        detail = error.args[0]
        return detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
    return ""


def broken_hypernode(meta: Meta, error: InvalidError) -> HyperNode:
    return HyperNode(meta.name, 0, problem=str(error))


def hypernode_observed(source: HyperNodeObject) -> tuple[int, str]:
    """Its node count, and what is wrong with it."""
    unready = (c for c in source.status.conditions if c.type == "Ready" and c.status == "False")
    return source.status.node_count, next((condition.message for condition in unready), "")

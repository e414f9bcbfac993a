"""Pods."""

import re
from collections.abc import Container as Names
from collections.abc import Mapping
from contextlib import suppress
from sys import intern
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gangline.formats import keys, mounts, runs, terms, wire
from gangline.formats.bad_nodes import failed_for
from gangline.formats.dra import pod_claims
from gangline.formats.group_apis import GROUP_APIS
from gangline.formats.hami.pods import PodCards
from gangline.formats.hami.vendors import Vendors
from gangline.formats.pod_wire import Condition, Container, PodObject, PodSpec, PodStatus
from gangline.formats.shapes import Shapes
from gangline.formats.workloads.table import Table
from gangline.formats.workloads.wishes import tier_topology
from gangline.model import quantity
from gangline.model.errors import InvalidError
from gangline.model.groups import SYSTEM_CLASSES
from gangline.model.pods import Phase, Pod, Shape
from gangline.model.reasons import Reason, Refusal
from gangline.model.runs import least_time

_CRITICAL_PRIORITY = 2_000_000_000
GENERATED_GROUP = "/podgroup-"  # later pods of the same owner may get no such group
_FINISHED = (Phase.SUCCEEDED, Phase.FAILED)
_FIXED_OWNERS = ("DaemonSet", "Node")  # their pods come straight back to the same node
_SERVICE_OWNERS = (*_FIXED_OWNERS, "ReplicaSet", "StatefulSet", "ReplicationController")
_OPTIONS = frozenset(
    (
        keys.TASK_PRIORITY,
        keys.PREEMPTABLE,
        keys.COOLDOWN,
        keys.TOPOLOGY_MODE,
        keys.TOPOLOGY_TIER,
        *runs.OPTION_KEYS,
        keys.LAST_CHECKPOINT,
        keys.ENDS_AT,
        keys.BACKFILLED_UNTIL,
    )
)
# How Spark, Ray and Kubeflow label the pod that the rest of a job cannot do without.
_ROLE_LABELS = frozenset(
    (
        "spark-role",
        "ray.io/node-type",
        "training.kubeflow.org/job-role",
        "training.kubeflow.org/replica-type",
    )
)
_LEADERS = frozenset(("driver", "head", "master", "chief", "launcher", "mpimaster"))
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)


class Observed(NamedTuple):
    """What a waiting pod's status says."""

    reason: str
    cause: str  # what the message starts with; only a new cause is worth an Event
    message: str
    nominated: str


class Pods:
    """This reader turns Pod objects into model values. Pods that ask alike share one shape."""

    def __init__(self, scheduler_names: Names[str], vendors: Vendors, table: Table) -> None:
        self._table = table
        self._scheduler_names = scheduler_names
        self._cards = PodCards(vendors)
        self._shapes = Shapes(self._cards)

    def shape(self, source: PodObject) -> Shape:
        return self._shapes.read(source)

    def read(self, source: PodObject) -> Pod:
        """Raises InvalidError for what an API server would have refused."""
        meta, spec, status = source.metadata, source.spec, source.status
        labels, annotations, namespace = meta.labels, meta.annotations, intern(meta.namespace)
        ours, incumbent, group = spec.scheduler_name in self._scheduler_names, False, ""
        for api in GROUP_APIS:
            if name := api.group_name(source):
                group = f"{namespace}/{name}{api.suffix}"
                # A member left to kube-scheduler shows only that its author forgot the name.
                named = spec.scheduler_name not in ("", "default-scheduler")
                # A name that nobody serves leaves a pod untouched, and proves nothing.
                said = status.condition("PodScheduled")
                served = bool(spec.node_name or (said and said.reason != "SchedulingGated"))
                incumbent = api.incumbent and named and served and not ours
                break
        owner = meta.controller if meta.owner_references else None
        owner_kind = owner.kind if owner else ""
        critical = (
            spec.priority >= _CRITICAL_PRIORITY
            or spec.priority_class_name in SYSTEM_CLASSES
            or namespace == "kube-system"
        )
        scheduled = status.condition("PodScheduled") if spec.node_name else None
        disruption = status.condition("DisruptionTarget") if spec.node_name else None
        started = status.start_time or (scheduled.last_transition_time if scheduled else None)
        index = labels.get(keys.COMPLETION_INDEX) or meta.name.rpartition("-")[2]
        task = annotations.get(keys.TASK) or labels.get(keys.TASK, "")
        shape = self._shapes.read(source)
        gates = tuple([gate.name for gate in spec.scheduling_gates])
        has_claims = spec.resource_claims or status.extended_resource_claim_status
        pod = Pod(
            uid=meta.uid,
            namespace=namespace,
            name=meta.name,
            shape=shape,
            labels=labels,
            created=wire.seconds(meta.creation_timestamp),
            ours=ours,
            incumbent=incumbent,
            group=intern(group),
            membership=self._table.membership(
                meta, ours and (not group or GENERATED_GROUP in group)
            ),
            task=task,
            rank=int(index) if index.isdecimal() and len(index) < 10 else 0,
            priority=spec.priority,
            task_priority=spec.priority,
            queue=annotations.get(keys.QUEUE_NAME, ""),
            mounts=mounts.read(meta, spec.volumes) if spec.volumes else (),
            gates=gates,
            uses_queue_gate=annotations.get(keys.QUEUE_GATE) == "true" or keys.QUEUE_GATE in gates,
            claims=pod_claims(source) if has_claims else (),
            consumes=_consumes(annotations),
            refusal=shape.refusal,
            terms=terms.read(namespace, annotations) if ours and spec.node_name else None,
            node=intern(spec.node_name),
            nominated=status.nominated_node_name,
            grants=self._cards.held(source),
            phase=status.phase,
            terminating=meta.deletion_timestamp is not None,
            started=wire.seconds(started),
            ended=_ended(status) if status.phase in _FINISHED else 0.0,
            disrupted=disruption.reason if disruption and disruption.status == "True" else "",
            may_evict=spec.preemption_policy != "Never",
            evictable=not critical and owner_kind not in _FIXED_OWNERS,
            run_seconds=max(spec.active_deadline_seconds, 0),
            deadline_seconds=max(spec.active_deadline_seconds, 0),
            grace_seconds=max(spec.termination_grace_period_seconds, 0),
            failed_for=failed_for(source) if status.phase is Phase.FAILED else "",
            endless=owner_kind in _SERVICE_OWNERS,
            leads=_leads(labels, task),
            owner=owner.uid if owner and owner_kind == "Pod" else "",
            replaceable=owner is not None,
            maker=self._maker(meta, owner) if owner and ours else "",
            controller=intern(owner.key) if owner else "",
        )
        if _OPTIONS.isdisjoint(annotations) and _OPTIONS.isdisjoint(labels):
            return pod
        try:
            return _with_options(pod, meta)
        except InvalidError as error:
            return _invalid(pod, error)

    def _maker(self, meta: wire.Meta, controller: wire.Owner) -> str:
        found = self._table.owner(meta)
        name = found[1] + found[0].suffix if found else controller.uid
        return intern(f"{meta.namespace}/{name}")

    def salvage(self, body: Raw | bytes, error: InvalidError) -> Pod:
        """What can be read of a malformed pod, above all the room that it takes."""
        whole = msgspec.json.decode(body)
        spec, status = _part(whole, "spec"), _part(whole, "status")
        known = {name: spec[name] for name in ("nodeName", "schedulerName") if name in spec}
        source = PodObject(
            wire.identify(body),
            replace(
                _leniently(known, PodSpec),
                containers=_readable_containers(spec.get("containers")),
                init_containers=_readable_containers(spec.get("initContainers")),
            ),
            _leniently({"phase": status.get("phase")}, PodStatus),
        )
        return _invalid(self.read(source), error)


def observed(source: PodObject) -> Observed | None:
    if source.spec.node_name:
        return None
    said = source.status.condition("PodScheduled") or Condition()
    return Observed(said.reason, said.cause, said.message, source.status.nominated_node_name)


def _ended(status: PodStatus) -> float:
    """This is 0 unless every container says when it ended."""
    states = (each.state.terminated for each in status.container_statuses)
    times = [wire.seconds(state.finished_at if state else None) for state in states]
    return max(times) if times and min(times) > 0 else 0.0


def _consumes(annotations: Mapping[str, str]) -> str:
    """We never write the deprecated key, so whatever it names is somebody else's request."""
    if keys.CONSUMES_REQUEST_DEPRECATED in annotations:
        return keys.CONSUMES_REQUEST_DEPRECATED
    return annotations.get(keys.CONSUMES_REQUEST, "")


def _leads(labels: Mapping[str, str], task: str) -> bool:
    roles = (labels[key] for key in _ROLE_LABELS.intersection(labels))
    return task in _LEADERS or any(role.lower() in _LEADERS for role in roles)


def _invalid(pod: Pod, error: InvalidError) -> Pod:
    return replace(pod, refusal=Refusal(Reason.INVALID, str(error)), evictable=False)


def _with_options(pod: Pod, meta: wire.Meta) -> Pod:
    given = meta.labels | meta.annotations
    options: dict[str, Any] = {}

    def field(key: str) -> str:
        return f"metadata.{'annotations' if key in meta.annotations else 'labels'}[{key}]"

    def integer(key: str) -> int:
        if not _INTEGER.fullmatch(given[key]):
            raise InvalidError(field(key), f"{given[key][:80]!r} is not a whole number")
        return int(given[key])

    if keys.PREEMPTABLE in given:
        options["evictable"] = pod.evictable and wire.is_true(given[keys.PREEMPTABLE])
    if cooldown := meta.labels.get(keys.COOLDOWN) or given.get(keys.COOLDOWN):
        options["cooldown_seconds"] = wire.duration(cooldown, field(keys.COOLDOWN))
    if keys.TASK_PRIORITY in given:
        options["task_priority"] = integer(keys.TASK_PRIORITY)
    stated = options["options"] = runs.options(meta)
    options["run_seconds"] = least_time(stated.run_seconds or 0, pod.run_seconds)
    for name, key in (("checkpointed", keys.LAST_CHECKPOINT), ("ends_at", keys.ENDS_AT)):
        if key in given and pod.node:
            options[name] = wire.moment(given[key], field(key))
    if keys.BACKFILLED_UNTIL in given and pod.node:
        options["backfilled_until"] = integer(keys.BACKFILLED_UNTIL)
    return replace(pod, topology=tier_topology(meta), **options)


def _part(value: object, name: str) -> dict[str, Any]:
    part = value.get(name) if isinstance(value, dict) else None
    return part if isinstance(part, dict) else {}


def _leniently(value: object, struct: type[wire.T]) -> wire.T:
    try:
        return msgspec.convert(value, struct)
    except msgspec.ValidationError:
        return struct()


def _readable_containers(containers: object) -> tuple[Container, ...]:
    readable = []
    if isinstance(containers, list):
        for container in containers:
            requests: dict[str, quantity.Quantity] = {}
            for name, value in _part(_part(container, "resources"), "requests").items():
                with suppress(ValueError):
                    quantity.amount(name, str(value))
                    requests[name] = str(value)
            sidecar = isinstance(container, dict) and container.get("restartPolicy") == "Always"
            readable.append(Container("", wire.Requirements(requests), "Always" if sidecar else ""))
    return tuple(readable)

"""The JSON of Volcano's extender protocol: the fields that have a meaning here."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from gangline.formats import wire
from gangline.formats.documents import printable
from gangline.model.api import Json
from gangline.model.pods import Phase, Pod
from gangline.model.quantity import CPU, MEMORY, PODS, Resources, add

T = TypeVar("T")

_PENDING, _BOUND, _RUNNING, _RELEASING = 1, 16, 32, 64  # of TaskStatus
_READY, _NOT_READY = 1, 2
_LONGEST_TEXT = 200
_LARGEST_SCORE = 1e6


def _resource(amounts: Resources) -> Json:
    """Volcano counts memory in bytes, pods singly, and everything else in thousandths."""
    scalars = {r: n * (1 if r == PODS else 1000) for r, n in amounts.items()}
    return {
        "MilliCPU": amounts.get(CPU, 0),
        "Memory": amounts.get(MEMORY, 0),
        "ScalarResources": {r: n for r, n in scalars.items() if r not in (CPU, MEMORY)},
    }


def task_info(pod: Pod, job: str, node: str = "", whole: Raw | None = None) -> Json:
    """Without the `whole` pod, a stub with its name and labels stands for it."""
    requests, status = _resource(pod.shape.requests), _BOUND if node else _PENDING
    if pod.terminating or pod.phase is Phase.RUNNING:
        status = _RELEASING if pod.terminating else _RUNNING
    meta = {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid, "labels": pod.labels}
    return {
        "UID": pod.uid,
        "Job": job,
        "Name": pod.name,
        "Namespace": pod.namespace,
        "TaskRole": pod.task,
        "Resreq": requests,
        "InitResreq": requests,
        "NodeName": node,
        "Status": status,
        "Priority": pod.task_priority,
        "Preemptable": pod.evictable,
        "BestEffort": not any(n for r, n in pod.shape.requests.items() if r != PODS),
        "Pod": {"metadata": meta} if whole is None else whole,
    }


def node_info(
    name: str, whole: Raw, ready: bool, allocatable: Resources, pods: Iterable[tuple[Pod, str]]
) -> Raw:
    """`pods` has each pod on the node, with its job's name."""
    used, leaving, idle, tasks = dict[str, int](), dict[str, int](), dict(allocatable), {}
    for pod, job in pods:
        tasks[pod.key] = task_info(pod, job, name)
        add(used, pod.shape.requests)
        if pod.terminating:
            add(leaving, pod.shape.requests)
    idle = {resource: units - used.get(resource, 0) for resource, units in idle.items()}
    total = _resource(allocatable) | {"MaxTaskNum": allocatable.get(PODS, 0)}
    info = {
        "Name": name,
        "Node": whole,
        "State": {"Phase": _READY if ready else _NOT_READY},
        "Allocatable": total,
        "Capacity": total,
        "Idle": _resource(idle),
        "Used": _resource(used),
        "Releasing": _resource(leaving),
        "Pipelined": _resource({}),
        "ResourceUsage": {},  # never nil under Volcano, so an extender need not check
        "Tasks": tasks,
    }
    return Raw(msgspec.json.encode(info))


def job_info(name: str, queue: str, priority: int, minimum: int, pods: Iterable[Pod]) -> Json:
    total, tasks = dict[str, int](), {}
    for pod in pods:
        tasks[pod.uid] = task_info(pod, name)
        add(total, pod.shape.requests)
    namespace, _, short = name.partition("/")
    spec = {"minMember": minimum, "queue": queue}
    return {
        "UID": name,
        "Name": short,
        "Namespace": namespace,
        "Queue": queue,
        "Priority": priority,
        "MinAvailable": minimum,
        "Tasks": tasks,
        "TotalRequest": _resource(total),
        "Allocated": _resource({}),
        "PodGroup": {"metadata": {"name": short, "namespace": namespace}, "spec": spec},
    }


class _Spec(wire.Wire):
    containers: tuple[wire.Container, ...] = ()
    init_containers: tuple[wire.Container, ...] = ()


class _Pod(wire.Wire):
    spec: _Spec = _Spec()


def resources_named(pod: bytes) -> set[str]:
    spec = wire.decode(pod, _Pod).spec
    stated = (each.resources for each in (*spec.containers, *spec.init_containers))
    return {name for each in stated for name in (*each.requests, *each.limits)}


class _Predicate(Struct):
    status: str | None = None


class _Priorities(Struct):
    nodescore: dict[str, float] | None = None
    errormessage: str | None = None


class _Vote(Struct):
    status: int = 0


def _decode(reply: bytes, struct: type[T]) -> T:
    """Go matches a field's name in any case, and extenders rely on that. Raises ValueError."""
    try:
        fields = msgspec.json.decode(reply, type=dict[str, object] | None) or {}
        return msgspec.convert({name.lower(): value for name, value in fields.items()}, struct)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("its answer is malformed") from None


def objection(reply: bytes) -> str:
    """This is why a predicate refuses the node, or empty. Its code changes nothing here."""
    return printable((_decode(reply, _Predicate).status or "")[:_LONGEST_TEXT])


def scores(reply: bytes) -> Mapping[str, float]:
    answer = _decode(reply, _Priorities)
    if answer.errormessage or answer.nodescore is None:
        raise ValueError(printable((answer.errormessage or "it gave no scores")[:_LONGEST_TEXT]))
    most = _LARGEST_SCORE
    return {node: min(max(score, -most), most) for node, score in answer.nodescore.items()}


def rejects(reply: bytes) -> bool:
    return _decode(reply, _Vote).status < 0

"""Kubernetes' rule for how much of a node a pod takes."""

from collections.abc import Collection, Mapping

from gangline.formats import wire
from gangline.formats.pod_wire import ClaimCost, Container, PodObject
from gangline.model.quantity import CPU, MEMORY, PODS, Quantity, Resources, add


def pod_requests(pod: PodObject, uncounted: Collection[str] = ()) -> dict[str, int]:
    """Raises InvalidError."""
    spec, total = pod.spec, _of_containers(pod, uncounted)
    if spec.node_name:
        for cost in pod.status.node_allocatable_resource_claim_statuses:
            add(total, _claim_cost(cost))
    _apply_pod_level(pod, total)
    add(total, wire.resources(spec.overhead, "spec.overhead"))
    return {name: units for name, units in total.items() if units} | {PODS: 1}


def pod_level_spare(pod: PodObject, uncounted: Collection[str]) -> dict[str, int]:
    """Pod-level requests must cover what the pod's devices cost, which can be this much."""
    stated = _pod_level(pod.spec.resources.requests, "spec.resources.requests")
    used = _of_containers(pod, uncounted) if stated else {}
    return {name: units - used.get(name, 0) for name, units in stated.items()}


def _of_containers(pod: PodObject, uncounted: Collection[str]) -> dict[str, int]:
    spec = pod.spec
    total: dict[str, int] = {}
    peak: dict[str, int] = {}
    # An init container runs beside the sidecars that started before it.
    for i, container in enumerate(spec.init_containers):
        asked = _asked(pod, container, f"spec.initContainers[{i}]", uncounted, container.is_sidecar)
        if container.is_sidecar:
            add(total, asked)
        else:
            add(asked, total)
            _raise_to(peak, asked)
    for i, container in enumerate(spec.containers):
        add(total, _asked(pod, container, f"spec.containers[{i}]", uncounted, resizable=True))
    _raise_to(total, peak)
    return total


def _claim_cost(cost: ClaimCost) -> dict[str, int]:
    field = "status.nodeAllocatableResourceClaimStatuses"
    total = wire.resources(cost.resources, field)
    for each in (*cost.mapping, *cost.overhead):
        parts = (each.quantity, 1), (each.per_pod, 1), (each.per_container, len(cost.containers))
        for amount, times in parts:
            add(total, wire.resources({each.name: amount}, field), times)
    return total


def _apply_pod_level(pod: PodObject, total: dict[str, int]) -> None:
    """Pod-level requests replace the containers' sum. During a resize the larger size counts."""
    stated, status = _pod_level(pod.spec.resources.requests, "spec.resources.requests"), pod.status
    total |= stated
    if status.resources is not None and (stated or status.allocated_resources):
        held = _pod_level(status.resources.requests, "status.resources.requests")
        _raise_to(held, _pod_level(status.allocated_resources, "status.allocatedResources"))
        if stated and resize_is_infeasible(pod):
            total |= held
        else:
            _raise_to(total, held)


def _pod_level(quantities: Mapping[str, Quantity], field: str) -> dict[str, int]:
    amounts = wire.resources(quantities, field).items()
    return {r: n for r, n in amounts if r in (CPU, MEMORY) or r.startswith("hugepages-")}


def resize_is_infeasible(pod: PodObject) -> bool:
    pending = pod.status.condition("PodResizePending")
    return (pending.reason if pending else pod.status.resize) == "Infeasible"


def _asked(
    pod: PodObject, container: Container, field: str, uncounted: Collection[str], resizable: bool
) -> dict[str, int]:
    """While a container is being resized, it may hold its old size or get its new one."""
    stated = {name: q for name, q in container.resources.requests.items() if name not in uncounted}
    asked = wire.resources(stated, f"{field}.resources.requests")
    for status in (*pod.status.container_statuses, *pod.status.init_container_statuses):
        if resizable and status.name == container.name and status.resources is not None:
            if resize_is_infeasible(pod):
                asked = {}
            for held in (status.resources.requests, status.allocated_resources):
                _raise_to(asked, wire.resources(held, "status.containerStatuses"))
    return {name: units for name, units in asked.items() if name not in uncounted}


def _raise_to(amounts: dict[str, int], floor: Resources) -> None:
    for name, units in floor.items():
        amounts[name] = max(amounts.get(name, 0), units)

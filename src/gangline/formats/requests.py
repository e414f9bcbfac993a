"""Kubernetes' rule for how much of a node a pod takes."""

from collections.abc import Collection

from gangline.formats import wire
from gangline.formats.pod_wire import Container, PodObject
from gangline.model.quantity import CPU, MEMORY, PODS, Resources, add


def pod_requests(pod: PodObject, uncounted: Collection[str] = ()) -> dict[str, int]:
    """Raises InvalidError."""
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
    for name, units in wire.resources(spec.resources.requests, "spec.resources.requests").items():
        if name in (CPU, MEMORY) or name.startswith("hugepages-"):
            total[name] = units
    add(total, wire.resources(spec.overhead, "spec.overhead"))
    return {name: units for name, units in total.items() if units} | {PODS: 1}


def resize_is_infeasible(pod: PodObject) -> bool:
    pending = pod.status.condition("PodResizePending")
    return pending is not None and pending.reason == "Infeasible"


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

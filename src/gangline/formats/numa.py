"""Volcano's Numatopology, and what a pod asks of a node's NUMA nodes."""

import math
import re
from collections.abc import Iterable

from gangline.formats import keys, wire
from gangline.formats.pod_wire import Container, PodObject
from gangline.formats.wire import Object, Wire
from gangline.model.errors import InvalidError
from gangline.model.numa import MOST_ZONES, Cpus, Layout, NumaAsk, NumaPolicy, NumaTopology
from gangline.model.quantity import CPU, MEMORY, Quantity

_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.ASCII)
_MOST_CPUS = 8192


class _Cpu(Wire):
    numa: int = 0
    core: int = 0


class _Resource(Wire):
    allocatable: str = ""


class _ContainerAllocation(Wire):
    allocations: dict[str, str] = {}


class _PodAllocation(Wire):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    container_allocations: tuple[_ContainerAllocation, ...] = ()


class _Spec(Wire):
    policies: dict[str, str] = {}
    res_reserved: dict[str, Quantity] = {}
    numares: dict[str, _Resource] = {}
    cpu_detail: dict[str, _Cpu] = {}
    pod_allocations: tuple[_PodAllocation, ...] = ()


class TopologyObject(Object):
    spec: _Spec = _Spec()


def read(source: TopologyObject) -> NumaTopology:
    """Raises InvalidError."""
    spec, name = source.spec, source.metadata.name
    policy = spec.policies.get("TopologyManagerPolicy") or NumaPolicy.NONE
    if spec.policies.get("CPUManagerPolicy") != "static" or policy == NumaPolicy.NONE:
        return NumaTopology(name)
    if policy not in list(NumaPolicy):
        problem = f"{policy[:80]!r} is not one of {', '.join(NumaPolicy)}"
        raise InvalidError("spec.policies[TopologyManagerPolicy]", problem)
    if len(spec.cpu_detail) > _MOST_CPUS or not all(
        _RANGE.fullmatch(key) and key.isdecimal() for key in spec.cpu_detail
    ):
        raise InvalidError("spec.cpuDetail", f"must have at most {_MOST_CPUS} CPU numbers as keys")
    cpus = {int(key): cpu for key, cpu in spec.cpu_detail.items()}
    ids = sorted({cpu.numa for cpu in cpus.values()})
    if not 0 < len(ids) <= MOST_ZONES:
        raise InvalidError("spec.cpuDetail", f"has {len(ids)} NUMA nodes, not 1 to {MOST_ZONES}")

    def by_zone(some: Iterable[int]) -> Cpus:
        zones = [cpus[each].numa for each in some if each in cpus]
        return tuple(map(zones.count, ids))

    # The report gives only a number, and the kubelet reserves its lowest cores.
    reserved = wire.resources(spec.res_reserved, "spec.resReserved").get(CPU, 0) / 1000
    in_order = sorted(cpus, key=lambda each: (cpus[each].numa, cpus[each].core, each))
    usable = set(in_order[max(math.ceil(reserved), 0) :])
    free = spec.numares.get(CPU, _Resource()).allocatable
    unlisted, pods = usable - _cpu_set(free, "spec.numares[cpu].allocatable"), {}
    for i, pod in enumerate(spec.pod_allocations):
        listed = ",".join(each.allocations.get(CPU, "") for each in pod.container_allocations)
        held = _cpu_set(listed, f"spec.podAllocations[{i}]")
        pods[pod.uid or f"{pod.namespace}/{pod.name}"] = by_zone(held)
        unlisted -= held
    layout = Layout(NumaPolicy(policy), by_zone(cpus), by_zone(usable))
    return NumaTopology(name, layout, tuple(ids), pods, by_zone(unlisted))


def _cpu_set(text: str, field: str) -> set[int]:
    cpus: set[int] = set()
    size = 0
    for part in filter(None, map(str.strip, text.split(","))):
        found = _RANGE.fullmatch(part)
        some = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not some or (size := size + len(some)) > _MOST_CPUS:
            raise InvalidError(field, f"{text[:80]!r} is not a list of CPUs, such as 0-3,8")
        cpus.update(some)
    return cpus


def pod_ask(pod: PodObject) -> NumaAsk | None:
    """A policy on a pod that gets no CPUs of its own is kept, so that `plan` can warn of it."""
    spec, policy = pod.spec, pod.metadata.annotations.get(keys.NUMA_POLICY, "")[:80]
    policy = "" if policy == NumaPolicy.NONE else policy
    lasting = [each for each in spec.init_containers if each.is_sidecar] + list(spec.containers)
    inits = [each for each in spec.init_containers if not each.is_sidecar]
    # The CPU manager leaves alone a pod that has pod-level resources.
    pinned = not (spec.resources.requests or spec.resources.limits)
    if not (pinned and all(map(_is_guaranteed, (*lasting, *inits)))):
        lasting = inits = []
    cpus, init = tuple(filter(None, map(_whole_cpus, lasting))), map(_whole_cpus, inits)
    ask = NumaAsk(cpus, max(init, default=0), policy)
    return ask if ask.cpus or ask.init_cpus or policy else None


def _is_guaranteed(container: Container) -> bool:
    given = container.resources
    if CPU not in given.limits or MEMORY not in given.limits:
        return False
    limits = {name: given.limits[name] for name in (CPU, MEMORY)}
    requests = {name: given.requests.get(name, limit) for name, limit in limits.items()}
    amounts = wire.resources(limits, "resources.limits")
    return all(map(amounts.get, limits)) and amounts == wire.resources(requests, "resources")


def _whole_cpus(container: Container) -> int:
    millis = wire.resources({CPU: container.resources.limits[CPU]}, "resources.limits")[CPU]
    return 0 if millis % 1000 else millis // 1000

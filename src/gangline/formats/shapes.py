"""Reads what a pod asks of a node. Thousands of pods ask the same, so each shape is read once."""

from weakref import WeakValueDictionary

import msgspec

from gangline.formats import keys, numa
from gangline.formats.affinity import read_inter_pod
from gangline.formats.hami.pods import Asked, PodCards
from gangline.formats.pod_wire import PodObject, PodSpec
from gangline.formats.requests import pod_level_spare, pod_requests, resize_is_infeasible
from gangline.model.accelerators import is_accelerator
from gangline.model.pods import Port, Shape
from gangline.model.quantity import in_thousandths
from gangline.model.reasons import Reason, Refusal
from gangline.model.selectors import equal_to

_REQUIRED = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution"

_encode = msgspec.msgpack.Encoder().encode


class Shapes:
    def __init__(self, cards: PodCards) -> None:
        self._cards = cards
        self._known: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()

    def read(self, pod: PodObject) -> Shape:
        """Raises InvalidError."""
        key = _encode((_ingredients(pod), self._cards.wishes(pod.metadata.annotations)))
        shape = self._known.get(key)
        if shape is None:
            shape = self._known[key] = _shape(pod, self._cards.asked(pod))
        return shape


def _ingredients(pod: PodObject) -> tuple[object, ...]:
    """Everything that `_shape` depends on, and nothing that tells a job's pods apart."""
    spec, status = pod.spec, pod.status
    return (
        pod.metadata.namespace,
        pod.metadata.annotations.get(keys.NUMA_POLICY),
        spec.containers,
        spec.init_containers,
        spec.overhead,
        spec.resources,
        spec.node_selector,
        spec.affinity,
        spec.tolerations,
        [(c, c.own_labels(pod.metadata.labels)) for c in spec.topology_spread_constraints],
        _unsupported(spec),
        _kai_share(pod),
        status.container_statuses,
        status.init_container_statuses,
        spec.host_network and not spec.host_users,
        status.resources,
        status.allocated_resources,
        status.node_allocatable_resource_claim_statuses if spec.node_name else (),
        bool(status.container_statuses or status.resources) and resize_is_infeasible(pod),
    )


def _shape(pod: PodObject, asked: Asked) -> Shape:
    spec = pod.spec
    requests = pod_requests(pod, asked.uncounted)
    affinity = spec.affinity.node_affinity
    required = affinity.required_during_scheduling_ignored_during_execution
    preferred = affinity.preferred_during_scheduling_ignored_during_execution
    unsupported = _unsupported(spec)
    if (key := _kai_share(pod)) and not any(map(is_accelerator, requests)):
        unsupported = f"a share of a GPU by KAI's annotation {key}"
    return Shape(
        namespace=pod.metadata.namespace,
        requests=requests,
        charge=in_thousandths(requests),
        pod_level_spare=pod_level_spare(pod, asked.uncounted),
        node_selector=equal_to(spec.node_selector),
        node_affinity=None if required is None else required.read(_REQUIRED),
        node_preferences=tuple(term.read(f"{_PREFERRED}[{i}]") for i, term in enumerate(preferred)),
        tolerations=spec.tolerations,
        features=_features(spec),
        ports=_ports(spec),
        inter_pod=read_inter_pod(
            pod.metadata,
            spec.affinity.pod_affinity,
            spec.affinity.pod_anti_affinity,
            spec.topology_spread_constraints,
        ),
        cards=asked.cards,
        numa=numa.pod_ask(pod),
        refusal=Refusal(Reason.UNSUPPORTED, f"{unsupported} is not supported")
        if unsupported
        else asked.refusal,
    )


def _features(spec: PodSpec) -> tuple[str, ...]:
    """These are the names that kube-scheduler looks for in a node's `declaredFeatures`."""
    containers = (*spec.init_containers, *spec.containers)
    needed = {
        "RestartAllContainersOnContainerExits": any(
            rule.action == "RestartAllContainers"
            for c in containers
            for rule in c.restart_policy_rules
        ),
        "UserNamespacesHostNetworkSupport": spec.host_network and not spec.host_users,
        "VolumeBindMountOptions": any(
            mount.bind_mount_options for c in containers for mount in c.volume_mounts
        ),
    }
    return tuple(name for name, is_needed in needed.items() if is_needed)


def _ports(spec: PodSpec) -> tuple[Port, ...]:
    lasting = (*(c for c in spec.init_containers if c.is_sidecar), *spec.containers)
    return tuple(
        Port(
            port.host_port,
            port.protocol or "TCP",
            "" if port.host_ip == "0.0.0.0" else port.host_ip,
        )
        for container in lasting
        for port in container.ports
        if port.host_port > 0
    )


def _kai_share(pod: PodObject) -> str:
    """Such a pod requests no GPU, so it would start without one."""
    asked = keys.KAI_SHARES.intersection(pod.metadata.annotations)
    return min(asked) if asked and not pod.spec.resource_claims else ""


def _unsupported(spec: PodSpec) -> str:
    if spec.scheduling_group and not spec.scheduling_group.pod_group_name:
        return "spec.schedulingGroup without podGroupName"
    return "spec.workloadRef" if spec.workload_ref else ""

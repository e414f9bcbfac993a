"""What the API server writes into a new pod."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from gangline.formats.documents import Document, printable
from gangline.formats.wire import Container, Meta, Object, PhaseStatus, Requirements, Wire
from gangline.model.api import Json
from gangline.model.quantity import CPU, MEMORY, Quantity
from gangline.offline.loading.identity import changed

_PREEMPTS = "PreemptLowerPriority"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class _Port(Wire):
    container_port: int = 0
    host_port: int = 0


class _Container(Container):
    ports: tuple[_Port, ...] = ()


class ClaimTemplate(Wire):
    metadata: Meta = Meta()
    spec: Json = {}


class _Ephemeral(Wire):
    volume_claim_template: ClaimTemplate


class _Volume(Wire):
    name: str = ""
    ephemeral: _Ephemeral | None = None


class _Selector(Wire):
    match_expressions: tuple[Json, ...] = ()


class _Term(Wire):
    label_selector: _Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class _WeightedTerm(Wire):
    pod_affinity_term: _Term


class _Terms(Wire):
    required_during_scheduling_ignored_during_execution: tuple[_Term, ...] = ()
    preferred_during_scheduling_ignored_during_execution: tuple[_WeightedTerm, ...] = ()


class _Affinity(Wire):
    pod_affinity: _Terms | None = None
    pod_anti_affinity: _Terms | None = None


class _Scheduling(Wire):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Json, ...] = ()


class PodSpec(_Scheduling):
    """Every field that is read or edited here. Once a spec decodes, its dicts are safe to walk."""

    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resources: Requirements = Requirements()
    volumes: tuple[_Volume, ...] = ()
    affinity: _Affinity | None = None
    topology_spread_constraints: tuple[_Term, ...] = ()
    node_name: str = ""
    host_network: bool = False
    priority: int | None = None
    priority_class_name: str = ""
    runtime_class_name: str = ""


class _Toleration(Wire):
    operator: Literal["", "Equal", "Exists", "Gt", "Lt"] = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""


class _Tolerations(Wire):
    tolerations: tuple[_Toleration, ...] = ()


class _Tolerant(Wire):
    spec: _Tolerations


class Pod(Wire):
    metadata: Meta = Meta()
    spec: PodSpec = PodSpec()
    status: PhaseStatus = PhaseStatus()


class _PriorityClass(Object):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = _PREEMPTS


class _Overhead(Wire):
    pod_fixed: dict[str, Quantity] = {}


class _RuntimeClass(Object):
    overhead: _Overhead = _Overhead()
    scheduling: _Scheduling = _Scheduling()


_SYSTEM_CLASSES = (
    _PriorityClass(Meta(name="system-cluster-critical"), 2_000_000_000),
    _PriorityClass(Meta(name="system-node-critical"), 2_000_001_000),
)
_NO_CLASS = _PriorityClass(Meta())


class PodDefaults:
    """This class fills in a new pod as the API server and its admission plugins would."""

    def __init__(
        self,
        priority_classes: Iterable[Document],
        runtime_classes: Iterable[Document],
        note: Callable[[str], None],
    ) -> None:
        priorities = [*_SYSTEM_CLASSES, *(d.read(_PriorityClass) for d in priority_classes)]
        runtimes = [document.read(_RuntimeClass) for document in runtime_classes]
        self._priorities = {each.metadata.name: each for each in priorities}
        self._priorities[""] = min(
            (each for each in priorities if each.global_default),
            key=lambda each: (each.value, each.metadata.name),
            default=_NO_CLASS,
        )
        self._runtimes = {each.metadata.name: each for each in runtimes}
        self._note = note

    def fill(self, document: Document) -> Document:
        """The pod with its defaults. A pod that has them already, as in a dump, stays as it is."""
        pod = document.read(Pod)
        if not pod.spec.containers:
            raise document.error("spec.containers", "is required")
        if pod.spec.tolerations and not pod.spec.node_name:
            document.read(_Tolerant)
        spec = {"schedulerName": "default-scheduler", "restartPolicy": "Always"}
        spec = spec | self._priority(pod.spec) | document.body["spec"]
        _edit(spec, "containers", lambda each: _container(each, pod.spec.host_network))
        _edit(spec, "initContainers", lambda each: _container(each, pod.spec.host_network))
        if pod.spec.resources.limits:
            spec["resources"] = spec["resources"] | {"requests": _pod_requests(pod.spec)}
        if pod.spec.runtime_class_name and not pod.spec.node_name:
            spec |= self._placement(document, pod.spec)
        runtime = self._runtimes.get(pod.spec.runtime_class_name)
        if runtime and runtime.overhead.pod_fixed:
            spec.setdefault("overhead", runtime.overhead.pod_fixed)
        if not pod.spec.node_name:
            _merge_label_keys(spec, pod.metadata.labels)
        status = {"phase": "Running" if pod.spec.node_name else "Pending"}
        return changed(document, spec=spec, status=status | document.body.get("status", {}))

    def _priority(self, spec: PodSpec) -> Json:
        name = spec.priority_class_name
        if spec.priority is not None and not name:
            return {"preemptionPolicy": _PREEMPTS}
        if name not in self._priorities and spec.priority is None:
            self._note(f"PriorityClass {printable(name)} is not in the input: its priority is 0")
        found = self._priorities.get(name, _NO_CLASS)
        named = {"priorityClassName": found.metadata.name} if found.metadata.name else {}
        return named | {"priority": found.value, "preemptionPolicy": found.preemption_policy}

    def _placement(self, document: Document, spec: PodSpec) -> Json:
        name = spec.runtime_class_name
        if name not in self._runtimes:
            effect = "it adds no overhead, node selector or toleration"
            self._note(f"RuntimeClass {printable(name)} is not in the input: {effect}")
            return {}
        wanted = self._runtimes[name].scheduling
        for key, value in wanted.node_selector.items():
            if spec.node_selector.get(key, value) != value:
                problem = f"conflicts with {value!r} in RuntimeClass {name}"
                raise document.error(f"spec.nodeSelector[{key}]", problem)
        more = [each for each in wanted.tolerations if each not in spec.tolerations]
        return {
            "nodeSelector": spec.node_selector | wanted.node_selector,
            "tolerations": [*spec.tolerations, *more],
        }


def _edit(parent: Json, key: str, change: Callable[[Any], Any]) -> None:
    """Replaces the items of a list, if there is one. The old list may be shared."""
    if key in parent:
        parent[key] = [change(item) for item in parent[key]]


def _container(container: Json, host_network: bool) -> Json:
    container = dict(container)
    resources = container.get("resources", {})
    if limits := resources.get("limits"):
        container["resources"] = resources | {"requests": limits | resources.get("requests", {})}
    if host_network:
        _edit(container, "ports", _on_host)
    return container


def _on_host(port: Json) -> Json:
    return port | {"hostPort": port.get("hostPort") or port.get("containerPort", 0)}


def _pod_requests(spec: PodSpec) -> dict[str, Quantity]:
    # Where containers ask for CPU or memory, the server defaults the pod's request to their
    # total. That is also what an absent request means, so it stays absent.
    asked = {
        name
        for container in (*spec.containers, *spec.init_containers)
        for name in (CPU, MEMORY)
        if name in container.resources.requests or name in container.resources.limits
    }
    limits = {name: limit for name, limit in spec.resources.limits.items() if name not in asked}
    return limits | spec.resources.requests


def _merge_label_keys(spec: Json, labels: dict[str, str]) -> None:
    """The server, not the scheduler, turns matchLabelKeys into selector requirements."""

    def merged(term: Json) -> Json:
        more = [
            {"key": key, "operator": operator, "values": [labels[key]]}
            for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in term.get(field, ())
            if key in labels
        ]
        if not more or "labelSelector" not in term:
            return term
        old = term["labelSelector"].get("matchExpressions", [])
        expressions = [*old, *(each for each in more if each not in old)]
        return term | {"labelSelector": term["labelSelector"] | {"matchExpressions": expressions}}

    _edit(spec, "topologySpreadConstraints", merged)
    for side in ("podAffinity", "podAntiAffinity"):
        if terms := dict(spec.get("affinity", {}).get(side, {})):
            _edit(terms, _REQUIRED, merged)
            _edit(
                terms, _PREFERRED, lambda t: t | {"podAffinityTerm": merged(t["podAffinityTerm"])}
            )
            spec["affinity"] = spec["affinity"] | {side: terms}

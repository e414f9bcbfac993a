"""Inter-pod affinity, topology spread constraints, and the namespaces that they select."""

from collections.abc import Iterator, Sequence
from typing import Literal

from gangline.formats import keys
from gangline.formats.wire import LabelSelector, Meta, Object, Wire
from gangline.model.affinity import NO_PODS, InterPodTerms, Namespace, PodSelector, PodTerm, Spread
from gangline.model.errors import InvalidError
from gangline.model.selectors import Labels, equal_to

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class AffinityTerm(Wire):
    """The API server has already merged matchLabelKeys and mismatchLabelKeys into the selector."""

    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None

    def read(self, namespace: str, field: str, weight: int = 0) -> PodTerm:
        key, chosen = _topology_key(self.topology_key, field), self.namespace_selector
        if self.label_selector is None:
            return PodTerm(NO_PODS, key, weight)
        pods = PodSelector(
            self.label_selector.read(f"{field}.labelSelector"),
            self.namespaces or ((namespace,) if chosen is None else ()),
            None if chosen is None else chosen.read(f"{field}.namespaceSelector"),
        )
        return PodTerm(pods, key, weight)


class WeightedTerm(Wire):
    weight: int = 1
    pod_affinity_term: AffinityTerm = AffinityTerm()


class PodAffinity(Wire, rename={"required": _REQUIRED, "preferred": _PREFERRED}):
    required: tuple[AffinityTerm, ...] = ()
    preferred: tuple[WeightedTerm, ...] = ()

    def read_required(self, namespace: str, field: str) -> Iterator[PodTerm]:
        for i, term in enumerate(self.required):
            yield term.read(namespace, f"{field}.{_REQUIRED}[{i}]")

    def read_preferred(self, namespace: str, field: str, sign: int) -> Iterator[PodTerm]:
        for i, wish in enumerate(self.preferred):
            place = f"{field}.{_PREFERRED}[{i}]"
            weight = sign * read_weight(wish.weight, place)
            yield wish.pod_affinity_term.read(namespace, f"{place}.podAffinityTerm", weight)


class SpreadConstraint(Wire):
    topology_key: str = ""
    max_skew: int = 0
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"

    def own_labels(self, labels: Labels) -> Labels:
        """An API server before 1.34 leaves matchLabelKeys to the scheduler."""
        return {key: labels[key] for key in self.match_label_keys if key in labels}

    def read(self, meta: Meta, field: str) -> Spread:
        for name, value in (("maxSkew", self.max_skew), ("minDomains", self.min_domains)):
            if not 1 <= value < 2**31:
                raise InvalidError(f"{field}.{name}", "must be a positive 32-bit number")
        pods = NO_PODS
        if self.label_selector is not None:
            labels = self.label_selector.read(f"{field}.labelSelector")
            labels += equal_to(self.own_labels(meta.labels))
            if labels:  # here, unlike anywhere else, the empty selector counts no pod
                pods = PodSelector(tuple(dict.fromkeys(labels)), (meta.namespace,))
        return Spread(
            pods,
            _topology_key(self.topology_key, field),
            self.max_skew,
            self.when_unsatisfiable == "DoNotSchedule",
            self.min_domains,
            self.node_affinity_policy == "Honor",
            self.node_taints_policy == "Honor",
        )


def read_weight(weight: int, field: str) -> int:
    if not 1 <= weight <= 100:
        raise InvalidError(f"{field}.weight", "must be from 1 to 100")
    return weight


def _topology_key(key: str, field: str) -> str:
    if not key:
        raise InvalidError(f"{field}.topologyKey", "must not be empty")
    return key


def read_inter_pod(
    meta: Meta, near: PodAffinity, apart: PodAffinity, spread: Sequence[SpreadConstraint]
) -> InterPodTerms | None:
    """Raises InvalidError."""
    namespace, field = meta.namespace, "spec.affinity.podAffinity"
    anti_field = "spec.affinity.podAntiAffinity"
    inter_pod = InterPodTerms(
        tuple(near.read_required(namespace, field)),
        tuple(apart.read_required(namespace, anti_field)),
        (
            *near.read_preferred(namespace, field, 1),
            *apart.read_preferred(namespace, anti_field, -1),
        ),
        tuple(c.read(meta, f"spec.topologySpreadConstraints[{i}]") for i, c in enumerate(spread)),
    )
    return None if inter_pod == InterPodTerms() else inter_pod


def read_namespace(source: Object) -> Namespace:
    return Namespace(
        source.metadata.name,
        source.metadata.labels,
        source.metadata.annotations.get(keys.QUEUE_NAME, ""),
    )

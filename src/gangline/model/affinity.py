"""What pods ask of each other: affinity, anti-affinity and topology spread."""

from msgspec import Struct

from gangline.model.selectors import Labels, Selector, describe


class Namespace(Struct, frozen=True, gc=False):
    key: str
    labels: Labels = {}
    queue: str = ""  # for its work that names none


class PodSelector(Struct, frozen=True, gc=False):
    """Pods with these labels, in a namespace that is either named or selected."""

    labels: Selector
    namespaces: tuple[str, ...] = ()
    namespace_labels: Selector | None = None

    def __str__(self) -> str:
        return "nothing" if self == NO_PODS else describe(self.labels)


NO_PODS = PodSelector(())


class PodTerm(Struct, frozen=True, gc=False):
    pods: PodSelector
    key: str  # the node label whose values are the domains
    weight: int = 0  # of a preference, negative for anti-affinity


class Spread(Struct, frozen=True, gc=False):
    pods: PodSelector
    key: str
    max_skew: int
    hard: bool = True
    min_domains: int = 1
    honours_node_affinity: bool = True
    honours_taints: bool = False


class InterPodTerms(Struct, frozen=True, gc=False):
    """All that one shape asks of other pods."""

    required: tuple[PodTerm, ...] = ()  # only a pod that matches them all satisfies any
    forbidden: tuple[PodTerm, ...] = ()
    preferred: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()

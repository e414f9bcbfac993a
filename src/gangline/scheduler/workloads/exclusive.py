"""Holds the room for later pods in a domain that they will have to themselves.

Under exclusive topology, an operator's webhook gives each unit (a JobSet's Job, or a subgroup of a
LeaderWorkerSet) anti-affinity to all other units. The template does not show that, so the
placeholders get terms to the same effect. The operator names a unit by a hash, which is not known
before its pods exist, so the terms use a label of our own, which is never written.
"""

from weakref import WeakValueDictionary

from msgspec.structs import replace

from gangline.model.affinity import InterPodTerms, PodSelector, PodTerm
from gangline.model.groups import ExpectedPods
from gangline.model.pods import Shape
from gangline.model.selectors import Labels, Requirement, Selector, equal_to
from gangline.model.workloads import Exclusion

# A Group with a new Shape would count as changed, and its hold would be made anew.
_shapes = WeakValueDictionary[tuple[Shape, InterPodTerms], Shape]()


def unit_labels(rule: Exclusion, unit: str) -> Labels:
    return {_key(rule): unit}


def kept_apart(pods: ExpectedPods, rule: Exclusion, unit: str, sample: Labels) -> ExpectedPods:
    """`sample` is the labels of one of the gang's real pods."""

    def term(selector: Selector) -> PodTerm:
        everywhere = PodSelector(selector, namespace_labels=())
        here = PodSelector(selector, (pods.shape.namespace,))
        return PodTerm(everywhere if rule.all_namespaces else here, rule.node_label)

    key, own = _key(rule), unit_labels(rule, unit)
    scope = {rule.scope_label: sample[rule.scope_label]} if rule.scope_label in sample else {}
    marked = Requirement(key, "Exists"), Requirement(key, "NotIn", (unit,))
    unmarked = Requirement(key, "DoesNotExist"), Requirement(rule.unit_label, "Exists")
    terms = pods.shape.inter_pod or InterPodTerms()
    others = (term(each + equal_to(scope)) for each in (marked, unmarked))
    terms = replace(terms, forbidden=(*terms.forbidden, *others))
    if rule.spans_roles and not terms.required:  # otherwise the unit's subgroup keeps it together
        terms = replace(terms, required=(term(equal_to(own)),))
    shape = _shapes.setdefault((pods.shape, terms), replace(pods.shape, inter_pod=terms))
    return replace(pods, shape=shape, marks={**own, **scope})


def _key(rule: Exclusion) -> str:
    return f"gangline.io/{rule.unit_label.rpartition('/')[2]}"

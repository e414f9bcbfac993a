"""Holds the room for later pods in a domain that they will have to themselves.

Under exclusive topology, an operator's webhook gives each unit (a JobSet's Job, or a subgroup of a
LeaderWorkerSet) anti-affinity to all others. The template does not show that. So the placeholder
for a unit's first pod keeps other units out, and the unit's subgroup keeps the rest beside it. All
units share one term, since a term for each would cost the square of their number.
"""

from collections.abc import Iterator
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gangline.model.affinity import InterPodTerms, PodSelector, PodTerm
from gangline.model.groups import ExpectedPods
from gangline.model.pods import Pod, Shape
from gangline.model.selectors import Labels, Requirement, equal_to
from gangline.model.workloads import Exclusion

_FIRST = "gangline.io/first-of-unit"  # it is added in memory, and never written
# A Group with a new Shape would count as changed, and its hold would be made anew.
_shapes = WeakValueDictionary[tuple[Shape, InterPodTerms], Shape]()


def first_of_unit(group: str, leader: bool) -> Labels:
    """These are the labels of a unit's first pod. A leader's name its gang, for others to join."""
    return {_FIRST: group if leader else ""}


def as_unit(pods: ExpectedPods, rule: Exclusion, sample: Pod) -> Iterator[ExpectedPods]:
    """`sample` is one of the gang's real pods."""
    selector = (Requirement(rule.unit_label, "Exists"), *equal_to(_scope(rule, sample)))
    others = PodSelector(selector, namespace_labels=())
    others = others if rule.all_namespaces else PodSelector(selector, (sample.namespace,))
    terms = pods.shape.inter_pod or InterPodTerms()
    terms = replace(terms, forbidden=(*terms.forbidden, PodTerm(others, rule.node_label)))
    labels = {**pods.labels, **first_of_unit(sample.group, leader=False)}
    first = replace(pods, shape=_with(pods.shape, terms), count=1, labels=labels)
    yield kept_out(first, rule, sample)
    if pods.count > 1:
        yield replace(pods, count=pods.count - 1)


def beside_leader(pods: ExpectedPods, rule: Exclusion, sample: Pod) -> ExpectedPods:
    terms = pods.shape.inter_pod or InterPodTerms()
    if terms.required:  # one pod would have to match the template's terms and this one too
        return pods
    leader = PodSelector(equal_to(first_of_unit(sample.group, leader=True)), (sample.namespace,))
    terms = replace(terms, required=(PodTerm(leader, rule.node_label),))
    return replace(pods, shape=_with(pods.shape, terms))


def kept_out(pods: ExpectedPods, rule: Exclusion, sample: Pod) -> ExpectedPods:
    """This labels placeholders so that the anti-affinity of every unit applies to them."""
    return replace(pods, marks={rule.unit_label: "", **_scope(rule, sample)})


def _scope(rule: Exclusion, sample: Pod) -> Labels:
    key = rule.scope_label
    return {key: sample.labels[key]} if key in sample.labels else {}


def _with(shape: Shape, terms: InterPodTerms) -> Shape:
    return _shapes.setdefault((shape, terms), replace(shape, inter_pod=terms))

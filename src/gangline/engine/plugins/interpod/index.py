"""Counts the pods that affinity and spread terms are about.

Each distinct query has a `SelectorEntry`, kept for as long as some pod has a term with that query.
Entries and booked pods are both filed by label, so a booking meets only the entries that
may match it, and a new entry only the pods that may match it.

A bound pod counts for everything, and a finished one for nothing. A terminating pod still
satisfies affinity and repels, but no longer counts for spread. A nominated pod repels and fills
its spread domain, but satisfies no affinity and does not raise the spread's minimum.
"""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gangline.engine.ledger.index import Index
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.ledger.records import Booking, PodInfo, State
from gangline.engine.plugins.interface import Checker, PreFilter, pods_by_shape
from gangline.engine.plugins.interpod.domains import Domains
from gangline.engine.work import Budget, Cycle
from gangline.model.affinity import InterPodTerms, Namespace, PodSelector, PodTerm
from gangline.model.containers import enlist
from gangline.model.nodes import Node
from gangline.model.pods import Pod, Shape
from gangline.model.reasons import Topic
from gangline.model.selectors import matches

# How a booking stands. A count takes in some of these, as a bit mask.
NOMINATED, PLACED, EVICTING, TERMINATING = 1, 2, 4, 8
ANY = NOMINATED | PLACED | EVICTING | TERMINATING

_TALLIES = 512
_FEW_QUERIES = 16
_BATCH = 256  # pods that are matched between two looks at the budget
_NAMESPACE = ""  # a pod's namespace is filed like a label, under a key that no label has

Query = tuple[PodSelector, ...]  # a pod must match them all
# A pod that matches has this label, with one of these values or, given (None,), with any.
Anchor = tuple[str, tuple[str | None, ...]]


class MatchingPods:
    """This set holds the booked pods that match a selector, or that have a term, by domain."""

    __slots__ = ("awaited", "members", "tallies")

    def __init__(self) -> None:
        self.members: dict[PodInfo, tuple[int, int]] = {}  # each one's row and standing
        self.tallies: dict[tuple[Domains, int], Vector] = {}
        self.awaited: set[int] = set()

    def topic(self, standings: int, sign: int) -> Topic:
        """Woken when the count of these on some node has risen (1) or fallen (-1)."""
        self.awaited.add(standings)
        return self, standings, sign

    def example(self, rows: Mask) -> tuple[str, int]:
        """The name and row of the first member on these nodes, which must have one."""
        return min((info.pod.key, row) for info, (row, _) in self.members.items() if rows[row])


class SelectorEntry:
    """An entry holds one query, the pods that match it, and the pods whose terms use it."""

    __slots__ = ("anchor", "holders", "matching", "query", "shapes", "uncounted", "work")

    def __init__(self, query: Query) -> None:
        self.query = query
        self.anchor: Anchor = (_NAMESPACE, ())
        self.shapes: WeakSet[Shape] = WeakSet()
        self.matching: MatchingPods | None = None  # counted once somebody asks
        self.uncounted: list[PodInfo] = []  # where a first count that was cut short goes on
        self.work = 1 + sum(_work_of(pods) for pods in query)  # of matching one pod
        self.holders: dict[PodTerm, MatchingPods] = {}  # the pods that have each term


class TermMatch(NamedTuple):
    """This pairs a term with the booked pods on its other side.

    For the pod's own term, those are the pods that it selects. For a term that selects the pod,
    they are the pods that have the term.
    """

    term: PodTerm
    matched: MatchingPods
    joins: bool  # whether the pod, once booked, is among `matched`


class AffinityIndex(PreFilter, Index):
    """This index counts, in each topology domain, the pods that inter-pod terms select."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.entries: dict[Query, SelectorEntry] = {}
        self._filed: dict[str, dict[str | None, dict[SelectorEntry, None]]] = {}
        self._named: dict[str, set[str]] = {}  # every label key in a query, with its values there
        self._pods: dict[str, dict[str, dict[PodInfo, None]]] = {}  # for the keys in use only
        self._held: WeakKeyDictionary[Shape, list[MatchingPods]] = WeakKeyDictionary()
        self._tallies: dict[tuple[MatchingPods, Domains, int], None] = {}  # oldest first
        self._moves: dict[tuple[MatchingPods, int], dict[int, int]] = {}  # by row, then by standing
        self._sweep_at = self._nodes_version = 0

    # What the plugins ask

    def prefilter(self, info: PodInfo) -> Hashable:
        """Pods are alike if the same queries match them. No budget covers this, so it is quick."""
        if not self._filed:
            return None
        pod, candidates, named = info.pod, 0, self._named
        for key, value in ((_NAMESPACE, pod.namespace), *pod.labels.items()):
            if filed := self._filed.get(key):
                candidates += len(filed.get(value, ())) + len(filed.get(None, ()))
        if candidates <= _FEW_QUERIES:
            return frozenset(self.about(pod) if candidates else ())
        # No query can tell apart pods that differ only in keys and values that none of them names.
        told = ((k, v if v in named[k] else None) for k, v in pod.labels.items() if k in named)
        return pod.namespace, frozenset(told)

    def about(self, pod: Pod) -> list[SelectorEntry]:
        """This returns the entries whose query the pod matches."""
        found, work = [], 0
        for key, value in ((_NAMESPACE, pod.namespace), *pod.labels.items()):
            if filed := self._filed.get(key):
                for entry in (*filed.get(value, ()), *filed.get(None, ())):
                    work += entry.work
                    if self.matches(entry.query, pod):
                        found.append(entry)
        if work:
            self.ledger.meter.add(work)
        return found

    def matches(self, query: Query, pod: Pod) -> bool:
        for pods in query:
            for requirement in pods.labels:
                if not requirement.holds(pod.labels.get(requirement.key)):
                    return False
            if pod.namespace not in pods.namespaces and not self._selects(pods, pod.namespace):
                return False
        return True

    def _selects(self, pods: PodSelector, name: str) -> bool:
        selector, namespace = pods.namespace_labels, self.ledger.all(Namespace).get(name)
        return selector is not None and matches(selector, namespace.labels if namespace else {})

    def matching(self, query: Query, budget: Budget) -> MatchingPods:
        """The booked pods that match a query of a pod in the ledger."""
        entry = self.entries[query]
        budget.spend(2 * entry.work)
        if entry.matching is None:
            key, values = entry.anchor
            indexed = 0 if key in self._pods else self._index_label(key)
            pods = self._pods[key]
            groups = pods.values() if None in values else [pods.get(v or "", {}) for v in values]
            entry.matching, entry.uncounted = MatchingPods(), list(chain.from_iterable(groups))
            budget.invest(indexed + len(entry.uncounted) // 30)
        while entry.uncounted:
            batch = entry.uncounted[-_BATCH:]
            del entry.uncounted[-_BATCH:]
            self._recount(entry, batch)
            budget.invest(len(batch) * entry.work)
        return entry.matching

    def term_match(self, term: PodTerm, pod: Pod, budget: Budget) -> TermMatch:
        query = (term.pods,)
        return TermMatch(term, self.matching(query, budget), self.matches(query, pod))

    def terms_about(self, cycle: Cycle, info: PodInfo) -> Iterator[TermMatch]:
        """The terms that select this pod, of pods that are booked or in its job."""
        held = set(self._held.get(info.pod.shape, ()))
        for entry in self.about(info.pod):
            shapes = pods_by_shape(cycle, info.job)
            cycle.budget.spend(2 + len(entry.holders) + min(len(shapes), len(entry.shapes)) // 4)
            fewer, more = sorted((shapes, entry.shapes), key=len)
            in_job = any(shape in more for shape in fewer)
            for term, matched in entry.holders.items():
                if in_job or matched.members:
                    yield TermMatch(term, matched, matched in held)

    def helped(self, query: Query, cycle: Cycle, info: PodInfo) -> bool:
        """Whether pods of another shape in its job may yet come to match the query."""
        work = self.entries[query].work
        for shape, infos in pods_by_shape(cycle, info.job).items():
            for other in () if shape is info.pod.shape else infos:
                cycle.budget.spend(work)
                if (not other.pod.node or other.stands_in) and self.matches(query, other.pod):
                    return True
        return False

    def tally(
        self, matched: MatchingPods, domains: Domains, standings: int, budget: Budget
    ) -> Vector:
        """How many are in each domain. Do not modify or keep it."""
        counts = matched.tallies.get((domains, standings))
        if counts is None:
            if crowded := len(self._tallies) >= _TALLIES:
                self._drop_tally(*next(iter(self._tallies)))
            rows = [row for row, standing in matched.members.values() if standing & standings]
            counts = np.bincount(domains.ids[rows], minlength=len(domains.values))
            counts[0] = 0
            matched.tallies[domains, standings] = counts
            self._tallies[matched, domains, standings] = None
            (budget.spend if crowded else budget.invest)(8 + len(matched.members) // 6)
        return counts

    def _drop_tally(self, matched: MatchingPods, domains: Domains, standings: int) -> None:
        del self._tallies[matched, domains, standings], matched.tallies[domains, standings]

    # Changes

    def note(self, info: PodInfo, old: Pod | None, new: Pod | None) -> None:
        shape = info.pod.shape
        if shape.inter_pod is None or shape in self._held:
            return
        if len(self.entries) >= self._sweep_at:
            self._sweep()
        for query in _queries(shape.inter_pod):
            if query not in self.entries:
                self._file(SelectorEntry(query))
            self.entries[query].shapes.add(shape)
        self._held[shape] = [
            self.entries[(term.pods,)].holders.setdefault(term, MatchingPods())
            for term in dict.fromkeys(_outward(shape.inter_pod))
        ]

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        if not self.entries:
            return
        pod = info.pod
        sets = self._held[pod.shape] if pod.shape.inter_pod else []
        if self._pods:  # else no entry is being counted
            for key, value in ((_NAMESPACE, pod.namespace), *pod.labels.items()):
                if key in self._pods:
                    enlist(self._pods[key], value, info, sign)
            sets = sets + [each.matching for each in self.about(pod) if each.matching]
        for matched in sets:
            self._move(matched, info, booking, sign)
        self.ledger.meter.add(3 + 3 * len(sets))

    def _move(self, matched: MatchingPods, info: PodInfo, booking: Booking, sign: int) -> None:
        if sign > 0:
            matched.members[info] = row, standing = booking.row, _standing(info, booking)
        elif info in matched.members:
            row, standing = matched.members.pop(info)
        else:  # the first count has not come to it yet
            return
        for (domains, standings), counts in matched.tallies.items():
            if standing & standings and row < len(domains.ids) and (at := domains.ids.item(row)):
                counts[at] += sign
        if matched.awaited:
            moves = self._moves.setdefault((matched, row), {})
            moves[standing] = moves.get(standing, 0) + sign

    def news(self) -> Iterator[Topic]:
        for (matched, _), moves in self._moves.items():
            for standings in matched.awaited:
                if net := sum([n for standing, n in moves.items() if standing & standings]):
                    yield matched, standings, 1 if net > 0 else -1
        self._moves.clear()

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        if isinstance(old or new, Node):
            if self._nodes_version != self.ledger.nodes.version:  # the domains may be made anew
                self._nodes_version = self.ledger.nodes.version
                for key in list(self._tallies):
                    self._drop_tally(*key)
        elif isinstance(namespace := old or new, Namespace):
            for entry in self.entries.values():
                if entry.matching and any(pods.namespace_labels for pods in entry.query):
                    if _NAMESPACE not in self._pods:
                        self._index_label(_NAMESPACE)
                    self._recount(entry, self._pods[_NAMESPACE].get(namespace.key, ()))
        return ()

    def _recount(self, entry: SelectorEntry, infos: Iterable[PodInfo]) -> None:
        matched = entry.matching
        assert matched
        for info in infos:
            if info.booking and (
                sign := self.matches(entry.query, info.pod) - (info in matched.members)
            ):
                self._move(matched, info, info.booking, sign)

    # The indexes

    def _index_label(self, key: str) -> int:
        """This pass over all pods is made when a key is first used. It returns its work."""
        pods = self._pods[key] = {}
        for residents in self.ledger.pods_on_node.values():
            for info in residents:
                value = info.pod.namespace if key == _NAMESPACE else info.pod.labels.get(key)
                if value is not None:
                    enlist(pods, value, info, 1)
        return len(self.ledger.pods) // 2

    def _file(self, entry: SelectorEntry) -> None:
        """This files an entry under the least used of the labels that its query requires.

        Of many queries for app=trainer and job=<name>, only one is filed under app=trainer.
        """

        def load(anchor: Anchor) -> tuple[bool, bool, int]:
            key, values = anchor
            filed = self._filed.get(key, {})
            return key == _NAMESPACE, None in values, sum(len(filed.get(v, ())) for v in values)

        entry.anchor = min(_anchors(entry.query), key=load)
        self.entries[entry.query] = entry
        self._file_by_anchor(entry)

    def _file_by_anchor(self, entry: SelectorEntry) -> None:
        key, values = entry.anchor
        for value in values:
            self._filed.setdefault(key, {}).setdefault(value, {})[entry] = None
        for requirement in (each for pods in entry.query for each in pods.labels):
            self._named.setdefault(requirement.key, set()).update(requirement.values)

    def _sweep(self) -> None:
        """Forget what no pod asks about any more. Doubling the mark keeps this cheap."""
        self.entries = {query: each for query, each in self.entries.items() if each.shapes}
        self._sweep_at = 2 * len(self.entries) + 16
        held = {matched for sets in self._held.values() for matched in sets}
        self._filed, self._named = {}, {}
        for entry in self.entries.values():
            entry.holders = {term: pods for term, pods in entry.holders.items() if pods in held}
            self._file_by_anchor(entry)
        used = {each.anchor[0] for each in self.entries.values() if each.matching}
        self._pods = {key: pods for key, pods in self._pods.items() if key in used}


class InterPodPlugin(Checker):
    """This is the base of the plugins that read the `AffinityIndex`."""

    @cached_property
    def index(self) -> AffinityIndex:
        return self.ledger.plugin(AffinityIndex)


def required_query(inter_pod: InterPodTerms) -> Query:
    return tuple(dict.fromkeys(term.pods for term in inter_pod.required))


def _work_of(pods: PodSelector) -> int:
    requirements = (*pods.labels, *(pods.namespace_labels or ()))
    values = len(pods.namespaces) + sum(len(each.values) for each in requirements)
    return 1 + len(requirements) // 2 + values // 50


def _queries(inter_pod: InterPodTerms) -> Iterator[Query]:
    if inter_pod.required:
        yield required_query(inter_pod)
    yield from ((term.pods,) for term in _outward(inter_pod))
    yield from ((spread.pods,) for spread in inter_pod.spread)


def _outward(inter_pod: InterPodTerms) -> Iterator[PodTerm]:
    """The terms that also bear on the pods that they select. Required affinity attracts a bit."""
    yield from inter_pod.forbidden
    yield from inter_pod.preferred
    yield from (PodTerm(term.pods, term.key, 1) for term in inter_pod.required)


def _anchors(query: Query) -> Iterator[Anchor]:
    for pods in query:
        for requirement in pods.labels:
            if requirement.key != _NAMESPACE and requirement.operator == "In":
                yield requirement.key, tuple(dict.fromkeys(requirement.values))
            elif requirement.key != _NAMESPACE and requirement.operator == "Exists":
                yield requirement.key, (None,)
        named = pods.namespace_labels is None
        yield _NAMESPACE, tuple(dict.fromkeys(pods.namespaces)) if named else (None,)


def _standing(info: PodInfo, booking: Booking) -> int:
    if booking.state is State.RELEASING:
        return TERMINATING if info.pod.terminating else EVICTING
    return NOMINATED if booking.state is State.NOMINATED else PLACED

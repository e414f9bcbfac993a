"""Counts the pods that affinity and spread terms are about.

Each distinct query has an `Interest`, kept for as long as some pod has a term with that query.
Interests and booked pods are both filed by label, so a booking meets only the interests that
may match it, and a new interest only the pods that may match it.
"""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.ledger.records import Booking, Entry, State
from gangline.engine.plugins.interface import Rule
from gangline.engine.plugins.interpod.domains import Domains
from gangline.model.affinity import Company, Namespace, PodSelector, PodTerm
from gangline.model.nodes import Node
from gangline.model.pods import Pod, Shape
from gangline.model.reasons import Topic
from gangline.model.selectors import matches

# How a booking stands. A count takes in some of these, as a bit mask.
PROMISED, PLACED, EVICTING, TERMINATING = 1, 2, 4, 8
ANY = PROMISED | PLACED | EVICTING | TERMINATING

_TALLIES = 512
_NAMESPACE = ""  # a pod's namespace is filed like a label, under a key that no label has

Query = tuple[PodSelector, ...]  # a pod must match them all
# A pod that matches has this label, with one of these values or, given (None,), with any.
Anchor = tuple[str, tuple[str | None, ...]]


class Crowd:
    """Some booked pods."""

    __slots__ = ("awaited", "members", "tallies")

    def __init__(self) -> None:
        self.members: dict[Entry, tuple[int, int]] = {}  # each one's row and standing
        self.tallies: dict[tuple[Domains, int], Vector] = {}
        self.awaited: set[int] = set()

    def topic(self, standings: int, sign: int) -> Topic:
        """Woken when the count of these on some node has risen (1) or fallen (-1)."""
        self.awaited.add(standings)
        return self, standings, sign

    def example(self, rows: Mask) -> tuple[str, int]:
        """The name and row of the first member on these nodes, which must have one."""
        return min((entry.pod.key, row) for entry, (row, _) in self.members.items() if rows[row])


class Interest:
    __slots__ = ("anchor", "holders", "matching", "query", "shapes")

    def __init__(self, query: Query) -> None:
        self.query = query
        self.anchor: Anchor = (_NAMESPACE, ())
        self.shapes: WeakSet[Shape] = WeakSet()
        self.matching: Crowd | None = None  # counted once somebody asks
        self.holders: dict[PodTerm, Crowd] = {}  # the pods that have each term


class Bond(NamedTuple):
    """A term of the pod, with the pods that match; or a term about it, with those who have it."""

    term: PodTerm
    crowd: Crowd
    joins: bool  # whether the pod, once booked, is in the crowd


class Census(Rule):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.interests: dict[Query, Interest] = {}
        self._filed: dict[str, dict[str | None, dict[Interest, None]]] = {}
        self._pods: dict[str, dict[str, dict[Entry, None]]] = {}  # for the keys in use only
        self._held: WeakKeyDictionary[Shape, list[Crowd]] = WeakKeyDictionary()
        self._tallies: dict[tuple[Crowd, Domains, int], None] = {}  # oldest first
        self._moves: dict[tuple[Crowd, int], dict[int, int]] = {}  # by row, then by standing
        self._sweep_at = 0

    # What the rules ask

    def prepare(self, entry: Entry) -> Hashable:
        return frozenset(self.about(entry.pod)) if self._filed else None

    def about(self, pod: Pod) -> list[Interest]:
        """The interests that the pod matches."""
        found = []
        for key, value in ((_NAMESPACE, pod.namespace), *pod.labels.items()):
            if filed := self._filed.get(key):
                for interest in (*filed.get(value, ()), *filed.get(None, ())):
                    if self.matches(interest.query, pod):
                        found.append(interest)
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

    def matching(self, query: Query) -> Crowd:
        """The booked pods that match a query of a pod in the ledger."""
        interest = self.interests[query]
        if interest.matching is None:
            interest.matching = Crowd()
            self._recount(interest)
        return interest.matching

    def bond(self, term: PodTerm, pod: Pod) -> Bond:
        return Bond(term, self.matching((term.pods,)), self.matches((term.pods,), pod))

    def bonds_about(self, entry: Entry) -> Iterator[Bond]:
        """The terms that select this pod, of pods that are booked or in its job."""
        for interest in self.about(entry.pod):
            for term, crowd in interest.holders.items():
                joins = crowd in self._held.get(entry.pod.shape, ())
                shapes = (other.pod.shape for other in entry.job.entries.values())
                if joins or crowd.members or any(shape in interest.shapes for shape in shapes):
                    yield Bond(term, crowd, joins)

    def helped(self, query: Query, entry: Entry) -> bool:
        """Whether pods of another shape in its job may yet come to match the query."""
        return any(
            other.pod.shape is not entry.pod.shape and self.matches(query, other.pod)
            for other in entry.job.entries.values()
            if not other.pod.node
        )

    def tally(self, crowd: Crowd, domains: Domains, standings: int) -> Vector:
        """How many are in each domain. Do not modify or keep it."""
        counts = crowd.tallies.get((domains, standings))
        if counts is None:
            if len(self._tallies) >= _TALLIES:
                self._drop_tally(*next(iter(self._tallies)))
            rows = [row for row, standing in crowd.members.values() if standing & standings]
            counts = np.bincount(domains.ids[rows], minlength=len(domains.values))
            counts[0] = 0
            crowd.tallies[domains, standings] = counts
            self._tallies[crowd, domains, standings] = None
        return counts

    def _drop_tally(self, crowd: Crowd, domains: Domains, standings: int) -> None:
        del self._tallies[crowd, domains, standings], crowd.tallies[domains, standings]

    # Changes

    def note(self, entry: Entry, old: Pod | None, new: Pod | None) -> None:
        shape = entry.pod.shape
        if shape.company is None or shape in self._held:
            return
        if len(self.interests) >= self._sweep_at:
            self._sweep()
        for query in _queries(shape.company):
            if query not in self.interests:
                self._file(Interest(query))
            self.interests[query].shapes.add(shape)
        self._held[shape] = [
            self.interests[(term.pods,)].holders.setdefault(term, Crowd())
            for term in dict.fromkeys(_outward(shape.company))
        ]

    def count(self, entry: Entry, booking: Booking, sign: int) -> None:
        if not self.interests:
            return
        pod = entry.pod
        crowds = self._held[pod.shape] if pod.shape.company else []
        if self._pods:  # else no interest is being counted
            for key, value in ((_NAMESPACE, pod.namespace), *pod.labels.items()):
                if key in self._pods:
                    _enter(self._pods[key], value, entry, sign)
            crowds = crowds + [each.matching for each in self.about(pod) if each.matching]
        for crowd in crowds:
            self._move(crowd, entry, booking, sign)

    def _move(self, crowd: Crowd, entry: Entry, booking: Booking, sign: int) -> None:
        if sign > 0:
            crowd.members[entry] = row, standing = booking.row, _standing(entry, booking)
        else:
            row, standing = crowd.members.pop(entry)
        for (domains, standings), counts in crowd.tallies.items():
            if standing & standings and row < len(domains.ids) and (at := domains.ids.item(row)):
                counts[at] += sign
        if crowd.awaited:
            moves = self._moves.setdefault((crowd, row), {})
            moves[standing] = moves.get(standing, 0) + sign

    def news(self) -> Iterator[Topic]:
        for (crowd, _), moves in self._moves.items():
            for standings in crowd.awaited:
                if net := sum([n for standing, n in moves.items() if standing & standings]):
                    yield crowd, standings, 1 if net > 0 else -1
        self._moves.clear()

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        if isinstance(old or new, Node):
            for key in list(self._tallies):
                self._drop_tally(*key)
        elif isinstance(old or new, Namespace):
            for interest in self.interests.values():
                if interest.matching and any(pods.namespace_labels for pods in interest.query):
                    self._recount(interest)
        return ()

    def _recount(self, interest: Interest) -> None:
        crowd, (key, values) = interest.matching, interest.anchor
        assert crowd
        if key not in self._pods:
            self._index(key)
        pods = self._pods[key]
        groups = pods.values() if None in values else [pods.get(v or "", {}) for v in values]
        for entry in (entry for group in groups for entry in group):
            assert entry.booking
            if sign := self.matches(interest.query, entry.pod) - (entry in crowd.members):
                self._move(crowd, entry, entry.booking, sign)

    # The indexes

    def _index(self, key: str) -> None:
        """The only pass over all pods, made when a label key is first used."""
        pods = self._pods[key] = {}
        for tenants in self.ledger.tenants.values():
            for entry in tenants:
                value = entry.pod.namespace if key == _NAMESPACE else entry.pod.labels.get(key)
                if value is not None:
                    _enter(pods, value, entry, 1)

    def _file(self, interest: Interest) -> None:
        """Under its least used anchor: of app=trainer and job=x, only one job gets the first."""

        def load(anchor: Anchor) -> tuple[bool, bool, int]:
            key, values = anchor
            filed = self._filed.get(key, {})
            return key == _NAMESPACE, None in values, sum(len(filed.get(v, ())) for v in values)

        interest.anchor = min(_anchors(interest.query), key=load)
        self.interests[interest.query] = interest
        self._shelve(interest)

    def _shelve(self, interest: Interest) -> None:
        key, values = interest.anchor
        for value in values:
            self._filed.setdefault(key, {}).setdefault(value, {})[interest] = None

    def _sweep(self) -> None:
        """Forget what no pod asks about any more. Doubling the mark keeps this cheap."""
        self.interests = {query: each for query, each in self.interests.items() if each.shapes}
        self._sweep_at = 2 * len(self.interests) + 16
        held = {crowd for crowds in self._held.values() for crowd in crowds}
        self._filed = {}
        for interest in self.interests.values():
            interest.holders = {term: c for term, c in interest.holders.items() if c in held}
            self._shelve(interest)
        used = {each.anchor[0] for each in self.interests.values() if each.matching}
        self._pods = {key: pods for key, pods in self._pods.items() if key in used}


class CensusRule(Rule):
    """A rule that reads the census."""

    @cached_property
    def census(self) -> Census:
        return self.ledger.rule(Census)


def required_query(company: Company) -> Query:
    return tuple(dict.fromkeys(term.pods for term in company.required))


def _queries(company: Company) -> Iterator[Query]:
    if company.required:
        yield required_query(company)
    yield from ((term.pods,) for term in _outward(company))
    yield from ((spread.pods,) for spread in company.spread)


def _outward(company: Company) -> Iterator[PodTerm]:
    """The terms that also bear on the pods that they select. Required affinity attracts a bit."""
    yield from company.forbidden
    yield from company.preferred
    yield from (PodTerm(term.pods, term.key, 1) for term in company.required)


def _anchors(query: Query) -> Iterator[Anchor]:
    for pods in query:
        for requirement in pods.labels:
            if requirement.key != _NAMESPACE and requirement.operator == "In":
                yield requirement.key, tuple(dict.fromkeys(requirement.values))
            elif requirement.key != _NAMESPACE and requirement.operator == "Exists":
                yield requirement.key, (None,)
        named = pods.namespace_labels is None
        yield _NAMESPACE, tuple(dict.fromkeys(pods.namespaces)) if named else (None,)


def _standing(entry: Entry, booking: Booking) -> int:
    if booking.state is State.RELEASING:
        return TERMINATING if entry.pod.terminating else EVICTING
    return PROMISED if booking.state is State.PROMISED else PLACED


def _enter(index: dict[str, dict[Entry, None]], value: str, entry: Entry, sign: int) -> None:
    if sign > 0:
        index.setdefault(value, {})[entry] = None
    else:
        del index[value][entry]
        if not index[value]:
            del index[value]

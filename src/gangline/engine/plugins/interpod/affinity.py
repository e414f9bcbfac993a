"""Inter-pod affinity and anti-affinity."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce

import numpy as np

from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Check,
    Filter,
    Obstacle,
    Score,
    pods_by_shape,
)
from gangline.engine.plugins.interpod.domains import capacity, domains_of
from gangline.engine.plugins.interpod.index import (
    ANY,
    NOMINATED,
    PLACED,
    AffinityIndex,
    InterPodPlugin,
    Query,
    TermMatch,
    required_query,
)
from gangline.engine.work import Cycle
from gangline.model.affinity import InterPodTerms, Namespace
from gangline.model.privacy import named_for
from gangline.model.reasons import Reason

_NO_TERMS = InterPodTerms()
_LEAD_WEIGHT = 1000  # a domain that holds the whole gang outweighs every preference


class AffinityPlugin(InterPodPlugin):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        inter_pod = info.pod.shape.inter_pod
        if inter_pod and inter_pod.required:
            return Affinity(self.index, cycle, info, inter_pod)
        return None


class Affinity(Filter):
    """This filter keeps a pod in the domains that its required pod affinity asks for."""

    coupled = precise = True

    def __init__(
        self, index: AffinityIndex, cycle: Cycle, info: PodInfo, inter_pod: InterPodTerms
    ) -> None:
        self._index, self._info, self._ledger = index, info, index.ledger
        self._cycle, self._tally = cycle, partial(index.tally, budget=cycle.budget)
        self._query = required_query(inter_pod)
        self._matched = index.matching(self._query, cycle.budget)
        self._joins = index.matches(self._query, info.pod)
        keys = dict.fromkeys(term.key for term in inter_pod.required)
        self._domains = [domains_of(self._ledger.nodes, key, cycle.budget) for key in keys]
        self.passes = len(keys)
        self._labelled: Mask = np.logical_and.reduce([d.inside for d in self._domains])
        self._room: Vector = self._labelled * UNLIMITED
        # Nobody is evicted, and no room held, to be near a pod that is on its way out.
        self._standings = PLACED if cycle.lookahead else ANY & ~NOMINATED
        # New labels on its namespace may make it match its own terms.
        self.wake = (self._matched.topic(self._standings, 1), (Namespace, info.pod.namespace))
        if self._joins:  # when the last of the others leaves, it is the first again
            self.wake += (self._matched.topic(self._standings, -1),)

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def room_at(self, row: int) -> int:
        return self._room.item(row)

    def admits(self, sample: PodInfo, row: int) -> bool:
        pairs = zip(self._domains, self._counts(), strict=True)
        near = all(counts.item(domains.ids.item(row)) for domains, counts in pairs)
        return near or (self._labelled.item(row) and self._is_first())

    def ceiling(self) -> Vector:
        return self._room

    @cached_property
    def _helped(self) -> bool:
        return self._index.helped(self._query, self._cycle, self._info)

    @cached_property
    def _capacity(self) -> Callable[[], Vector]:
        return capacity(self._ledger, self._cycle, self._info)

    def after_eviction(self) -> Vector:
        return self._room if self._joins or self._helped else self._room * self.gate(self._info)

    def most_in(self, room: Vector) -> int:
        if self._helped or not self._joins:
            return UNLIMITED
        alone = min(int(domains.total(room)[1:].max(initial=0)) for domains in self._domains)
        return alone if self._is_first() else max(alone, int(room[self.gate(self._info)].sum()))

    def colocation(self) -> Vector | None:
        if any(counts.any() for counts in self._counts()):
            return None
        return max(self._domains, key=lambda domains: len(domains.values)).ids

    def follows(self, info: PodInfo) -> bool:
        return self._index.matches(self._query, info.pod)

    def _counts(self) -> list[Vector]:
        return [self._tally(self._matched, d, self._standings) for d in self._domains]

    def _is_first(self) -> bool:
        """The first of some pods that need each other may go anywhere."""
        return self._joins and not any(map(np.count_nonzero, self._counts()))

    def gate(self, info: PodInfo) -> Mask:
        mask = self._labelled
        if not self._is_first():
            for domains, counts in zip(self._domains, self._counts(), strict=True):
                mask = mask & (counts > 0)[domains.ids]
        return mask

    def limit(self) -> int:
        if self._helped:
            return UNLIMITED
        room = self._capacity() * self.gate(self._info)
        if self._is_first():
            return min(int(domains.total(room).max()) for domains in self._domains)
        return int(room.sum())

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        pods = " and ".join(dict.fromkeys(map(str, self._query)))
        for domains, counts in zip(self._domains, self._counts(), strict=True):
            yield domains.unlabelled(self._ledger.nodes, "pod affinity")
            if not self._is_first():
                text = f"in a {domains.key} with no pod that its pod affinity needs ({pods})"
                yield Obstacle((counts == 0)[domains.ids], Reason.POD_AFFINITY, text)


class AntiAffinityPlugin(InterPodPlugin):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        index, pod = self.index, info.pod
        if not index.entries:
            return None
        terms = (pod.shape.inter_pod or _NO_TERMS).forbidden
        own = [index.term_match(term, pod, cycle.budget) for term in terms]
        theirs = [match for match in index.terms_about(cycle, info) if not match.term.weight]
        return AntiAffinity(index, cycle, info, own, theirs) if own or theirs else None


class AntiAffinity(Filter):
    """This filter enforces required anti-affinity, both the pod's own and other pods' to it."""

    precise = True

    def __init__(
        self,
        index: AffinityIndex,
        cycle: Cycle,
        info: PodInfo,
        own: list[TermMatch],
        theirs: list[TermMatch],
    ) -> None:
        self._index, self._info, self._own = index, info, own
        nodes = index.ledger.nodes
        self._cycle, self._tally = cycle, partial(index.tally, budget=cycle.budget)
        self._matches = [(m, domains_of(nodes, m.term.key, cycle.budget)) for m in own + theirs]
        self.passes = len(self._matches)
        # Where each node is a domain to itself, the whole gang is placed in one step.
        self.coupled = not all(domains.solitary for _, domains in self._matches)
        self._exclusive = [*{d: None for match, d in self._matches[: len(own)] if match.joins}]
        self._ceiling = np.full(nodes.size, UNLIMITED)
        for domains in self._exclusive:
            self._ceiling[domains.inside] = 1
            self.rationing = f"its anti-affinity allows one in each {domains.key}"
        leavings = (match.matched.topic(ANY, -1) for match, _ in self._matches)
        self.wake = (*leavings, (Namespace, info.pod.namespace))

    def room(self, rows: Rows) -> Vector:
        room = self._ceiling[rows]
        for match, domains in self._matches:
            if match.matched.members:
                room = room * (self._tally(match.matched, domains, ANY) == 0)[domains.ids[rows]]
        return room

    def room_at(self, row: int) -> int:
        for (_, matched, _), domains in self._matches:
            if matched.members and self._tally(matched, domains, ANY).item(domains.ids.item(row)):
                return 0
        return int(self._ceiling.item(row))

    @cached_property
    def _capacity(self) -> Callable[[], Vector]:
        return capacity(self._index.ledger, self._cycle, self._info)

    def ceiling(self) -> Vector:
        return self._ceiling

    def limit(self) -> int:
        if not self._exclusive:
            return UNLIMITED
        return self.most_in(np.minimum(self._capacity(), self.room(ALL)))

    def most_in(self, room: Vector) -> int:
        totals = (domains.total(room) for domains in self._exclusive)
        return min(
            (int(total[0] + np.count_nonzero(total[1:])) for total in totals), default=UNLIMITED
        )

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        wanted = self._capacity() > 0
        for position, (match, domains) in enumerate(self._matches):
            taken = self._tally(match.matched, domains, ANY) > 0
            if not taken.any():
                continue
            self._cycle.budget.spend(30 + len(wanted) // 50 + len(match.matched.members) // 3)
            # The pod to name is one whose going would help.
            in_the_way = taken & (domains.total(wanted.astype(np.int64)) > 0)
            pod, row = match.matched.example(
                (in_the_way if in_the_way.any() else taken)[domains.ids]
            )
            name = named_for(info.pod.namespace, pod, "pod")
            where = f"{name} in {domains.name(domains.ids[row])}"
            own = position < len(self._own)
            whose = "that its anti-affinity avoids" if own else "whose anti-affinity avoids it"
            # Another namespace's selector may well hold the name of its job.
            term = f" ({match.term.pods})" if own or name == pod else ""
            text = f"near a pod {whose}{term}, like {where}"
            yield Obstacle(taken[domains.ids], Reason.POD_ANTI_AFFINITY, text)


class PreferencePlugin(InterPodPlugin):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        index, pod = self.index, info.pod
        if not (index.entries and self.ledger.policy.pod_affinity_weight):
            return None
        matches = [
            index.term_match(term, pod, cycle.budget)
            for term in (pod.shape.inter_pod or _NO_TERMS).preferred
        ]
        matches += [match for match in index.terms_about(cycle, info) if match.term.weight]
        return Preference(index, cycle, matches) if matches else None


class Preference(Score):
    """This score follows preferred affinity and anti-affinity, the pod's own and other pods'."""

    plain = precise = True

    def __init__(self, index: AffinityIndex, cycle: Cycle, matches: list[TermMatch]) -> None:
        self._index, self._matches, self.passes = index, matches, 1 + len(matches)
        self._tally = partial(index.tally, budget=cycle.budget)
        self._domains = {
            term.key: domains_of(index.ledger.nodes, term.key, cycle.budget)
            for term, _, _ in matches
        }
        self.coupled = any(match.joins for match in matches)

    def score(self, rows: Rows) -> Vector:
        sums = {key: np.zeros(len(d.values), np.int64) for key, d in self._domains.items()}
        for term, matched, _ in self._matches:
            counts = self._tally(matched, self._domains[term.key], ANY & ~NOMINATED)
            sums[term.key] += term.weight * counts
        span = max(sum(int(np.ptp(values)) for values in sums.values()), 1)
        scale = self._index.ledger.policy.pod_affinity_weight * SCORE / span
        first, *others = (
            (values * scale).astype(np.int64)[self._domains[key].ids[rows]]
            for key, values in sums.items()
        )
        return sum(others, first)


class LeadPlugin(InterPodPlugin):
    """A pod that others of its job must follow goes where there is room for them."""

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        index = self.index
        if len(info.job.pods) == 1 or not (index.entries and index.about(info.pod)):
            return None
        followers = cycle.shared.fetch((self, info.job), lambda: _followers(cycle, info.job))
        scores: dict[Query, Vector] = cycle.shared.fetch((Lead, info.job, cycle.lookahead), dict)
        total = None
        for query in (entry.query for entry in index.about(info.pod)):
            if query in followers and not index.matching(query, cycle.budget).members:
                if query not in scores:
                    each = (self._holding(cycle, infos) for infos in followers[query])
                    scores[query] = reduce(np.add, each)
                total = scores[query] if total is None else total + scores[query]
        return None if total is None else Lead(total)

    def _holding(self, cycle: Cycle, infos: list[PodInfo]) -> Vector:
        """This scores each node by how many of these alike followers its domains would hold."""
        nodes, total = self.ledger.nodes, np.zeros(self.ledger.nodes.size, np.int64)
        waiting = [info for info in infos if info.waiting]
        cycle.budget.spend(len(infos) // 4)
        if waiting:
            room, pods = capacity(self.ledger, cycle, waiting[0])(), len(waiting)
            for term in (waiting[0].pod.shape.inter_pod or _NO_TERMS).required:
                cycle.budget.spend(40 + nodes.size // 50)
                domains = domains_of(nodes, term.key, cycle.budget)
                held = np.minimum(domains.total(room * domains.inside), pods)
                total += (held * (_LEAD_WEIGHT * SCORE) // pods)[domains.ids]
        return total


def _followers(cycle: Cycle, job: Job) -> dict[Query, list[list[PodInfo]]]:
    """This lists the job's pods, shape by shape, under what their required affinity selects."""
    followers: dict[Query, list[list[PodInfo]]] = {}
    for shape, infos in pods_by_shape(cycle, job).items():
        if shape.inter_pod and shape.inter_pod.required:
            cycle.budget.spend(3 * len(shape.inter_pod.required))
            followers.setdefault(required_query(shape.inter_pod), []).append(infos)
    return followers


class Lead(Score):
    plain = True

    def __init__(self, score: Vector) -> None:
        self._score = score

    def score(self, rows: Rows) -> Vector:
        return self._score[rows]

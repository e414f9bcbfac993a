"""Inter-pod affinity and anti-affinity."""

from collections.abc import Iterator

import numpy as np

from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Entry
from gangline.engine.plugins.interface import SCORE, UNLIMITED, Check, Obstacle
from gangline.engine.plugins.interpod.domains import capacity, domains_of
from gangline.engine.plugins.interpod.index import (
    ANY,
    PLACED,
    PROMISED,
    Bond,
    Census,
    CensusRule,
    required_query,
)
from gangline.model.affinity import Company, Namespace
from gangline.model.pods import Shape
from gangline.model.reasons import Reason

_NO_TERMS = Company()
_LEAD_WEIGHT = 1000  # a domain that holds the whole gang outweighs every preference


class AffinityRule(CensusRule):
    def check(self, entry: Entry) -> Check | None:
        company = entry.pod.shape.company
        return Affinity(self.census, entry, company) if company and company.required else None


class Affinity(Check):
    coupled = precise = True

    def __init__(self, census: Census, entry: Entry, company: Company) -> None:
        self._census, self._entry, self._ledger = census, entry, census.ledger
        self._query = required_query(company)
        self._crowd = census.matching(self._query)
        self._joins = census.matches(self._query, entry.pod)
        self._domains = [domains_of(self._ledger.nodes, term.key) for term in company.required]
        self._labelled: Mask = np.logical_and.reduce([d.inside for d in self._domains])
        self._room: Vector = self._labelled * UNLIMITED
        # Nobody is evicted, and no room held, to be near a pod that is on its way out.
        self._standings = PLACED if self._ledger.foreseeing else ANY & ~PROMISED
        # New labels on its namespace may make it match its own terms.
        self.wake = (self._crowd.topic(self._standings, 1), (Namespace, entry.pod.namespace))
        if self._joins:  # when the last of the others leaves, it is the first again
            self.wake += (self._crowd.topic(self._standings, -1),)

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def ceiling(self) -> Vector:
        return self._room

    def _counts(self) -> list[Vector]:
        return [self._census.tally(self._crowd, d, self._standings) for d in self._domains]

    def _is_first(self) -> bool:
        """The first of some pods that need each other may go anywhere."""
        return self._joins and not any(counts.any() for counts in self._counts())

    def gate(self, entry: Entry) -> Mask:
        mask = self._labelled
        if not self._is_first():
            for domains, counts in zip(self._domains, self._counts(), strict=True):
                mask = mask & (counts > 0)[domains.ids]
        return mask

    def limit(self) -> int:
        if self._census.helped(self._query, self._entry):
            return UNLIMITED
        room = capacity(self._ledger, self._entry) * self.gate(self._entry)
        if self._is_first():
            return min(int(domains.total(room).max()) for domains in self._domains)
        return int(room.sum())

    def why(self, entry: Entry) -> Iterator[Obstacle]:
        pods = " and ".join(dict.fromkeys(map(str, self._query)))
        for domains, counts in zip(self._domains, self._counts(), strict=True):
            yield domains.unlabelled(self._ledger.nodes, "pod affinity")
            if not self._is_first():
                text = f"in a {domains.key} with no pod that its pod affinity needs ({pods})"
                yield Obstacle((counts == 0)[domains.ids], Reason.POD_AFFINITY, text)


class AntiAffinityRule(CensusRule):
    def check(self, entry: Entry) -> Check | None:
        census, pod = self.census, entry.pod
        if not census.interests:
            return None
        terms = (pod.shape.company or _NO_TERMS).forbidden
        own = [census.bond(term, pod) for term in terms]
        theirs = [bond for bond in census.bonds_about(entry) if not bond.term.weight]
        return AntiAffinity(census, entry, own, theirs) if own or theirs else None


class AntiAffinity(Check):
    precise = True

    def __init__(self, census: Census, entry: Entry, own: list[Bond], theirs: list[Bond]) -> None:
        self._census, self._entry, self._own = census, entry, own
        nodes = census.ledger.nodes
        self._bonds = [(bond, domains_of(nodes, bond.term.key)) for bond in own + theirs]
        # Where each node is a domain to itself, the whole gang is placed in one step.
        self.coupled = not all(domains.solitary for _, domains in self._bonds)
        self._exclusive = [domains for bond, domains in self._bonds[: len(own)] if bond.joins]
        self._ceiling = np.full(nodes.size, UNLIMITED)
        for domains in self._exclusive:
            self._ceiling[domains.inside] = 1
            self.rationing = f"its anti-affinity allows one in each {domains.key}"
        leavings = (bond.crowd.topic(ANY, -1) for bond, _ in self._bonds)
        self.wake = (*leavings, (Namespace, entry.pod.namespace))

    def room(self, rows: Rows) -> Vector:
        room = self._ceiling[rows]
        for bond, domains in self._bonds:
            if bond.crowd.members:
                room = room * (self._census.tally(bond.crowd, domains, ANY) == 0)[domains.ids[rows]]
        return room

    def room_at(self, row: int) -> int:
        tally = self._census.tally
        taken = any(tally(bond.crowd, d, ANY)[d.ids[row]] for bond, d in self._bonds)
        return 0 if taken else self._ceiling.item(row)

    def ceiling(self) -> Vector:
        return self._ceiling

    def limit(self) -> int:
        if not self._exclusive:
            return UNLIMITED
        room = np.minimum(capacity(self._census.ledger, self._entry), self.room(ALL))
        totals = (domains.total(room) for domains in self._exclusive)
        return min(int(total[0] + np.count_nonzero(total[1:])) for total in totals)

    def why(self, entry: Entry) -> Iterator[Obstacle]:
        wanted = capacity(self._census.ledger, entry) > 0
        for index, (bond, domains) in enumerate(self._bonds):
            taken = self._census.tally(bond.crowd, domains, ANY) > 0
            if not taken.any():
                continue
            # The pod to name is one whose going would help.
            in_the_way = taken & (domains.total(wanted.astype(np.int64)) > 0)
            pod, row = bond.crowd.example((in_the_way if in_the_way.any() else taken)[domains.ids])
            where = f"{pod} in {domains.name(domains.ids[row])}"
            if index < len(self._own):
                text = f"near a pod that its anti-affinity avoids ({bond.term.pods}), like {where}"
            else:
                text = f"near a pod whose anti-affinity avoids it ({bond.term.pods}), like {where}"
            yield Obstacle(taken[domains.ids], Reason.POD_ANTI_AFFINITY, text)


class PreferenceRule(CensusRule):
    def check(self, entry: Entry) -> Check | None:
        census, pod = self.census, entry.pod
        if not (census.interests and self.ledger.policy.pod_affinity_weight):
            return None
        bonds = [census.bond(term, pod) for term in (pod.shape.company or _NO_TERMS).preferred]
        bonds += [bond for bond in census.bonds_about(entry) if bond.term.weight]
        return Preference(census, bonds) if bonds else None


class Preference(Check):
    plain = precise = True

    def __init__(self, census: Census, bonds: list[Bond]) -> None:
        self._census, self._bonds = census, bonds
        self._domains = {b.term.key: domains_of(census.ledger.nodes, b.term.key) for b in bonds}
        self.coupled = any(bond.joins for bond in bonds)

    def score(self, rows: Rows) -> Vector:
        sums = {key: np.zeros(len(d.values), np.int64) for key, d in self._domains.items()}
        for term, crowd, _ in self._bonds:
            counts = self._census.tally(crowd, self._domains[term.key], ANY & ~PROMISED)
            sums[term.key] += term.weight * counts
        span = max(sum(int(np.ptp(values)) for values in sums.values()), 1)
        scale = self._census.ledger.policy.pod_affinity_weight * SCORE / span
        first, *others = (
            (values * scale).astype(np.int64)[self._domains[key].ids[rows]]
            for key, values in sums.items()
        )
        return sum(others, first)


class LeadRule(CensusRule):
    """A pod that others of its job must follow goes where there is room for them."""

    def check(self, entry: Entry) -> Check | None:
        census = self.census
        if len(entry.job.entries) == 1 or not (census.interests and census.about(entry.pod)):
            return None
        followers: dict[Shape, list[Entry]] = {}
        for other in entry.job.waiting():
            followers.setdefault(other.pod.shape, []).append(other)
        scores = []
        for shape, entries in followers.items():
            company = shape.company or _NO_TERMS
            query = required_query(company)
            if query and census.matches(query, entry.pod) and not census.matching(query).members:
                room, pods = capacity(self.ledger, entries[0]), len(entries)
                for term in company.required:
                    domains = domains_of(self.ledger.nodes, term.key)
                    held = np.minimum(domains.total(room * domains.inside), pods)
                    scores.append((held * (_LEAD_WEIGHT * SCORE) // pods)[domains.ids])
        return Lead(np.sum(scores, axis=0)) if scores else None


class Lead(Check):
    plain = True

    def __init__(self, score: Vector) -> None:
        self._score = score

    def score(self, rows: Rows) -> Vector:
        return self._score[rows]

"""Sets of nodes that are close on the network, nested in one another."""

from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from operator import attrgetter

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.nodes import Vector

_NO_ROWS = np.empty(0, np.int64)
_NAME = attrgetter("name")


class Tier(Struct):
    """A tier numbers each node's domain in `column`. Number 0 is no domain."""

    number: int
    name: str
    column: Vector
    domain_names: Sequence[str]  # by those numbers


class Level:
    """Some domains, laid out so that one call reduces a node column for each of them."""

    def __init__(self, domains: Sequence["Domain"]) -> None:
        self.domains = domains
        self._rows = np.concatenate([domain.rows for domain in domains])
        self._starts = np.cumsum([0, *(len(domain.rows) for domain in domains[:-1])])

    def sums(self, column: Vector) -> Vector:
        return np.add.reduceat(column[self._rows], self._starts)

    def minima(self, column: Vector) -> Vector:
        return np.minimum.reduceat(column[self._rows], self._starts)

    def as_tier(self, size: int) -> Tier:
        column = np.zeros(size, np.int64)
        for number, domain in enumerate(self.domains, 1):
            column[domain.rows] = number
        first = self.domains[0]
        return Tier(first.tier, first.tier_name, column, ["", *(d.name for d in self.domains)])


class Domain:
    """A domain is a set of nodes that are close on the network, such as a rack.

    Its rows keep each child's nodes together, so neighbours in the list are neighbours on the wire.
    """

    def __init__(
        self,
        name: str,
        tier: int,
        tier_name: str,
        own: Vector,
        children: Iterable["Domain"] = (),
        disjoint: bool = False,
    ) -> None:
        """`disjoint` promises that no row is given twice, which saves most of the work."""
        self.name, self.tier, self.tier_name = name, tier, tier_name
        self.children = [child for child in children if len(child.rows)]
        below = [child.rows for child in self.children]
        if below and not disjoint:
            below = [_distinct(below)]
            own = own[~np.isin(own, below[0])]
        self._own = own
        self.rows: Vector = np.concatenate([*below, own]) if below else own

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self.rows.tolist())

    def holds(self, rows: Set[int]) -> bool:
        """The whole cluster, which has no name, also holds pods whose node has been deleted."""
        return not (rows and (self.name or self.tier_name)) or rows <= self.members

    @cached_property
    def branches(self) -> Level:
        """Its children, and its other nodes as one more."""
        loose = [Domain("", 0, "", self._own)] if len(self._own) else []
        return Level([*self.children, *loose])

    @cached_property
    def levels(self) -> list[tuple[int, Level]]:
        """This domain and all below it, by rising tier and then by name."""
        tiers: dict[int, list[Domain]] = {}
        for domain in sorted(self.walk(), key=lambda domain: (domain.tier, domain.name)):
            tiers.setdefault(domain.tier, []).append(domain)
        return [(tier, Level(domains)) for tier, domains in tiers.items() if len(self.rows)]

    def walk(self) -> Iterator["Domain"]:
        stack = [self]
        while stack:
            domain = stack.pop()
            yield domain
            stack += domain.children

    def only(self, rows: Set[int]) -> "Domain":
        """The same domain, as if it had no other nodes."""
        own = np.array([row for row in self._own.tolist() if row in rows], np.int64)
        below = [child.only(rows) for child in self.children if not child.members.isdisjoint(rows)]
        return Domain(self.name, self.tier, self.tier_name, own, below)

    def around(self, rows: Iterable[int], limit: int) -> list["Domain"]:
        """The domains in this one that hold all these rows, up to a tier, tightest first."""
        wanted = set(rows)
        return [
            domain
            for tier, level in self.levels
            for domain in level.domains
            if tier <= limit and domain.holds(wanted)
        ]


def split(rows: Vector, tiers: Sequence[Tier], compact: bool = False) -> list[Domain]:
    """This nests the rows in domains. The tiers come tightest first.

    A node that is in no domain of one tier stays in those of the others. With `compact`, domains
    that have the same nodes are one, which has the widest one's name and the tightest one's tier.
    """

    def nest(nodes: list[list[int]], depth: int) -> tuple[list[Domain], list[int]]:
        """This returns the domains of the first so many tiers, and the rows that are in none."""
        if not depth:
            return [], [node[0] for node in nodes]
        tier, domains, loose = tiers[depth - 1], list[Domain](), list[int]()
        members: dict[int, list[list[int]]] = {}
        for node in nodes:
            members.setdefault(node[depth], []).append(node)
        for number in sorted(members):
            children, own = nest(members[number], depth - 1)
            name = tier.domain_names[number]
            if not number:
                domains, loose = children, own
            elif compact and len(children) == 1 and not own:
                children[0].name, children[0].tier_name = name, tier.name
                domains += children
            else:
                rest = np.array(own, np.int64)
                domains.append(Domain(name, tier.number, tier.name, rest, children, disjoint=True))
        domains.sort(key=_NAME)
        return domains, loose

    if not tiers:
        return []
    # Most domains are a few nodes, for which lists are many times faster than arrays.
    table = np.column_stack([rows, *(tier.column[rows] for tier in tiers)])
    return nest(table.tolist(), len(tiers))[0]


def _distinct(parts: list[Vector]) -> Vector:
    rows = np.concatenate([_NO_ROWS, *parts])
    return rows[np.sort(np.unique(rows, return_index=True)[1])] if len(parts) > 1 else rows

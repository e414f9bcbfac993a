"""The network as a tree of domains, built from HyperNodes and from node labels."""

from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property

import numpy as np
import re2

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Nodes, Vector
from gangline.model.nodes import HyperNode, Topology

_NO_ROWS = np.empty(0, np.int64)
_DOMAIN_WORK = 30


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


class Domain:
    """A domain is a set of nodes that are close on the network, such as a rack.

    Its rows keep each child's nodes together, so neighbours in the list are neighbours on the wire.
    """

    def __init__(
        self, name: str, tier: int, tier_name: str, own: Vector, children: Iterable["Domain"] = ()
    ) -> None:
        self.name, self.tier, self.tier_name = name, tier, tier_name
        self.children = [child for child in children if len(child.rows)]
        below = _distinct([child.rows for child in self.children])
        self._own = own[~np.isin(own, below)] if len(below) else own
        self.rows: Vector = np.concatenate([below, self._own])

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


class NetworkTree:
    """This tree holds every network domain, under one root for the whole cluster.

    A broken HyperNode is left out with all above it. The rest of the tree works.
    """

    def __init__(self, ledger: Ledger) -> None:
        nodes, hypernodes = ledger.nodes, ledger.all(HyperNode)
        self.problems = _problems(hypernodes)
        self.named: dict[str, Domain] = {}
        self._size, self._widest = nodes.size, dict[int, Vector]()
        for hypernode in _children_first(hypernodes):
            if hypernode.key not in self.problems:
                self._add(hypernode, nodes)
        below = {child.name for domain in self.named.values() for child in domain.children}
        tops = [domain for name, domain in sorted(self.named.items()) if name not in below]
        everything = _by_name(nodes, np.flatnonzero(nodes.present))
        labels = ledger.policy.topology_labels
        tops += _from_labels(nodes, labels, everything)
        self.tiers = {h.tier_name: h.tier for _, h in sorted(hypernodes.items()) if h.tier_name}
        self.tiers |= {key: tier for tier, key in enumerate(labels, 1)}
        top = max((domain.tier for top in tops for domain in top.walk()), default=0)
        self.root = Domain("", top + 1, "", everything, tops)
        domains = sum(1 for _ in self.root.walk())
        ledger.meter.add(_DOMAIN_WORK * domains + nodes.size * (1 + len(labels)) // 3)

    def _add(self, hypernode: HyperNode, nodes: Nodes) -> None:
        mask = np.zeros(nodes.size, bool)
        mask[[nodes.rows[name] for name in hypernode.node_names if name in nodes.rows]] = True
        for selector in hypernode.node_selectors:
            mask |= nodes.matching(selector)
        for pattern in hypernode.node_patterns:
            mask[_searched(nodes, pattern)] = True
        own = _by_name(nodes, np.flatnonzero(mask & nodes.present))
        children = [self.named[name] for name in sorted(hypernode.children) if name in self.named]
        key, tier = hypernode.key, hypernode.tier
        self.named[key] = Domain(key, tier, hypernode.tier_name, own, children)

    def widest(self, limit: int) -> Vector:
        """This numbers the widest domains up to a tier, and gives each row's, or 0 for none."""
        if limit not in self._widest:
            numbers = self._widest[limit] = np.zeros(self._size, np.int64)
            domains = (
                d for tier, level in self.root.levels if tier <= limit for d in level.domains
            )
            for number, domain in enumerate(domains, 1):
                numbers[domain.rows] = number
        return self._widest[limit]

    def above(self, row: int) -> list[Domain]:
        """These domains hold the node."""
        found = [self.root]
        for domain in found:
            found += [child for child in domain.children if row in child.members]
        return found

    def limit(self, topology: Topology | None) -> int:
        """The highest tier allowed. The root, which is no real domain, meets no hard limit."""
        if topology is None or not topology.hard:
            return self.root.tier
        tier = self.tiers[topology.tier_name] if topology.tier_name else topology.tier
        return self.root.tier if tier is None else min(tier, self.root.tier - 1)


def _searched(nodes: Nodes, pattern: str) -> list[int]:
    # One pass over all names at once: a call for each would cost seconds on a large tree.
    def index() -> tuple[bytes, Vector]:
        names = [name.encode() for name in nodes.names]
        return b"\n".join(names), np.cumsum([len(name) + 1 for name in names])

    text, ends = nodes.cached_by_layout("names as lines", index)
    options = re2.Options()
    options.never_nl = True
    if not text or any(mark in pattern for mark in ("\\A", "\\z", "\\C", "\\Q", "(?")):
        search = re2.compile(pattern).search  # these could tell a line from a whole text
        return [row for row, name in enumerate(nodes.names) if search(name)]
    # A match takes the rest of its line, or "." would match once for every character.
    found = re2.compile(f"(?m)(?:{pattern}).*".encode(), options).finditer(text)
    return list(np.searchsorted(ends, [match.start() for match in found], side="right"))


def _distinct(parts: list[Vector]) -> Vector:
    rows = np.concatenate([_NO_ROWS, *parts])
    return rows[np.sort(np.unique(rows, return_index=True)[1])] if len(parts) > 1 else rows


def _by_name(nodes: Nodes, rows: Vector) -> Vector:
    return rows[np.argsort(nodes.name_rank[rows])]


def _children_first(hypernodes: dict[str, HyperNode]) -> list[HyperNode]:
    """Leaves out those in a loop, and those above one."""
    blockers = {key: set(h.children) & hypernodes.keys() for key, h in hypernodes.items()}
    parents = _parents(hypernodes)
    order = [key for key, below in blockers.items() if not below]
    for key in order:
        for parent in parents.get(key, ()):
            blockers[parent].remove(key)
            if not blockers[parent]:
                order.append(parent)
    return [hypernodes[key] for key in order]


def _parents(hypernodes: dict[str, HyperNode]) -> dict[str, list[str]]:
    parents: dict[str, list[str]] = {}
    for key, hypernode in sorted(hypernodes.items()):
        for child in set(hypernode.children) & hypernodes.keys():
            parents.setdefault(child, []).append(key)
    return parents


def _problems(hypernodes: dict[str, HyperNode]) -> dict[str, str]:
    order = _children_first(hypernodes)
    looped = hypernodes.keys() - {hypernode.key for hypernode in order}
    problems = dict.fromkeys(looped, "its members form a loop, or lead into one")
    parents = _parents(hypernodes)
    for hypernode in order:
        key = hypernode.key
        broken = min((child for child in hypernode.children if child in problems), default="")
        if hypernode.problem:
            problems[key] = hypernode.problem
        elif len(parents.get(key, ())) > 1:
            problems[key] = f"it has more than one parent: {', '.join(parents[key])}"
        elif broken:
            problems[key] = f"its member {broken} is broken"
    return problems


def _from_labels(nodes: Nodes, keys: Sequence[str], rows: Vector) -> list[Domain]:
    """A node that lacks a tier's label is in no domain of that tier, but stays in the others."""
    if not keys:
        return []
    column, ids = nodes.label(keys[-1])
    values = list(ids)
    domains = []
    for number in np.unique(column[rows]).tolist():
        own = rows[column[rows] == number]
        children = _from_labels(nodes, keys[:-1], own)
        name = values[number]
        domains += children if name is None else [Domain(name, len(keys), keys[-1], own, children)]
    return sorted(domains, key=lambda domain: domain.name)

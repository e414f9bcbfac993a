"""The network as a tree of domains, built from HyperNodes and from node labels."""

from collections.abc import Container, Iterable, Sequence
from copy import copy

import numpy as np
import re2

from gangline.engine.ledger.domains import Domain, Tier, split
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Nodes, Vector
from gangline.model.containers import Cache
from gangline.model.groups import Group
from gangline.model.nodes import HyperNode, Topology

CLIQUE_LABEL = "nvidia.com/gpu.clique"  # names an NVLink domain
MOST_LABELS = 4  # that one job may name as tiers, since its tree is built without a pause

_DOMAIN_WORK = 15
_LABEL_TREES = 16


class NetworkTree:
    """This tree holds every network domain, under one root for the whole cluster.

    A broken HyperNode is left out with all above it. The rest of the tree works.
    """

    def __init__(self, ledger: Ledger) -> None:
        nodes, hypernodes = ledger.nodes, ledger.all(HyperNode)
        self.problems = _problems(hypernodes)
        self.named: dict[str, Domain] = {}
        self._ledger, self._widest = ledger, dict[int, Vector]()
        self._label_trees = Cache(_LABEL_TREES)
        self._cliques = _cliques(nodes, ledger.policy.topology_labels)
        for hypernode in _children_first(hypernodes):
            if hypernode.key not in self.problems:
                self._add(hypernode, nodes)
        below = {child.name for domain in self.named.values() for child in domain.children}
        tops = [domain for name, domain in sorted(self.named.items()) if name not in below]
        everything = _by_name(nodes, np.flatnonzero(nodes.present))
        labels = ledger.policy.topology_labels
        tiers = [_label_tier(nodes, key, tier) for tier, key in enumerate(labels, 1)]
        tops += split(everything, self._cliques + tiers) if tiers else []
        tops += self._cliques_in(everything, tops)
        self.tiers = {h.tier_name: h.tier for _, h in sorted(hypernodes.items()) if h.tier_name}
        self.tiers |= {key: tier for tier, key in enumerate(labels, 1)}
        top = max((domain.tier for top in tops for domain in top.walk()), default=0)
        self._set_root(Domain("", top + 1, "", everything, tops), len(labels))

    def _set_root(self, root: Domain, columns: int) -> None:
        self.root = root
        domains = sum(1 for _ in root.walk())
        self._ledger.meter.add(_DOMAIN_WORK * domains + len(root.rows) * (1 + columns))

    def _cliques_in(self, rows: Vector, taken: Sequence[Domain]) -> list[Domain]:
        if self._cliques and taken:
            rows = rows[~np.isin(rows, np.concatenate([domain.rows for domain in taken]))]
        return split(rows, self._cliques)

    def for_job(self, whole: Topology | None, parts: Iterable[Topology | None]) -> "NetworkTree":
        """A job may name any node label as its tier, as native PodGroups and Kueue's users do.

        Such a job gets a tree whose widest domains are that label's values. The name stays unknown
        where no node has the label, where it cannot be set under the job's own numbered tier, and
        where the job names more than `MOST_LABELS`.
        """
        wishes = [wish for wish in (whole, *parts) if wish and wish.tier_name]
        if all(wish.tier_name in self.tiers for wish in wishes):
            return self
        nodes, known = self._ledger.nodes, self._ledger.policy.topology_labels
        labels = {w.tier_name for w in wishes} - (self.tiers.keys() - set(known))
        if len(labels) > MOST_LABELS:
            return self
        self._ledger.meter.add(len(labels) * (5 + nodes.size // 3))
        values = {key: n for key in labels if (n := len(nodes.label(key)[1]) - 1)}
        outer = whole.tier_name if whole else ""
        limited = whole is not None and whole.hard and (outer or whole.tier is not None)
        if values.keys() <= self.tiers.keys() or (limited and outer not in values):
            return self
        keys = tuple(sorted(values, key=lambda key: (key == outer, -values[key], key)))
        required = frozenset(wish.tier_name for wish in wishes if wish.hard)
        tree: NetworkTree = self._label_trees.fetch(
            (keys, required), lambda: self._under_labels(keys, required)
        )
        return tree

    def unmet_preference(self, group: Group) -> str:
        """This returns a warning if the group prefers a tier that does not exist."""
        wishes = (group.topology, *(policy.topology for policy in group.subgroups))
        names = {w.tier_name for w in wishes if w and w.tier_name and not w.hard} - {*self.tiers}
        if len(names) > MOST_LABELS:
            return f"it prefers more than {MOST_LABELS} node labels as tiers, so all are ignored"
        absent = sorted(name for name in names if not self._ledger.nodes.label(name)[0].any())
        text = (
            f"its preference for {', '.join(absent)} is ignored: no tier or node label is so named"
        )
        return text if absent else ""

    def _under_labels(self, keys: Sequence[str], required: Container[str]) -> "NetworkTree":
        """The known domains stay inside the labels' domains, so that ranks are still neighbours."""
        nodes, tree, rows = self._ledger.nodes, copy(self), self.root.rows
        added = [_label_tier(nodes, key, tier) for tier, key in enumerate(keys, self.root.tier)]
        kept = [level.as_tier(nodes.size) for _, level in self.root.levels[:-1]]
        labelled = rows
        for tier in added:
            labelled = labelled[tier.column[labelled] > 0] if tier.name in required else labelled
        tree.tiers, tree._widest = self.tiers | {tier.name: tier.number for tier in added}, {}
        tops = split(labelled, kept + added, compact=True)
        tree._set_root(Domain("", self.root.tier + len(keys), "", rows, tops), len(kept + added))
        return tree

    def _add(self, hypernode: HyperNode, nodes: Nodes) -> None:
        mask = np.zeros(nodes.size, bool)
        mask[[nodes.rows[name] for name in hypernode.node_names if name in nodes.rows]] = True
        for selector in hypernode.node_selectors:
            mask |= nodes.matching(selector)
        for pattern in hypernode.node_patterns:
            mask[_searched(nodes, pattern)] = True
        own = _by_name(nodes, np.flatnonzero(mask & nodes.present))
        children = [self.named[name] for name in sorted(hypernode.children) if name in self.named]
        children += self._cliques_in(own, children) if hypernode.tier else []
        key, tier = hypernode.key, hypernode.tier
        self.named[key] = Domain(key, tier, hypernode.tier_name, own, children)

    def widest(self, limit: int) -> Vector:
        """This numbers the widest domains up to a tier, and gives each row's, or 0 for none."""
        if limit not in self._widest:
            numbers = self._widest[limit] = np.zeros(self._ledger.nodes.size, np.int64)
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


def _label_tier(nodes: Nodes, key: str, number: int) -> Tier:
    column, ids = nodes.label(key)
    return Tier(number, key, column, [value or "" for value in ids])


def _cliques(nodes: Nodes, listed: Sequence[str]) -> list[Tier]:
    """Unless the configuration places them, cliques are tier 0, so no other tier's number moves."""
    tier = _label_tier(nodes, CLIQUE_LABEL, 0)
    # A server that is linked to no other is a clique of its own, which says nothing.
    tier.column = np.where(np.bincount(tier.column)[tier.column] > 1, tier.column, 0)
    return [tier] if CLIQUE_LABEL not in listed and tier.column.any() else []

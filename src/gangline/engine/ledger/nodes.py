"""The node table: one row per node name, so that plugins work on all nodes at once."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gangline.model.containers import Cache, Slots, tally
from gangline.model.nodes import Node
from gangline.model.quantity import Resources
from gangline.model.selectors import NodeSelector, NodeTerm, Requirement, Selector

Vector = NDArray[np.int64]
Thousandths = NDArray[np.float64]  # whose sums would overflow an integer
Mask = NDArray[np.bool_]
Rows = slice | NDArray[np.intp]
ALL = slice(None)

_CACHE_SIZE, _RECENT_SIZE = 1024, 64
_MOST_LABELS = 1024  # keys that are remembered as read; beyond that, every label counts as read


class Columns(dict[Any, Vector]):
    """Integer vectors over the rows, by any key. A missing one reads as zeros, and is read-only."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __missing__(self, key: Hashable) -> Vector:
        zeros = np.zeros(self.size, np.int64)
        zeros.flags.writeable = False
        return zeros

    def open(self, key: Hashable) -> Vector:
        """This returns a column to write to, which it adds if need be."""
        column = self.get(key)
        if column is None:
            column = self[key] = np.zeros(self.size, np.int64)
        return column

    def prune(self, key: Hashable) -> None:
        """This drops a column if it holds only zeros."""
        if key in self and not self[key].any():
            del self[key]

    def grow(self, size: int) -> None:
        for key, column in self.items():
            self[key] = np.pad(column, (0, size - self.size))
        self.size = size


class Amounts(Columns):
    """These columns hold some resources for each slot. A column lasts while a slot uses it."""

    def __init__(self) -> None:
        super().__init__(0)
        self._names: dict[int, Resources] = {}  # by slot
        self._users: dict[str, int] = {}

    def fill(self, slot: int, amounts: Resources) -> None:
        self._names[slot] = amounts
        for name, units in amounts.items():
            self.open(name)[slot] = min(units, 2**62)
            tally(self._users, name, 1)

    def at(self, slot: int) -> Resources:
        return self._names[slot]

    def vacate(self, slot: int) -> None:
        for name in self._names.pop(slot):
            if tally(self._users, name, -1):
                self[name][slot] = 0
            else:
                del self[name]


class Nodes:
    """This table numbers the nodes, and caches the masks and vectors that are derived from them.

    A row lasts while its node exists or anything is booked on its name.
    """

    def __init__(self) -> None:
        self._slots = Slots("", 1 / 16, self._resize)
        self.rows, self.names = self._slots.of, self._slots.keys
        self.at: list[Node | None] = []
        self.version = 0  # it rises whenever what is derived from the nodes goes out of date
        self.layout = 0  # it rises only when the names do, or a label that has been read
        self._labels_read: set[str] = set()
        self._columns: list[Columns] = []
        self._cache = Cache(_CACHE_SIZE)
        # `cached(key, make)` keeps a value until a node changes. Callers must not modify it.
        self.cached = self._cache.fetch
        self._recent = Cache(_RECENT_SIZE)
        # The same, for values that differ with each shape of pod, and so would crowd out the rest.
        self.recent = self._recent.fetch
        self._layout_cache = Cache(_CACHE_SIZE)
        # The same, for a value that depends on nothing but names and what `label` returns.
        self.cached_by_layout = self._layout_cache.fetch

    @property
    def size(self) -> int:
        return len(self.at)

    def columns(self) -> Columns:
        """New columns that grow with the table. Growing replaces the vectors in them."""
        self._columns.append(Columns(self.size))
        return self._columns[-1]

    def row(self, name: str) -> int:
        row = self.rows.get(name)
        if row is None:
            row = self._slots.take(name)
            self._forget_layout()
        return row

    def put(self, row: int, node: Node | None) -> None:
        old, self.at[row] = self.at[row], node
        if old is None or node is None or self._relabelled(old, node):
            self._forget_layout()
        elif replace(old, labels=node.labels) != node:
            self.forget()

    def _relabelled(self, old: Node, new: Node) -> bool:
        keys, read = {key for key, _ in old.labels.items() ^ new.labels.items()}, self._labels_read
        return bool(keys) and (len(read) >= _MOST_LABELS or not read.isdisjoint(keys))

    def reading(self, *keys: str) -> None:
        """Whatever is cached from these labels without a call to `label` must declare them."""
        if len(self._labels_read) < _MOST_LABELS:
            self._labels_read.update(keys)

    def _forget_layout(self) -> None:
        self.layout += 1
        self._layout_cache.clear()
        self._labels_read.clear()
        self.forget()

    def forget(self) -> None:
        self.version += 1
        self._cache.clear()
        self._recent.clear()

    def free(self, row: int) -> None:
        self._slots.release(self.names[row])

    def _resize(self, size: int) -> None:
        self.at += [None] * (size - self.size)
        for columns in self._columns:
            columns.grow(size)

    def declaring(self, feature: str) -> Mask:
        return self.where(f"declares {feature}", lambda node: feature in node.features)

    def where(self, key: Hashable, test: Callable[[Node], object]) -> Mask:
        """The existing nodes that pass a test, cached under `key`."""
        return self.cached(key, lambda: np.array([bool(n and test(n)) for n in self.at], bool))

    @property
    def present(self) -> Mask:
        return self.cached_by_layout(
            "present", lambda: np.array([n is not None for n in self.at], bool)
        )

    @property
    def usable(self) -> Mask:
        return self.where("usable", lambda node: node.ready and not node.cordoned)

    @property
    def name_rank(self) -> Vector:
        # Rows follow the order of arrival, which changes across restarts. Ties must not.
        def rank() -> Vector:
            return np.argsort(sorted(range(self.size), key=self.names.__getitem__))

        return self.cached_by_layout("name rank", rank)

    def label(self, key: str | None) -> tuple[Vector, dict[str | None, int]]:
        """Each row's value of a label (None for its name) as an id, and the ids. Absent is 0."""

        def number() -> tuple[Vector, dict[str | None, int]]:
            if key is not None:
                self.reading(key)
            ids: dict[str | None, int] = {None: 0}
            values = (
                None if node is None else node.key if key is None else node.labels.get(key)
                for node in self.at
            )
            return np.array([ids.setdefault(value, len(ids)) for value in values], np.int64), ids

        return self.cached_by_layout(("label", key), number)

    def matching(self, selector: Selector) -> Mask:
        return self.cached_by_layout(selector, lambda: self._meeting(selector, ()))

    def matching_term(self, term: NodeTerm) -> Mask:
        if not (term.labels or term.names):
            return np.zeros(self.size, bool)
        return self.cached_by_layout(term, lambda: self._meeting(term.labels, term.names))

    def matching_any(self, terms: NodeSelector) -> Mask:
        mask = np.zeros(self.size, bool)
        for term in terms:
            mask |= self.matching_term(term)
        return mask

    def _meeting(self, labels: Selector, names: Selector) -> Mask:
        mask = self.present.copy()
        for requirement in labels:
            mask &= self._holding(requirement.key, requirement)
        for requirement in names:
            mask &= self._holding(None, requirement)
        return mask

    def _holding(self, key: str | None, requirement: Requirement) -> Mask:
        column, ids = self.label(key)
        if requirement.operator in ("In", "NotIn"):  # a host name label has a value for each node
            holds = np.zeros(len(ids), bool)
            holds[[ids[value] for value in requirement.values if value in ids]] = True
            holds ^= requirement.operator == "NotIn"
        else:
            holds = np.array([requirement.holds(value) for value in ids])
        return holds[column]

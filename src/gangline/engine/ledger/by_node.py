"""Sums up some of the running pods by node, such as what evicting them would free.

One search for victims after another asks about nearly the same pods. So the answers are kept, and
only the nodes on which something differs are summed up again.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Vector

Column = NDArray[Any]


class Pods(Protocol):
    """This is the part of `RunningPods` that says which slots have changed."""

    writes: int
    written: Vector

    @property
    def table(self) -> Mapping[str, Column]: ...


class Fold(NamedTuple):
    """On each node, the chosen pods' values are combined in this way."""

    combine: np.ufunc
    values: Column  # by slot
    empty: float = 0  # for a node with no chosen pod
    foreign: bool = False  # the values are not the running pods' own, so no write tells of a change


class ByNode:
    """It must be asked for the same kinds of fold each time."""

    def __init__(self, pods: Pods, ledger: Ledger) -> None:
        self._pods, self._ledger = pods, ledger
        self._results: list[Column] = []
        self._inputs: list[Column] = []
        self._rows: Vector = np.zeros(0, np.int64)
        self._seen = 0

    def fold(self, chosen: Mask, folds: Sequence[Fold]) -> list[Column]:
        """This gives a column for each fold. Do not modify or keep them."""
        pods, size, rows = self._pods, self._ledger.nodes.size, self._pods.table["row"]
        inputs = [chosen, *[each.values for each in folds if each.foreign]]
        if self._results and len(self._results[0]) == size and len(self._rows) == len(rows):
            changed = pods.written > self._seen
            for old, new in zip(self._inputs, inputs, strict=True):
                changed |= old != new
            slots, stale = changed.nonzero()[0], np.zeros(size, bool)
            stale[rows[slots]] = stale[self._rows[slots]] = True
            nodes, slots = stale.nonzero()[0], (chosen & stale.take(rows)).nonzero()[0]
            for result, each in zip(self._results, folds, strict=True):
                result[nodes] = each.empty
        else:
            slots = chosen.nonzero()[0]
            self._results = [np.full(size, each.empty, each.values.dtype) for each in folds]
        on = rows[slots]
        for result, each in zip(self._results, folds, strict=True):
            each.combine.at(result, on, each.values[slots])
        self._inputs, self._rows = [each.copy() for each in inputs], rows.copy()
        self._seen = pods.writes
        self._ledger.meter.add(20 + len(rows) // 100 + len(folds) * (4 + len(slots) // 100))
        return self._results

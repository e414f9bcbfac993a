"""The least that parked jobs need, as columns, so that freed room is compared with all at once."""

from collections.abc import Callable
from typing import Generic, TypeVar, cast

import numpy as np

from gangline.engine.ledger.nodes import Columns
from gangline.engine.ledger.records import Least
from gangline.model.containers import Slots
from gangline.model.quantity import LARGEST, Resources

T = TypeVar("T")


class RoomIndex(Generic[T]):
    """This index finds the parked jobs for which some amount of free room may be enough."""

    def __init__(self) -> None:
        self._on_a_node, self._in_all = Columns(0), Columns(0)
        self._turn = np.zeros(0, np.int64)  # when each slot was filled, or 0 for an empty one
        self._turns = 0
        self._slots = Slots[T | None](None, 1, self._resize)

    def add(self, owner: T, least: Least) -> None:
        slot = self._slots.take(owner)
        self._turn[slot] = self._turns = self._turns + 1
        for columns, amounts in ((self._on_a_node, least.on_a_node), (self._in_all, least.in_all)):
            for name in {*columns, *amounts}:
                columns[name][slot] = min(amounts.get(name, 0), LARGEST)

    def remove(self, owner: T) -> None:
        self._turn[self._slots.release(owner)] = 0

    def met_by(self, on_a_node: Resources, in_all: Callable[[str], float]) -> list[T]:
        """This returns the owners that need no more than this room, oldest first."""
        met = self._turn > 0
        for name, column in self._on_a_node.items():
            met &= column <= on_a_node.get(name, 0)
        if met.any():
            for name, column in self._in_all.items():
                met &= column <= in_all(name)
        slots = np.flatnonzero(met)
        owners = [self._slots.keys[slot] for slot in slots[self._turn[slots].argsort()].tolist()]
        return cast("list[T]", owners)

    def _resize(self, size: int) -> None:
        self._turn = np.pad(self._turn, (0, size - len(self._turn)))
        self._on_a_node.grow(size)
        self._in_all.grow(size)

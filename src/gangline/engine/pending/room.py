"""The least that parked jobs need, as columns, so that freed room is compared with all at once."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar, cast

import numpy as np

from gangline.engine.ledger.nodes import Amounts
from gangline.engine.ledger.records import Least
from gangline.model.containers import Slots
from gangline.model.quantity import LARGEST, Resources

T = TypeVar("T")


class RoomIndex(Generic[T]):
    """This index finds the parked jobs for which some amount of free room may be enough."""

    def __init__(self) -> None:
        self._on_a_node, self._in_all = Amounts(), Amounts()
        self._kinds = np.zeros(0, np.int64)  # how many resources each slot needs on a node
        self._filled = np.zeros(0, bool)
        self._slots = Slots[T | None](None, 1, self._resize)

    def add(self, owner: T, least: Least) -> None:
        slot = self._slots.take(owner)
        self._filled[slot] = True
        on_a_node = _wanted(least.on_a_node)
        self._kinds[slot] = len(on_a_node)
        self._on_a_node.fill(slot, on_a_node)
        self._in_all.fill(slot, _wanted(least.in_all))

    def remove(self, owner: T) -> None:
        slot = self._slots.release(owner)
        self._filled[slot] = False
        self._on_a_node.vacate(slot)
        self._in_all.vacate(slot)

    def met_by(
        self, on_a_node: Resources, offered: Iterable[str], in_all: Callable[[str], float]
    ) -> list[T]:
        """This returns the owners that need no more than this room.

        It reads only the resources that nodes offer, however many others the owners name.
        """
        if not self._slots.of:
            return []
        lacking = self._kinds.copy()
        for name, room in on_a_node.items():
            if (column := self._on_a_node.get(name)) is not None:
                lacking -= (column > 0) & (column <= room)
        met = self._filled & (lacking == 0)
        if met.any():
            for name in filter(self._in_all.__contains__, offered):
                met &= self._in_all[name] <= in_all(name)
        keys = self._slots.keys
        return cast("list[T]", [keys[slot] for slot in np.flatnonzero(met).tolist()])

    def _resize(self, size: int) -> None:
        self._filled = np.pad(self._filled, (0, size - len(self._filled)))
        self._kinds = np.pad(self._kinds, (0, size - len(self._kinds)))
        self._on_a_node.grow(size)
        self._in_all.grow(size)


def _wanted(amounts: Resources) -> Resources:
    return {name: min(units, LARGEST) for name, units in amounts.items() if units > 0}

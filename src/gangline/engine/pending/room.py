"""The least that parked jobs need, as columns, so that freed room is compared with all at once."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Generic, TypeVar

import numpy as np

from gangline.engine.ledger.nodes import Amounts, Mask
from gangline.engine.ledger.records import Least
from gangline.model.containers import Slots
from gangline.model.policy import Order
from gangline.model.quantity import LARGEST, Resources

T = TypeVar("T")

Entry = tuple[str, Order, int, T]  # a line, a place in it, a number that no other has, and an owner


class RoomIndex(Generic[T]):
    """This index finds the parked jobs for which some amount of free room may be enough.

    Thousands may fit where one pod has ended, and few will be tried. So it answers with a mask
    of its slots, and keeps them in their order, which spares the caller a look at each.
    """

    def __init__(self) -> None:
        self._on_a_node, self._in_all = Amounts(), Amounts()
        self._kinds = np.zeros(0, np.int64)  # how many resources each slot needs on a node
        self._filled, self._preempts = np.zeros(0, bool), np.zeros(0, bool)
        self._slots = Slots[T | None](None, 1, self._resize)
        self.slots = self._slots.of
        self._entries: dict[T, Entry[T]] = {}
        self._sorted: list[Entry[T]] = []
        self._sorted_slots = array("q")

    def add(self, entry: Entry[T], least: Least, preempts: bool) -> None:
        slot = self._slots.take(entry[-1])
        self._filled[slot], self._preempts[slot] = True, preempts
        on_a_node = _wanted(least.on_a_node)
        self._kinds[slot] = len(on_a_node)
        self._on_a_node.fill(slot, on_a_node)
        self._in_all.fill(slot, _wanted(least.in_all))
        self._insert(entry)

    def remove(self, owner: T) -> None:
        self._delete(owner)
        slot = self._slots.release(owner)
        self._filled[slot] = False
        self._on_a_node.vacate(slot)
        self._in_all.vacate(slot)

    def move(self, entry: Entry[T]) -> None:
        """Its owner has this place now."""
        if entry != self._entries[entry[-1]]:
            self._delete(entry[-1])
            self._insert(entry)

    def sort(self, entries: Mapping[T, Entry[T]]) -> None:
        """The orders of these owners have changed in place."""
        self._entries |= entries
        self._sorted = sorted([self._entries[entry[-1]] for entry in self._sorted])
        self._sorted_slots = array("q", [self.slots[entry[-1]] for entry in self._sorted])

    def met_by(
        self,
        on_a_node: Resources,
        for_preemptors: Resources,
        offered: Iterable[str],
        in_all: Callable[[str], float],
    ) -> Mask:
        """These slots need no more than this room, of which preemptors may have less.

        It reads only the resources that nodes offer, however many others the owners name.
        """
        lacking = self._kinds.copy()
        for name, room in on_a_node.items():
            if (column := self._on_a_node.get(name)) is not None:
                most = np.where(self._preempts, for_preemptors.get(name, 0), room)
                lacking -= (column > 0) & (column <= most)
        met: Mask = self._filled & (lacking == 0)
        if met.any():
            for name in filter(self._in_all.__contains__, offered):
                met &= self._in_all[name] <= in_all(name)
        return met

    def by_line(self, chosen: Mask) -> dict[str, list[Entry[T]]]:
        """This gives the entries of the chosen slots. Each line is sorted."""
        places = chosen[np.array(self._sorted_slots, np.int64)].nonzero()[0]
        entries = map(self._sorted.__getitem__, places.tolist())
        return {line: list(its) for line, its in groupby(entries, itemgetter(0))}

    def _insert(self, entry: Entry[T]) -> None:
        place = bisect_left(self._sorted, entry)
        self._entries[entry[-1]] = entry
        self._sorted.insert(place, entry)
        self._sorted_slots.insert(place, self.slots[entry[-1]])

    def _delete(self, owner: T) -> None:
        place = bisect_left(self._sorted, self._entries.pop(owner))
        del self._sorted[place], self._sorted_slots[place]

    def _resize(self, size: int) -> None:
        self._filled, self._preempts, self._kinds = (
            np.pad(each, (0, size - len(each)))
            for each in (self._filled, self._preempts, self._kinds)
        )
        self._on_a_node.grow(size)
        self._in_all.grow(size)


def _wanted(amounts: Resources) -> Resources:
    return {name: min(units, LARGEST) for name, units in amounts.items() if units > 0}

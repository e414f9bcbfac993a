"""Offers something scarce, such as freed room, to the parked jobs in their order.

Thousands of jobs may fit where one pod has ended, and only the first will get the room. So only
the first of each queue goes in line, and those behind it sleep on unless the offer outlasts it.
"""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

from gangline.engine.pending.queue import EquivalenceClass, PendingQueue
from gangline.engine.pending.room import Entry
from gangline.engine.state import ClusterState

Heap = list[Entry[EquivalenceClass]]


class Offer(ABC):
    """A class that an offer cannot help now is passed over for good, so offers may only shrink."""

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        self.state, self.ledger, self.pending = state, state.ledger, pending
        self.heaps: dict[str, Heap] = {}  # by line
        self._helped: dict[str, EquivalenceClass] = {}  # by line: its first, as last found
        self._since = self._sorts = 0

    @abstractmethod
    def helps(self, eq_class: EquivalenceClass, now: float) -> bool:
        """False is certain: a try would not get the class's first job anything from the offer."""

    def make(self, classes: Iterable[EquivalenceClass]) -> None:
        """This replaces what is left of the last offer."""
        heaps = defaultdict[str, Heap](list)
        for entry in map(self.pending.entry, classes):
            heaps[entry[0]].append(entry)
        for heap in heaps.values():
            heapq.heapify(heap)
        self.begin(dict(heaps))

    def begin(self, heaps: dict[str, Heap]) -> None:
        self.ledger.meter.add(sum(map(len, heaps.values())))
        self.heaps, self._since, self._sorts = heaps, self.pending.sleeps, self.pending.sorts
        self.shrunk()
        if not heaps:
            self.end()

    def end(self) -> None:
        self.heaps.clear()
        self._helped.clear()

    def left(self) -> list[EquivalenceClass]:
        return [each for heap in self.heaps.values() for _, _, at, each in heap if each.sleep == at]

    def may_reach(self, eq_class: EquivalenceClass) -> bool:
        """This says whether the class may yet be tried for the offer."""
        return bool(self.heaps) and eq_class.sleep <= self._since

    def shrunk(self) -> None:
        """Bookings have changed, so the offer may no longer help those that it did."""
        self._helped.clear()

    def firsts(self, now: float, until_work: float) -> dict[EquivalenceClass, bool]:
        """This gives the first class of each line that it may help, and whether that was asked.

        None is asked once the work has run out.
        """
        if self._sorts != self.pending.sorts:
            self.make(self.left())
        firsts, meter = {}, self.ledger.meter
        for line in list(self.heaps):
            while heap := self.heaps[line]:
                _, order, sleep, each = heap[0]
                if each.sleep != sleep:
                    heapq.heappop(heap)
                elif each.jobs[0][0] is not order:  # its first job has left
                    heapq.heapreplace(heap, (line, each.jobs[0][0], sleep, each))
                elif self._helped.get(line) is each or meter.work > until_work:
                    firsts[each] = self._helped.get(line) is each
                    break
                elif self.helps(each, now):
                    self._helped[line] = each
                else:
                    heapq.heappop(heap)
                    self.passed_over(line, each)
                meter.add(2)
            if not heap:
                del self.heaps[line]
                self._helped.pop(line, None)
        if not self.heaps:
            self.end()
        return firsts

    def passed_over(self, line: str, eq_class: EquivalenceClass) -> None:  # noqa: B027
        """An offer may conclude from this class that it cannot help others behind it."""

"""Small containers that the engine and the scheduler share."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Timers(Generic[K]):
    """This heap holds at most one deadline for each key. Ties go by rank, then by age."""

    def __init__(self) -> None:
        self._live: dict[K, tuple[float, str, int, K]] = {}
        self._heap: list[tuple[float, str, int, K]] = []  # cancelled items stay for a while
        self._age = itertools.count()

    def when(self, key: K) -> float:
        return self._live[key][0] if key in self._live else math.inf

    def set(self, key: K, when: float, rank: str = "") -> None:
        """This sets the key's deadline, unless it has an earlier one."""
        if when < self.when(key):
            item = self._live[key] = when, rank, next(self._age), key
            heapq.heappush(self._heap, item)
            if len(self._heap) > 2 * len(self._live) + 64:
                self._heap = sorted(self._live.values())

    def cancel(self, key: K) -> None:
        self._live.pop(key, None)

    def earliest(self) -> float:
        while self._heap and self._live.get(self._heap[0][3]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop(self) -> K:
        """This removes the key whose deadline `earliest` has just returned."""
        return self._live.pop(heapq.heappop(self._heap)[3])[3]

    def due(self, now: float) -> Iterator[K]:
        while self.earliest() <= now:
            yield self.pop()


class Cache(OrderedDict[Hashable, Any]):
    """This cache drops the value that was used least recently.

    Unlike `functools.lru_cache`, it lets each caller say how a missing value is made.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        value: T | None = self.get(key)
        if value is None:
            value = self[key] = make()
            if len(self) > self._size:
                self.popitem(last=False)
        else:
            self.move_to_end(key)
        return value


class Slots(Generic[K]):
    """This table gives each key a position in some columns, and reuses those that are released.

    When it is full it grows by the fraction `growth`, and calls `resize` with its new size.
    """

    def __init__(self, vacant: K, growth: float, resize: Callable[[int], None]) -> None:
        self.of: dict[K, int] = {}
        self.keys: list[K] = []
        self._vacant, self._growth, self._resize = vacant, growth, resize
        self._spare: list[int] = []

    def take(self, key: K) -> int:
        if not self._spare:
            old = len(self.keys)
            self.keys += [self._vacant] * (8 + int(old * self._growth))
            self._spare = list(reversed(range(old, len(self.keys))))
            self._resize(len(self.keys))
        slot = self.of[key] = self._spare.pop()
        self.keys[slot] = key
        return slot

    def release(self, key: K) -> int:
        slot = self.of.pop(key)
        self.keys[slot] = self._vacant
        self._spare.append(slot)
        return slot


def tally(counts: dict[K, int], key: K, amount: int) -> int:
    """This adds to a count and returns the result. A count of zero is dropped."""
    if total := counts.get(key, 0) + amount:
        counts[key] = total
    else:
        counts.pop(key, None)
    return total


def tally_in(index: dict[K, dict[T, int]], key: K, member: T, amount: int) -> int:
    """This is `tally` for counts that are grouped by a key. An empty group is dropped."""
    total = tally(index.setdefault(key, {}), member, amount)
    if not index[key]:
        del index[key]
    return total


def enlist(index: dict[K, dict[T, None]], key: K, member: T, sign: int) -> None:
    """This adds a member to an ordered group (1) or removes it (-1). An empty group is dropped."""
    if sign < 0:
        del index[key][member]
        if not index[key]:
            del index[key]
    elif key in index:
        index[key][member] = None
    else:
        index[key] = {member: None}

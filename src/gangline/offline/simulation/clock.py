"""A virtual clock, and what is due on it."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import ParamSpec

_P = ParamSpec("_P")


class Agenda:
    """Events that fall due together happen in the order in which they were added."""

    def __init__(self) -> None:
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()

    @property
    def next_due(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def at(
        self, when: float, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        call: Callable[[], None] = partial(action, *args, **kwargs)
        heapq.heappush(self._events, (when, next(self._serial), call))

    def happen(self, now: float) -> bool:
        """This runs whatever is due, and says whether anything was."""
        due = self.next_due <= now
        while self.next_due <= now:
            heapq.heappop(self._events)[2]()
        return due


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.jobs = Agenda()
        self.nodes = Agenda()  # failures never cease, so they alone do not keep a replay going

"""What every check and action of one decision shares: the time, and one budget of work.

Work is counted, not timed, so that equal input gives equal decisions on any machine. A unit is
about a microsecond of CPU. `benchmarks.hard_jobs` shows how well the counts follow the clock.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct, field

from gangline.model.containers import Cache

MILLISECOND = 1000
SECOND = 1_000_000
MOST_WORK = 32 * SECOND  # no decision gets more


class Limits(Struct, frozen=True):
    """How much work the engine does at a time, where it must stay responsive."""

    turn: int = 100 * MILLISECOND  # for one decision on the live ledger
    brief: int = 10 * MILLISECOND  # the same, while its namespace has a search under way
    per_pod: int = 20  # on top of either, for each of the job's pods
    slice: int = 20 * MILLISECOND  # of a search on the copy, before other jobs get a turn
    search: int = 2 * SECOND  # for such a search in all, four times more each time it runs out

    def search_after(self, overruns: int) -> int:
        return min(self.search << 2 * min(overruns, 16), MOST_WORK)


class Meter(Struct):
    """Counts all the work done on one ledger. On a copy, it also pauses the search."""

    work: int = 0
    pause_at: float = math.inf
    pause: Callable[[], None] | None = None

    def add(self, units: int) -> None:
        """This never raises, so code that must not be abandoned halfway may call it."""
        self.work += units
        if self.work > self.pause_at and self.pause:
            self.pause()


class OutOfWorkError(Exception):
    """A budget is used up. The open trials roll back as this passes through them."""


class Budget:
    """Limits the work of one decision. It is never refilled.

    `spend` may raise, so a caller must leave its indexes consistent before each call. A budget is
    `final` if no second try with more follows when it runs out.
    """

    def __init__(
        self, meter: Meter | None = None, limit: float = math.inf, final: bool = True
    ) -> None:
        self._meter = meter = meter or Meter()
        self._start, self._final = meter.work, final
        self._limit = self._end = meter.work + limit  # `_end` is lower inside a portion
        self.invested = 0

    @property
    def spent(self) -> int:
        return self._meter.work - self._start

    def cancel(self) -> None:
        self._limit = self._end = -math.inf

    def spend(self, units: int) -> None:
        """The caller is about to do this much work, or has just done it."""
        meter = self._meter
        meter.work += units  # as `Meter.add` does; no other call is made so often
        if meter.work > meter.pause_at and meter.pause:
            meter.pause()
        if meter.work > self._end:
            raise OutOfWorkError

    def invest(self, units: int) -> None:
        """The caller has done work whose result is kept, so that the next try starts further on."""
        self.invested += units
        self.spend(units)

    @contextmanager
    def portion(self, units: float) -> Iterator[None]:
        """The block is optional work. It is abandoned quietly once it has cost this much."""
        meter, end = self._meter, self._end
        if self._final:  # what follows the block needs something too
            units = min(units, (end - meter.work) / 2)
        self._end = min(end, meter.work + units)
        try:
            yield
        except OutOfWorkError:
            if meter.work > min(end, self._limit):
                raise
        finally:
            self._end = min(end, self._limit)


class Cycle(Struct, frozen=True):
    """The circumstances of one decision."""

    now: float
    budget: Budget = field(default_factory=Budget)
    # The decision is planning for later, so whatever is already on its way out counts as gone.
    lookahead: bool = False
    # What the checks for different kinds of pod would each work out anew, such as a job's shapes.
    shared: Cache = field(default_factory=lambda: Cache(8))

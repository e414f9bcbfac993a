"""Keeps a gang ahead of the queues whose nodes it has begun to clear.

Their use falls as their room stands idle for it. If that put them first again, they would refill
the nodes just before the gang could start, time after time, and a third of a cluster could idle.
"""

from msgspec import Struct

from gangline.engine.quota.gpu_units import gpus
from gangline.engine.quota.holdings import Holdings

_MOST = 16

User = tuple[str, str]  # a queue, and a namespace in it or else nothing


class Drain(Struct):
    """It keeps the averages as they were compared when it began."""

    until: float = 0.0
    target: float = 0.0  # it is over once its user holds this many GPUs
    at_most: dict[User, float] = {}  # for the gang's side
    at_least: dict[User, float] = {}  # for those that it waits for


class Drains:
    """Few gangs reserve at a time, so only the latest drains are kept. A new leader has none."""

    def __init__(self) -> None:
        self._drains: dict[User, Drain] = {}

    def begin(self, user: User, drain: Drain) -> None:
        """A drain that is under way only gains the users that it did not wait for yet."""
        known = self._drains.setdefault(user, drain)
        known.at_most = drain.at_most | known.at_most
        known.at_least = drain.at_least | known.at_least
        if len(self._drains) > _MOST:
            del self._drains[next(iter(self._drains))]

    def review(self, holdings: Holdings, now: float) -> None:
        for user, drain in list(self._drains.items()):
            if now >= drain.until or held_by(holdings, user) >= drain.target:
                del self._drains[user]

    def bound(self, user: User, average: float) -> float:
        for drain in self._drains.values():
            average = min(average, drain.at_most.get(user, average))
            average = max(average, drain.at_least.get(user, average))
        return average


def held_by(holdings: Holdings, user: User) -> float:
    held = holdings.of_namespace.get(user) if user[1] else holdings.of_queue.get(user[0])
    return gpus(held or {})

"""Keeps a gang ahead of the queues whose nodes it has begun to clear.

Their use falls as their room stands idle for it. If that put them first again, they would refill
the nodes just before the gang could start, time after time, and a third of a cluster could idle.
"""

from collections.abc import Callable

from msgspec import Struct

_MOST = 16

User = tuple[str, str]  # a queue, and a namespace in it or else nothing


class Drain(Struct):
    """It keeps the averages as they were compared when it began."""

    until: float
    owner: User  # of the gang
    target: float  # it is over once the owner holds this many GPUs
    at_most: float  # for its user, which is the owner or a queue above it
    at_least: dict[User, float] = {}  # for those that it waits for


class Drains:
    """Few gangs reserve at a time, so only the latest drains are kept. A new leader has none."""

    def __init__(self) -> None:
        self._drains: dict[User, Drain] = {}

    def begin(self, user: User, drain: Drain) -> None:
        """A drain that is under way only gains the users that it did not wait for yet."""
        known = self._drains.setdefault(user, drain)
        known.at_least = drain.at_least | known.at_least
        if len(self._drains) > _MOST:
            del self._drains[next(iter(self._drains))]

    def review(self, held: Callable[[User], float], now: float) -> None:
        for user, drain in list(self._drains.items()):
            if now >= drain.until or held(drain.owner) >= drain.target:
                del self._drains[user]

    def bound(self, user: User, average: float) -> float:
        for drain in self._drains.values():
            average = max(average, drain.at_least.get(user, average))
        own = self._drains.get(user)
        return min(average, own.at_most) if own else average

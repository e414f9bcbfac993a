"""What limits moves, beyond the pods themselves: the moves of the last hour, and the owners."""

import math
from collections.abc import Callable

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo

_HOUR = 3600.0


class MoveLimits:
    """The live ledger and its copy share one."""

    def __init__(self) -> None:
        # This says why a pod's owner would not make it again, or nothing if it would.
        self.owner_veto: Callable[[PodInfo], str] = lambda info: ""
        self._recent: dict[str, float] | None = None  # when each pod moved, by UID, oldest first

    def free_at(self, ledger: Ledger, pods: int, now: float) -> float:
        """The rate limit lets so many pods move from this time on."""
        limit = ledger.policy.defragmentation.pods_per_hour
        if pods > limit:
            return math.inf
        times = list(self._last_hour(ledger, now).values())
        excess = len(times) + pods - limit
        return times[excess - 1] + _HOUR if excess > 0 else now

    def add(self, ledger: Ledger, info: PodInfo, now: float) -> None:
        self._last_hour(ledger, now)[info.pod.uid] = now

    def cancel(self, info: PodInfo) -> None:
        if self._recent:
            self._recent.pop(info.pod.uid, None)

    def forget(self) -> None:
        self._recent = None

    def _last_hour(self, ledger: Ledger, now: float) -> dict[str, float]:
        """A new leader learns of earlier moves from the terms that their successors were given."""
        if self._recent is None:
            pods = ledger.pods.items()
            moved = [(e.started, uid) for uid, e in pods if e.pod.terms and e.pod.terms.moved]
            self._recent = {uid: min(at, now) for at, uid in sorted(moved)}
        recent = self._recent
        while recent and recent[uid := next(iter(recent))] + _HOUR <= now:
            del recent[uid]
        return recent

"""Keeps each namespace to its part of the loop, however many hard jobs it submits."""

from gangline.engine.work import SECOND

_BURST_SECONDS = 1.0  # of waiting, which a namespace that has been quiet is let off


class Pacing:
    """Of the time, a namespace with hard jobs gets half, two get a third each, and so on."""

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}

    def charge(self, namespace: str, work: int, now: float) -> None:
        rested = now - _BURST_SECONDS
        self._free_at = {name: at for name, at in self._free_at.items() if at > rested}
        began = self._free_at.setdefault(namespace, rested)
        self._free_at[namespace] = began + (len(self._free_at) + 1) * work / SECOND

    def free_at(self, namespace: str) -> float:
        """No job of the namespace is tried, and no search for one goes on, before this time."""
        return self._free_at.get(namespace, 0.0)

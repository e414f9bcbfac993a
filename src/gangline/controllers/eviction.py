"""Tells what our own evictions do to a job from what goes wrong with it by itself.

An evicted pod leaves no trace once it has gone, so the scheduler records the eviction on the job
before it sends it. The record starts nothing, because the eviction may still be refused. It only
excuses what happens next to the pods that the job had at that moment.
"""

from collections.abc import Iterable

import msgspec

from gangline.formats import wire
from gangline.formats.controlled import Pod
from gangline.formats.wire import Wire

# A rank notices a lost peer at once over TCP, but only after NCCL's ten minutes over InfiniBand.
AFTERMATH_SECONDS = 900
_CLOCK_SKEW_SECONDS = 5  # between us and a kubelet


class Eviction(Wire):
    at: int = 0
    newest: int = 0  # when the youngest of the job's pods was created, by the API server's clock

    @staticmethod
    def of(pods: Iterable[Pod], now: float) -> "Eviction":
        return Eviction(int(now), max(map(_created, pods), default=0))

    @property
    def until(self) -> float:
        return self.at + AFTERMATH_SECONDS

    def saw(self, pod: Pod) -> bool:
        return _created(pod) <= self.newest

    def broke(self, pod: Pod, now: float) -> bool:
        """This says whether a pod's program failed because it was evicted, or lost its peers."""
        if pod.status.phase != "Failed" or not self.saw(pod):
            return False
        if pod.terminating:
            return True
        failure = pod.failure
        if pod.status.reason or (failure and failure.reason == "OOMKilled"):
            return False
        ended = wire.seconds(failure.finished_at if failure else None) or now
        return self.at - _CLOCK_SKEW_SECONDS <= ended < self.until

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


def read(text: str | None) -> Eviction | None:
    """Whoever may edit the object can spoil the record, which then counts as absent."""
    try:
        return msgspec.json.decode(text, type=Eviction) if text else None
    except msgspec.DecodeError:
        return None


def _created(pod: Pod) -> int:
    return int(wire.seconds(pod.metadata.creation_timestamp))

"""The latest binds and evictions, as the API server answered them.

A decision is not listed, since the server may refuse to carry it out.
"""

from enum import StrEnum

from msgspec import Struct

from gangline.engine import Job
from gangline.scheduler.overview.names import name_of

_KEPT = 100  # of each kind, so that a flood of placements hides no eviction
TOGETHER_SECONDS = 30.0


class Happened(StrEnum):
    PLACED = "Placed"
    EVICTED = "Evicted"
    BIND_REFUSED = "BindRefused"
    EVICTION_REFUSED = "EvictionRefused"


class Entry(Struct, gc=False):
    at: float
    event: Happened
    job: str  # whose pods they are, as the namespace and name of its workload
    pods: int  # 0 for a refusal
    node: str  # of the first
    beneficiary: str
    why: str


class Recent:
    """What happens to the pods of one job at about one time makes one entry."""

    def __init__(self) -> None:
        self._latest: dict[Happened, dict[object, Entry]] = {event: {} for event in Happened}

    def entries(self, *events: Happened) -> list[Entry]:
        return [entry for event in events for entry in self._latest[event].values()]

    def placed(self, job: Job, node: str, at: float, anew: bool) -> None:
        """With `anew` this is the first pod of an attempt, so it joins no earlier entry."""
        self._note(Happened.PLACED, job, job, at, node, "", anew).pods += 1

    def evicted(self, victim: Job, node: str, at: float, for_job: Job, why: str) -> None:
        self._note(Happened.EVICTED, victim, for_job, at, node, why, False).pods += 1

    def refused(self, event: Happened, job: Job, at: float, for_job: Job, why: str) -> None:
        """A refusal comes again with every try, and only the last is kept."""
        self._latest[event].pop((job.name, for_job.name), None)
        self._note(event, job, for_job, at, "", why, True)

    def _note(
        self, event: Happened, job: Job, for_job: Job, at: float, node: str, why: str, anew: bool
    ) -> Entry:
        entries, key = self._latest[event], (job.name, for_job.name)
        if last := entries.get(key):
            if not anew and at < last.at + TOGETHER_SECONDS:
                return last
            entries[object()] = entries.pop(key)
        beneficiary = "" if for_job is job else name_of(for_job).key
        entries[key] = entry = Entry(at, event, name_of(job).key, 0, node, beneficiary, why)
        if len(entries) > _KEPT:
            del entries[next(iter(entries))]
        return entry

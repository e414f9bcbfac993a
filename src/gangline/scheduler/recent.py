"""The latest binds and evictions, as the API server answered them.

A decision is not listed, since the server may refuse to carry it out.
"""

from enum import StrEnum

from msgspec import Struct

from gangline.engine import Job

_KEPT = 100  # of each kind, so that a flood of placements hides no eviction
_TOGETHER_SECONDS = 30.0


class Happened(StrEnum):
    PLACED = "Placed"
    EVICTED = "Evicted"
    BIND_REFUSED = "BindRefused"
    EVICTION_REFUSED = "EvictionRefused"


class Entry(Struct, gc=False):
    at: float
    event: Happened
    job: str  # whose pods they are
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
        self._count(Entry(at, Happened.PLACED, job.name, 1, node, "", ""), anew)

    def evicted(self, victim: Job, node: str, at: float, for_job: Job, why: str) -> None:
        beneficiary = "" if for_job is victim else for_job.name
        self._count(Entry(at, Happened.EVICTED, victim.name, 1, node, beneficiary, why), False)

    def refused(self, event: Happened, job: Job, at: float, for_job: Job, why: str) -> None:
        """A refusal comes again with every try, and only the last is kept."""
        beneficiary = "" if for_job is job else for_job.name
        self._add(Entry(at, event, job.name, 0, "", beneficiary, why))

    def _count(self, new: Entry, anew: bool) -> None:
        entries, key = self._latest[new.event], (new.job, new.beneficiary)
        last = entries.get(key)
        if last and not anew and new.at < last.at + _TOGETHER_SECONDS:
            last.pods += 1
            return
        if last:
            entries[object()] = last
        self._add(new)

    def _add(self, new: Entry) -> None:
        entries, key = self._latest[new.event], (new.job, new.beneficiary)
        entries.pop(key, None)
        entries[key] = new
        if len(entries) > _KEPT:
            del entries[next(iter(entries))]

"""Finds the mildest form of each remedy that starts a job, by planning the cluster with it."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from itertools import combinations
from typing import NamedTuple

from msgspec import Struct

from gangline.engine import Job, Survey
from gangline.model.api import Json
from gangline.model.nodes import Topology
from gangline.offline.explain.whatif import Draft, WhatIf

_PAIRS = 3


class Verb(StrEnum):
    REPLICAS = "Replicas"
    REQUEST = "Request"
    TOLERATE = "Tolerate"
    UNSELECT = "DropSelector"
    DROP = "DropConstraint"
    TIER = "Tier"
    DEADLINE = "Deadline"
    QUEUE_QUOTA = "QueueQuota"
    NAMESPACE_QUOTA = "NamespaceQuota"
    UNCORDON = "Uncordon"
    DELETE_WINDOW = "DeleteWindow"
    NODES = "AddNodes"


class Change(Struct, frozen=True):
    change: Verb
    text: str
    target: str = ""
    resource: str = ""
    value: str = ""


class Remedy(NamedTuple):
    """One kind of change, in steps from the mildest to the most drastic."""

    apply: Callable[[Draft, int], list[Change]]
    steps: int = 1


class Case(NamedTuple):
    """A waiting job as the plan left it. Remedies keep none of it, for trials replace it all."""

    what_if: WhatIf
    job: Job
    surveys: list[Survey]  # its pods that could be placed, by kind

    @property
    def specs(self) -> list[Json]:
        documents = self.what_if.pod_documents
        real = (info.pod.uid for info in self.job.waiting() if not info.pod.placeholder)
        return [documents[uid].body["spec"] for uid in real]

    @property
    def wishes(self) -> dict[str, Topology]:
        """Its hard topologies: the job's own under "", and those of its subgroups by name."""
        job = self.job
        if job.group is None:
            wishes = {"": next(iter(job.pods.values())).pod.topology}
        else:
            wishes = {part.name: part.topology for part in job.group.subgroups}
            wishes[""] = job.group.topology
        return {name: wish for name, wish in wishes.items() if wish and wish.hard}


class Suggestion(Struct):
    text: str
    changes: list[Change]
    evictions: int  # of pods that would make way for the job


def suggest(
    what_if: WhatIf, job_key: str, remedies: list[Remedy], reached: Callable[[], bool]
) -> list[Suggestion]:
    """Each remedy that works alone or, if none does, a few pairs."""

    def attempt(chosen: Sequence[Remedy], steps: list[int]) -> Suggestion | None:
        if what_if.exhausted:
            return None
        draft = Draft(what_if, job_key)
        changes = [c for each, n in zip(chosen, steps, strict=True) for c in each.apply(draft, n)]
        plan = what_if.trial(draft)
        if not reached():
            return None
        name = what_if.ledger.jobs[job_key].name
        evictions = sum(eviction.beneficiary == name for eviction in plan.evictions)
        return Suggestion(", and ".join(change.text for change in changes), changes, evictions)

    def mildest(*chosen: Remedy) -> Suggestion | None:
        """Bisection may miss a milder step, but what it returns has passed a trial."""
        steps = [remedy.steps - 1 for remedy in chosen]
        best = attempt(chosen, steps)
        for i in range(len(steps)):
            low = 0
            while best and low < steps[i]:
                middle = (low + steps[i]) // 2
                if found := attempt(chosen, [*steps[:i], middle, *steps[i + 1 :]]):
                    best, steps[i] = found, middle
                else:
                    low = middle + 1
        return best

    if singles := list(filter(None, map(mildest, remedies))):
        return singles
    # Changes to the cluster come last in the list, and spoil the job least.
    pairs = filter(None, (mildest(b, a) for a, b in combinations(reversed(remedies), 2)))
    return [pair for _, pair in zip(range(_PAIRS), pairs, strict=False)]

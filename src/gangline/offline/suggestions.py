"""Finds the mildest form of each remedy that starts a job, by planning the cluster with it."""

from collections.abc import Callable, Sequence
from itertools import combinations

from msgspec import Struct

from gangline.offline.remedies import Change, Remedy
from gangline.offline.whatif import Bench, Draft

_PAIRS = 3


class Suggestion(Struct):
    text: str
    changes: list[Change]
    evictions: int  # of pods that would make way for the job


def suggest(
    bench: Bench, job_key: str, remedies: list[Remedy], reached: Callable[[], bool]
) -> list[Suggestion]:
    """Each remedy that works alone or, if none does, a few pairs."""

    def attempt(chosen: Sequence[Remedy], steps: list[int]) -> Suggestion | None:
        if bench.exhausted:
            return None
        draft = Draft(bench, job_key)
        changes = [c for each, n in zip(chosen, steps, strict=True) for c in each.apply(draft, n)]
        plan = bench.trial(draft)
        if not reached():
            return None
        name = bench.ledger.jobs[job_key].name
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

"""Measures use in one unit, the GPU, so that queues with different kinds of work compare."""

from functools import lru_cache

from gangline.model.accelerators import is_accelerator
from gangline.model.policy import Policy
from gangline.model.quantity import CPU, MEMORY, Resources, base_of, pool_of, unevictable

# A pod with no accelerator counts by the larger of these. A GPU is 32 CPUs or 256 GiB.
_PER_GPU = {CPU: 32, MEMORY: 256 * 2**30}


def measured(policy: Policy, charge: Resources) -> dict[str, int]:
    """This returns the part of a pod's charge that counts: its accelerators, if it has any."""
    return {r: charge[r] for r in _measured(policy.accelerators, *charge)}


@lru_cache(maxsize=1024)
def _measured(accelerators: frozenset[str], *names: str) -> list[str]:
    cards = [r for r in names if is_accelerator(base_of(r), accelerators)]
    counted = cards or [r for r in names if base_of(r) in _PER_GPU]
    return [r for r in counted if r != unevictable(r[:-1])]


def gpus(amounts: Resources) -> float:
    """The amounts must be sums of what `measured` returns."""
    cards, host = 0, 0.0
    for name, units in amounts.items():
        if name in _PER_GPU:
            host = max(host, units / _PER_GPU[name])
        elif not pool_of(name):
            cards += units
    return (cards + host) / 1000


def above(amounts: Resources, quota: Resources) -> dict[str, int]:
    """This returns what a stated quota does not cover. One for a pool covers only that pool."""

    def covered(resource: str) -> int:
        pools = (min(amounts.get(r, 0), n) for r, n in quota.items() if base_of(r) == resource)
        return quota[resource] if resource in quota else sum(pools)

    return {r: max(n - covered(r), 0) for r, n in amounts.items() if not pool_of(r)}

"""The least that some of a gang's pods cost, and the limits that a cost would pass."""

from collections.abc import Iterable, Sequence

from gangline.engine.quota.queues import Limit
from gangline.model.quantity import Resources


def least_of(kinds: Sequence[tuple[Resources, int]], pods: int) -> dict[str, int]:
    """Of each resource, this is the least that any so many pods add up to.

    `kinds` gives what each kind of pod asks for, and how many of them there are.
    """
    if len(kinds) == 1:
        ((amounts, size),) = kinds
        size = min(size, max(pods, 1))
        return {resource: units * size for resource, units in amounts.items() if units * size}
    least = {}
    for resource in dict.fromkeys(name for amounts, _ in kinds for name in amounts):
        left, total = max(pods, 1), 0
        for units, size in sorted((amounts.get(resource, 0), size) for amounts, size in kinds):
            total += units * min(size, left)
            left -= min(size, left)
        if total:
            least[resource] = total
    return least


def passed(limits: Iterable[Limit], charge: Resources) -> Limit | None:
    for limit in limits:
        if charge.get(limit.resource, 0) > max(limit.left, 0):
            return limit
    return None

"""Divides alike pods among pools, where no one pool's quota is enough for their gang.

Quota is stated pool by pool, so a gang is within it only once each pod has its pool. The parts then
count as different kinds of pod, each confined as usual.
"""

from collections.abc import Hashable, Iterator

from gangline.engine.ledger.pools import PoolClass
from gangline.engine.ledger.records import PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.pools import Choice, InPools, quota_left
from gangline.engine.plugins.interface import UNLIMITED
from gangline.model.quantity import base_of

Division = tuple[dict[PodInfo, Hashable], Choice]


def divisions(gang: Gang) -> Iterator[Division]:
    """Each choice that spans pools is divided twice: from its first pool, and from its last."""
    if gang.satisfied or not gang.state.queues.pooled:
        return
    seen = []
    for choice in gang.choices:
        if choice.spans_pools:
            for backwards in (False, True):
                found = _divide(gang, choice, backwards)
                if found and found[0] not in seen:
                    seen.append(found[0])
                    yield found


def _divide(gang: Gang, choice: Choice, backwards: bool) -> Division | None:
    gang.cycle.budget.spend(len(gang.pods) * len(gang.placers))
    kinds: dict[PodInfo, Hashable] = {}
    filters: dict[PodInfo, InPools] = {}
    spent: dict[str, int] = {}
    # Pods that have one pool only go first, while its quota lasts.
    for placer in sorted(gang.placers, key=lambda each: _width(choice, each)):
        pods = [info for info in gang.pods if gang.placer_of(info) is placer][: gang.need.pods]
        inside = choice.filters.get(placer.sample)
        if inside is None:
            kinds |= dict.fromkeys(pods, placer)
            continue
        for each in sorted(inside.classes, key=lambda c: (c.model, c.pools), reverse=backwards):
            part = pods[: _take(gang, placer, each, len(pods), spent)]
            if part:
                kinds |= dict.fromkeys(part, (placer, each))
                filters[part[0]] = InPools([each], each.nodes * UNLIMITED, inside.together)
            pods = pods[len(part) :]
    if len(kinds) < gang.need.pods or len(filters) < 2:
        return None
    return {info: kinds[info] for info in gang.pods if info in kinds}, Choice(filters)


def _width(choice: Choice, placer: Placer) -> int:
    inside = choice.filters.get(placer.sample)
    return len(inside.classes) if inside else 0


def _take(gang: Gang, placer: Placer, nodes: PoolClass, pods: int, spent: dict[str, int]) -> int:
    """This returns how many of the pods the quota left in these pools covers, and spends it."""
    charge = placer.sample.charge
    left = quota_left(gang.state.queues, gang.job.queue, charge, nodes)
    covered = [(n - spent.get(name, 0)) // charge[base_of(name)] for name, n in left.items()]
    pods = max(min(pods, int(placer.ceiling()[nodes.nodes].sum()), min(covered, default=0)), 0)
    for name in left:
        spent[name] = spent.get(name, 0) + pods * charge[base_of(name)]
    return pods

"""Divides the pods that a gang needs into parts, each of which must share one domain."""

from collections import Counter

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.nodes import Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.search import PodSet
from gangline.engine.placement.subgroups import Subgroup


class Colocated(Struct):
    """A subgroup, some pods that have affinity to each other, or pods that may go anywhere."""

    pod_sets: list[PodSet]  # a launcher comes before the workers that follow it
    domains: Vector | None = None  # each node's domain, or 0 where they may not go


def colocated(gang: Gang) -> list[Colocated]:
    """The parts with a domain come first, as they have the least choice."""
    needed = _needed(gang)

    def only_needed(pod_sets: list[PodSet]) -> list[PodSet]:
        kept = ((each, [info for info in each.pods if info in needed]) for each in pod_sets)
        return [PodSet(each.placer, each.task, pods) for each, pods in kept if pods]

    parts = [
        Colocated(_leaders_first(pod_sets), _domains_of(gang, subgroup))
        for subgroup in gang.subgroups
        if (pod_sets := only_needed(subgroup.pod_sets))
    ]
    parts += _by_affinity(gang, only_needed(gang.loose))
    return sorted(parts, key=lambda part: part.domains is None)


def _needed(gang: Gang) -> set[PodInfo]:
    """These are the first pods that meet every minimum: of subgroups, of tasks and of the gang."""
    if len(gang.pods) <= gang.need.pods:
        return set(gang.pods)
    needed: set[PodInfo] = set()

    def complete(subgroup: Subgroup) -> None:
        waiting = [info for pod_set in subgroup.pod_sets for info in pod_set.pods]
        needed.update(waiting[: max(subgroup.missing, 0)])

    whole = Counter(each.policy for each in gang.subgroups if each.missing <= 0)
    for subgroup in gang.subgroups:
        if subgroup.missing > 0 and whole[subgroup.policy] < subgroup.policy.minimum:
            whole[subgroup.policy] += 1
            complete(subgroup)
    loose = [info for pod_set in gang.loose for info in pod_set.pods]
    tasks = Counter(info.pod.task for info in needed)
    for info in loose:
        if tasks[info.pod.task] < gang.need.tasks.get(info.pod.task, 0):
            tasks[info.pod.task] += 1
            needed.add(info)
    needed.update([e for e in loose if e not in needed][: max(gang.need.pods - len(needed), 0)])
    for subgroup in gang.subgroups:
        if len(needed) < gang.need.pods:
            complete(subgroup)
    return needed


def _domains_of(gang: Gang, subgroup: Subgroup) -> Vector | None:
    tree = gang.tree
    if (limit := tree.limit(subgroup.policy.topology)) == tree.root.tier:
        return None
    domains = tree.widest(limit)
    if anchors := [info.booking.row for info in subgroup.members if info.booking]:
        return np.where(domains == domains[anchors[0]], domains, 0)
    return domains


def _by_affinity(gang: Gang, pod_sets: list[PodSet]) -> list[Colocated]:
    part_of = {each: Colocated([each], each.placer.colocation()) for each in pod_sets}
    for follower in [each for each in pod_sets if part_of[each].domains is not None]:
        gang.cycle.budget.spend(2 * len(pod_sets))
        for leader in pod_sets:
            own, other = part_of[follower], part_of[leader]
            if own is not other and follower.placer.follows(leader.pods[0]):
                own.pod_sets += other.pod_sets
                part_of.update(dict.fromkeys(other.pod_sets, own))
    parts = {id(part): part for part in part_of.values()}.values()
    return [Colocated(_leaders_first(part.pod_sets), part.domains) for part in parts]


def _leaders_first(pod_sets: list[PodSet]) -> list[PodSet]:
    def waits_for_others(pod_set: PodSet) -> bool:
        placer = pod_set.placer
        return placer.colocation() is not None and not placer.follows(pod_set.pods[0])

    return sorted(pod_sets, key=waits_for_others)

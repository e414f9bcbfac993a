"""Sorts a gang's pods into its subgroups."""

from collections.abc import Callable
from itertools import chain

from msgspec import Struct

from gangline.engine.ledger.headcount import SubgroupKey
from gangline.engine.ledger.members import subgroup_of
from gangline.engine.ledger.records import PodInfo
from gangline.engine.placement.search import PodSet
from gangline.model.groups import SubgroupPolicy


class Subgroup(Struct, eq=False):
    """Pods of a job that form a gang of their own, such as one replica of a model."""

    name: str
    policy: SubgroupPolicy
    members: list[PodInfo] = []  # placed or not
    pod_sets: list[PodSet] = []

    @property
    def missing(self) -> int:
        return self.policy.size - sum([info.counts for info in self.members])


def split(
    policies: tuple[SubgroupPolicy, ...],
    members: list[PodInfo],
    waiting: list[PodInfo],
    sort: Callable[[list[PodInfo]], list[PodSet]],
) -> tuple[list[Subgroup], list[PodSet]]:
    """This returns the subgroups in the order to place them, and the pods that are in none."""
    grouped: dict[SubgroupKey | None, list[PodInfo]] = {}
    for info in chain(members, waiting):
        grouped.setdefault(subgroup_of(info), []).append(info)
    unplaced, subgroups = set(waiting), []
    loose = sort([info for info in grouped.get(None, ()) if info in unplaced])
    for key in sorted(filter(None, grouped), key=_natural):
        policy, infos = policies[key[0]], grouped[key]
        pod_sets = sort([info for info in infos if info in unplaced])
        subgroups.append(Subgroup("-".join((policy.name, *key[1])), policy, infos, pod_sets))

    def turn(subgroup: Subgroup) -> tuple[bool, int, int]:
        """A subgroup that has begun comes first, then one that is harder to fit."""
        priority = max([each.pods[0].pod.task_priority for each in subgroup.pod_sets], default=0)
        return subgroup.members[0] in unplaced, -priority, -subgroup.policy.size

    return sorted(subgroups, key=turn), loose


def _natural(key: SubgroupKey) -> tuple[int, list[tuple[int, str]]]:
    return key[0], [(len(value), value) for value in key[1]]

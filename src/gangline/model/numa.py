"""NUMA nodes, and where a kubelet with the static CPU manager would pin a pod's CPUs.

A NUMA node is called a zone here, as "node" means a machine everywhere else.
"""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import cache
from itertools import accumulate, combinations

from msgspec import Struct

MOST_ZONES = 8  # the kubelet's own limit, by default

Cpus = tuple[int, ...]  # a number of CPUs for each zone
Zones = tuple[int, ...]  # places in such a tuple


class NumaPolicy(StrEnum):
    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE = "single-numa-node"


class NumaAsk(Struct, frozen=True, gc=False):
    """These are the CPUs that a Guaranteed pod's containers get for themselves."""

    cpus: tuple[int, ...]  # of each container that keeps running
    init_cpus: int = 0  # of the largest init container
    policy: str = ""  # its node must have this one


class Layout(Struct, frozen=True, gc=False):
    policy: NumaPolicy = NumaPolicy.NONE  # also where the CPU manager is not static
    sizes: Cpus = ()
    usable: Cpus = ()  # less those that are reserved for the system

    @property
    def rejects(self) -> bool:
        """The kubelet fails a pod that it cannot align."""
        return self.policy in (NumaPolicy.RESTRICTED, NumaPolicy.SINGLE)

    def options(self, free: Cpus, cpus: int) -> Iterator[Zones]:
        """These are the narrowest sets of zones that would do, in the kubelet's order."""
        widest = 1 if self.policy is NumaPolicy.SINGLE else len(free)
        if self.policy is NumaPolicy.RESTRICTED:
            widest = min(_width(self.sizes, cpus), widest)
        if (width := _width(free, cpus)) <= widest:
            sets = _sets(len(free), width)
            yield from (zones for zones in sets if sum([free[zone] for zone in zones]) >= cpus)

    def pin(self, free: Cpus, ask: NumaAsk, near: Zones = ()) -> Cpus | None:
        """This returns what stays free, or None if the pod cannot be aligned.

        The largest container goes to the zones `near`, where its devices are, if it can.
        """
        if ask.init_cpus and not any(self.options(free, ask.init_cpus)):
            return None
        for cpus in ask.cpus:
            if not (options := list(self.options(free, cpus))):
                return None
            wanted = set(near) if cpus == max(ask.cpus) else set()
            free = take(free, next(filter(wanted.issubset, options), options[0]), cpus)
        return free

    def room(self, free: Cpus, ask: NumaAsk) -> int:
        """This counts how many such pods fit. Each goes like the last until a zone runs out."""
        pods = 0
        while left := self.pin(free, ask):
            taken = [before - after for before, after in zip(free, left, strict=True)]
            more = min(n // each for n, each in zip(left, taken, strict=True) if each)
            while more and not self.pin(_less(left, taken, more - 1), ask):  # its init container
                more //= 2
            pods, free = pods + 1 + more, _less(left, taken, more)
        return pods


class NumaTopology(Struct, frozen=True, gc=False):
    """This is what a node's exporter last reported. The key is the node's name."""

    key: str
    layout: Layout = Layout()
    ids: tuple[int, ...] = ()  # the number that the machine gives each zone
    pods: Mapping[str, Cpus] = {}  # what each holds, by UID or else by namespace/name
    unlisted: Cpus = ()  # what is in use, by pods that the report does not name


def take(free: Cpus, zones: Zones, cpus: int) -> Cpus:
    left = list(free)
    for zone in zones:
        taken = min(left[zone], cpus)
        left[zone] -= taken
        cpus -= taken
    return tuple(left)


def _less(free: Cpus, taken: list[int], times: int) -> Cpus:
    return tuple(n - times * each for n, each in zip(free, taken, strict=True))


def _width(amounts: Cpus, cpus: int) -> int:
    """So many zones are needed at least. It is more than there are if all are too few."""
    return 1 + sum(total < cpus for total in accumulate(sorted(amounts, reverse=True)))


@cache
def _sets(zones: int, width: int) -> list[Zones]:
    """The kubelet compares sets as bit masks, and takes the lowest."""
    return sorted(combinations(range(zones), width), key=lambda each: each[::-1])

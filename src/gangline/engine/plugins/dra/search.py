"""The search for devices that meet a set of claims on one node.

It goes depth first over claims, requests, alternatives and devices, in kube-scheduler's order, so
the first solution is the one that kube-scheduler would choose. Each level is a generator that
takes devices, yields, and gives them back.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gangline.engine.plugins.dra.demand import Demand, DeviceFilter, Pick
from gangline.engine.plugins.dra.pools import DeviceUsage, Pool, Pools
from gangline.engine.work import Budget
from gangline.model.devices import (
    MOST_DEVICES,
    Allocation,
    Ask,
    Constraint,
    Device,
    DeviceId,
    names_request,
    values_of,
)
from gangline.model.numa import Zones
from gangline.model.selectors import Labels

STEPS = 20_000

# This gives a filter's verdict on a device of a pool.
Judge = Callable[[DeviceFilter, Pool, Device], bool | str]


class SelectorError(Exception):
    """A selector failed on a device that the search reached. `claim` is an index."""

    def __init__(self, claim: int, problem: str) -> None:
        super().__init__(problem)
        self.claim = claim


@dataclass(slots=True)
class _Progress:
    index: int
    demand: Demand
    picks: list[Pick] = field(default_factory=list)


class Search:
    """A search allocates devices to some claims on one node, on its own copy of the usage.

    After it ends, `gave_up` tells "not found" from "none". Of solutions that neither these claims
    nor the `later` ones can tell apart, it gives the first. With `empty`, it takes every device to
    be free. With `may_skip`, the node can use devices whose slice skips kubelet operations.
    """

    def __init__(
        self,
        pools: Pools,
        node: str,
        labels: Labels,
        demands: Sequence[Demand],
        later: Iterable[Demand] = (),
        steps: int = STEPS,
        empty: bool = False,
        *,
        budget: Budget,
        judge: Judge,
        may_skip: bool = False,
    ) -> None:
        reached = pools.reached(node, labels)
        self._spend, self._judge = budget.spend, judge
        self.spent, self._steps = 0, steps
        self.flaw = next((pool.flaw for pool, _ in reached if pool.flaw), "")
        self._node = node
        self._devices = [
            (pool, device)
            for pool, devices in reached
            for device in devices
            if may_skip or not device.skipped_operations
        ]
        self._usage = {pool: DeviceUsage() if empty else pool.usage.copy() for pool, _ in reached}
        self._claims = [_Progress(i, each) for i, each in enumerate(demands)]
        self._demands = list(dict.fromkeys([*demands, *later]))
        self._likeness: dict[DeviceId, Hashable] = {}
        self._all: dict[DeviceFilter, list[int]] = {}
        self._spend(
            40 + len(pools.wide) + len(self._demands) + 4 * len(demands) + len(self._devices)
        )

    def keep_to(self, zones: Zones) -> None:
        """This leaves out the devices of other NUMA nodes. It comes before `solutions`."""
        near = [
            (pool, device)
            for pool, device in self._devices
            if not (on := device.numa_nodes) or any(zone in zones for zone in on)
        ]
        asks = (ask for claim in self._claims for ask in claim.demand.filters)
        if all(ask.count is not None for ask in asks):  # a request for all devices has no choice
            self._devices = near

    @property
    def gave_up(self) -> bool:
        return self.spent >= self._steps

    def solutions(self) -> Iterator[tuple[Allocation, ...]]:
        """Each is an allocation for every claim. Raises SelectorError."""
        if not self._list_all():
            return
        requests = [(claim, each) for claim in self._claims for each in claim.demand.spec.requests]
        # A stack, not recursion: a gang's claims together may hold hundreds of devices.
        levels: list[Iterator[bool]] = [iter([True])]
        while levels:
            if not next(levels[-1], False):
                levels.pop()
            elif len(levels) <= len(requests):
                levels.append(self._request(*requests[len(levels) - 1]))
            else:
                self._spend(sum([15 + 2 * len(each.picks) for each in self._claims]))
                yield tuple(each.demand.allocation(each.picks, self._node) for each in self._claims)

    def _list_all(self) -> bool:
        """Find what each request for all devices means here. With a flawed pool nobody knows."""
        for claim in self._claims:
            for ask, wanted in claim.demand.filters.items():
                if ask.count is None and wanted not in self._all:
                    if self.flaw:
                        return False
                    self._spend(2 * len(self._devices))
                    self._all[wanted] = [
                        at
                        for at, (pool, device) in enumerate(self._devices)
                        if self._selects(claim, wanted, pool, device)
                        and self._usage[pool].fits(device, wanted.share(device))
                    ]
        return True

    def _request(self, claim: _Progress, alternatives: tuple[Ask, ...]) -> Iterator[bool]:
        for ask in alternatives:
            if ask.count is None:
                every = self._all[claim.demand.filters[ask]]
                count = len(every)
            else:
                every, count = None, ask.count
            if 0 < count <= MOST_DEVICES - len(claim.picks):
                yield from self._take(claim, ask, every or range(len(self._devices)), count)

    def _take(
        self, claim: _Progress, ask: Ask, candidates: Sequence[int], count: int
    ) -> Iterator[bool]:
        """Every way to take `count` of the candidates, keeping their order."""
        if not count:
            yield True
            return
        wanted = claim.demand.filters[ask]
        tried: set[Hashable] = set()
        self._spend(6 + len(candidates))
        step_work = 4 + len(claim.demand.spec.constraints) * (2 + len(claim.picks) // 2)
        for position, at in enumerate(candidates):
            if self.gave_up or (ask.count is None and position):
                return
            pool, device = self._devices[at]
            usage = self._usage[pool]
            if self._taken(claim, device) if ask.admin else usage.busy(device):
                continue
            if not (self._selects(claim, wanted, pool, device) and wanted.tolerates(device)):
                continue
            self.spent += 1
            self._spend(step_work + len(device.counters))
            share = wanted.share(device)
            if not (pool.affords(usage, device) and usage.fits(device, share)):
                continue
            if not _allowed(claim, ask, device):
                continue
            if tried and self._like(pool, device) in tried:
                continue
            usage.count(device.id, device, share, 1)
            claim.picks.append((ask, device, share))
            yield from self._take(claim, ask, candidates[position + 1 :], count - 1)
            claim.picks.pop()
            usage.count(device.id, device, share, -1)
            tried.add(self._like(pool, device))

    @staticmethod
    def _taken(claim: _Progress, device: Device) -> bool:
        return not device.shareable and any(pick[1] is device for pick in claim.picks)

    def _selects(self, claim: _Progress, wanted: DeviceFilter, pool: Pool, device: Device) -> bool:
        verdict = self._judge(wanted, pool, device)
        if isinstance(verdict, str):
            raise SelectorError(claim.index, verdict)
        return verdict

    def _like(self, pool: Pool, device: Device) -> Hashable:
        """Equal for devices that these claims cannot tell apart, so that only one is tried.

        Without this, nine claims on eight like devices would try every permutation.
        """
        if device.id not in self._likeness:
            self._spend(12 + sum([4 * len(each.filters) for each in self._demands]))
            self._likeness[device.id] = (
                device.reach,
                device.binds_to_node,
                device.node_costs,
                device.counters and (pool.id, device.counters, device.groups),
                bool(device.shareable or device.node_costs) and tuple(device.capacity.items()),
                *(
                    (self._judge(wanted, pool, device), wanted.tolerates(device))
                    for each in self._demands
                    for wanted in each.filters.values()
                ),
                *(
                    device.attributes.get(constraint.attribute)
                    for each in self._demands
                    for constraint in each.spec.constraints
                ),
            )
        # A device in use may be tied to earlier picks, so it is like no other.
        return device.id if self._usage[pool].payers(device.id) else self._likeness[device.id]


def _allowed(claim: _Progress, ask: Ask, device: Device) -> bool:
    return all(
        _keeps(constraint, claim.picks, device)
        for constraint in claim.demand.spec.constraints
        if names_request(constraint.requests, ask.name)
    )


def _keeps(constraint: Constraint, picks: list[Pick], device: Device) -> bool:
    """Matching devices all share one value. Distinct ones share none, pair by pair."""
    values = values_of(device.attributes.get(constraint.attribute))
    for ask, other, _ in picks:
        if values and names_request(constraint.requests, ask.name):
            theirs = values_of(other.attributes[constraint.attribute])
            if not constraint.distinct:
                values &= theirs
            elif values & theirs:
                return False
    return bool(values)

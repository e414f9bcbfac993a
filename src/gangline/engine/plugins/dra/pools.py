"""Which devices exist, which nodes reach them, and how much of them is in use."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from gangline.model.containers import tally
from gangline.model.devices import (
    Amounts,
    CounterId,
    Device,
    DeviceId,
    PoolId,
    Reach,
    Result,
    Slice,
    TaintRule,
)
from gangline.model.selectors import Labels, NodeTerm


@dataclass(slots=True)
class DeviceUsage:
    """This counts what is taken from one pool. It goes by name, so it outlives the slices."""

    whole: dict[DeviceId, int] = field(default_factory=dict)
    shares: dict[DeviceId, int] = field(default_factory=dict)
    consumed: dict[tuple[DeviceId, str], int] = field(default_factory=dict)
    spent: dict[CounterId, int] = field(default_factory=dict)
    # How many devices are in use, by counter set and compatibility group. None counts them all.
    members: dict[tuple[str, str | None], int] = field(default_factory=dict)

    def copy(self) -> "DeviceUsage":
        return DeviceUsage(
            dict(self.whole),
            dict(self.shares),
            dict(self.consumed),
            dict(self.spent),
            dict(self.members),
        )

    def payers(self, device: DeviceId) -> int:
        """A shared device pays its counters once, however many shares it gives out."""
        return self.whole.get(device, 0) + (device in self.shares)

    def count(
        self, name: DeviceId, device: Device | None, share: Amounts | None, sign: int
    ) -> None:
        before = self.payers(name)
        tally(self.whole if share is None else self.shares, name, sign)
        for capacity, amount in share or ():
            tally(self.consumed, (name, capacity), amount * sign)
        if device and device.counters:
            self.spend(device, self.payers(name) - before)

    def spend(self, device: Device, times: int) -> None:
        for counter, amount in device.counters:
            tally(self.spent, counter, amount * times)
        for counter_set, groups in device.groups:
            for group in (None, *groups):
                tally(self.members, (counter_set, group), times)

    def is_compatible(self, device: Device) -> bool:
        """The devices in use on a counter set must all have one group in common, or have none."""
        for counter_set, groups in device.groups:
            users = self.members.get((counter_set, None))
            if users and all(self.members.get((counter_set, each)) != users for each in groups):
                return False
        return True

    def busy(self, device: Device) -> bool:
        return device.id in self.whole or (not device.shareable and device.id in self.shares)

    def fits(self, device: Device, share: Amounts | None) -> bool:
        return all(amount <= self.left(device, name) for name, amount in share or ())

    def left(self, device: Device, capacity: str) -> int:
        return device.capacity[capacity].value - self.consumed.get((device.id, capacity), 0)


class Pool:
    """A pool holds the devices of its newest ResourceSlices. One with a flaw offers nothing."""

    def __init__(self, pool: PoolId) -> None:
        self.id = pool
        self.slices: dict[str, Slice] = {}
        self.usage = DeviceUsage()
        self.devices: dict[DeviceId, Device] = {}
        self.offered: dict[Reach, list[Device]] = {}
        self.budgets: dict[CounterId, int] = {}
        self.flaw = ""
        self.waits = False

    def rebuild(self, rules: Iterable[TaintRule]) -> None:
        newest = max((each.generation for each in self.slices.values()), default=0)
        slices = [each for _, each in sorted(self.slices.items()) if each.generation == newest]
        devices = [device for each in slices for device in each.devices]
        for rule in rules:
            devices = [
                replace(each, taints=(*each.taints, rule.taint)) if rule.covers(each.id) else each
                for each in devices
            ]
        self.devices = {device.id: device for device in devices}
        self.budgets = {
            (name, counter): amount
            for each in slices
            for name, counters in each.counter_sets
            for counter, amount in counters
        }
        flaw = next(self._flaws(slices, devices), "")
        self.flaw = flaw and f"pool {'/'.join(self.id)} {flaw}"
        self.waits = any(device.binding_conditions for device in devices)
        self.offered = {reach: [] for each in slices for reach in each.reaches}
        self.usage.spent.clear()
        self.usage.members.clear()
        for device in self.devices.values():
            self.usage.spend(device, self.usage.payers(device.id))
            if not flaw:
                self.offered[device.reach].append(device)

    def _flaws(self, slices: list[Slice], devices: list[Device]) -> Iterator[str]:
        for each in slices:
            if each.problem:
                yield f"has a bad slice, {each.key}: {each.problem}"
            if each.pool_size != len(slices):
                yield f"has {len(slices)} of its {each.pool_size} slices"
        device_names = Counter(device.id[2] for device in devices)
        set_names = Counter(name for each in slices for name, _ in each.counter_sets)
        for kind, names in (("device", device_names), ("counter set", set_names)):
            yield from (f"lists {kind} {name} twice" for name, n in names.items() if n > 1)
        for device in devices:
            for counter, _ in device.counters:
                if counter not in self.budgets:
                    yield f"lacks counter {'/'.join(counter)}, which device {device.id[2]} uses"

    def affords(self, usage: DeviceUsage, device: Device) -> bool:
        """Whether the counters allow one more use of a device."""
        if not device.counters or (device.shareable and device.id in usage.shares):
            return True
        return usage.is_compatible(device) and all(
            usage.spent.get(counter, 0) + amount <= self.budgets[counter]
            for counter, amount in device.counters
        )


class Pools:
    """This index holds every pool by the nodes that reach it, and records when each changed."""

    def __init__(self) -> None:
        self.version = 0
        self.by_reach: dict[Reach, dict[PoolId, Pool]] = {}
        # The reaches that are not one node's name.
        self.wide: dict[NodeTerm | None, None] = {}
        self._pools: dict[PoolId, Pool] = {}
        self._pool_of_slice: dict[str, PoolId] = {}
        self._rules: list[TaintRule] = []
        self._changed: dict[Reach, int] = {}
        self._forgotten = 0

    def ids(self) -> list[PoolId]:
        return list(self._pools)

    def devices(self, pool: PoolId) -> Iterable[Device]:
        return self._pools[pool].devices.values() if pool in self._pools else ()

    def device(self, name: DeviceId) -> Device | None:
        pool = self._pools.get(name[:2])
        return pool.devices.get(name) if pool else None

    def flaw(self, pool: PoolId) -> str:
        return self._pools[pool].flaw if pool in self._pools else ""

    def put_slice(self, name: str, new: Slice | None) -> None:
        """Add, replace or (with None) remove a slice."""
        if (known := self._pool_of_slice.pop(name, None)) is not None:
            del self._pools[known].slices[name]
            if new is None or new.pool != known:
                self._rebuild(self._pools[known])
        if new is not None:
            pool = self._pool(new.pool)
            pool.slices[name] = new
            self._pool_of_slice[name] = new.pool
            self._rebuild(pool)

    def set_rules(self, rules: Iterable[TaintRule]) -> None:
        self._rules = list(rules)
        for pool in list(self._pools.values()):
            self._rebuild(pool)

    def count(self, results: Iterable[Result], sign: int) -> None:
        """Count an allocation's devices in (+1) or out (-1)."""
        for result in results:
            if not result.admin:
                pool = self._pool(result.device[:2])
                device = pool.devices.get(result.device)
                pool.usage.count(result.device, device, result.consumed, sign)
                self._touch([device.reach] if device and not device.counters else pool.offered)
                self._drop_if_empty(pool)

    def reached(self, node: str, labels: Labels) -> list[tuple[Pool, list[Device]]]:
        """The pools that a node reaches and its devices in each, in the order they are tried."""
        reaches: list[Reach] = [node]
        reaches += [term for term in self.wide if term is None or term.matches(node, labels)]
        pools = {pool for reach in reaches for pool in self.by_reach.get(reach, {}).values()}
        found = []
        for pool in sorted(pools, key=lambda pool: (pool.waits, pool.id)):
            own = [reach for reach in reaches if reach in pool.offered]
            if len(own) == 1 or pool.flaw:
                found.append((pool, pool.offered[own[0]]))
            else:
                found.append((pool, [each for each in pool.devices.values() if each.reach in own]))
        return found

    def changed_since(self, version: int) -> list[Reach] | None:
        """The reaches whose devices or usage changed, or None if that is too long ago to tell."""
        if version < self._forgotten:
            return None
        changed = []
        for reach in reversed(self._changed):
            if self._changed[reach] <= version:
                break
            changed.append(reach)
        return changed

    def _touch(self, reaches: Iterable[Reach]) -> None:
        self.version += 1
        for reach in reaches:
            self._changed.pop(reach, None)
            self._changed[reach] = self.version
        if len(self._changed) > 2 * len(self.by_reach) + 1024:
            self._changed.clear()
            self._forgotten = self.version

    def _pool(self, pool: PoolId) -> Pool:
        if pool not in self._pools:
            self._pools[pool] = Pool(pool)
        return self._pools[pool]

    def _rebuild(self, pool: Pool) -> None:
        before = pool.offered
        for reach in before:
            del self.by_reach[reach][pool.id]
            if not self.by_reach[reach]:
                del self.by_reach[reach]
                if not isinstance(reach, str):
                    del self.wide[reach]
        pool.rebuild(self._rules)
        for reach in pool.offered:
            self.by_reach.setdefault(reach, {})[pool.id] = pool
            if not isinstance(reach, str):
                self.wide[reach] = None
        self._touch([*before, *pool.offered])
        self._drop_if_empty(pool)

    def _drop_if_empty(self, pool: Pool) -> None:
        if not (pool.slices or pool.usage.whole or pool.usage.shares):
            del self._pools[pool.id]

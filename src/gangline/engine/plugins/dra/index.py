"""The state that the DRA plugin's checks read."""

from collections.abc import Collection, Iterable, Sequence

from gangline.engine.ledger.index import Capacity, Index, Pricing
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Thousandths
from gangline.engine.ledger.records import Booking, Job, PodInfo
from gangline.engine.plugins.dra.claims import Claims, Record, cost
from gangline.engine.plugins.dra.demand import Demand, DeviceFilter, demand
from gangline.engine.plugins.dra.extended import Extended
from gangline.engine.plugins.dra.supply import DEVICES, DeviceSupply
from gangline.engine.plugins.interface import (
    Plugin,
    offered,
)
from gangline.engine.work import Budget
from gangline.model.containers import Cache
from gangline.model.devices import (
    Claim,
    DeviceClass,
    PoolId,
    Slice,
    TaintRule,
    class_resource,
)
from gangline.model.nodes import Node
from gangline.model.pods import ClaimGrant, Grant, NodeCostGrant, Pod
from gangline.model.quantity import Resources, add
from gangline.model.reasons import ClusterEvent, Topic

# Woken when a pool turns flawed or whole, which decides what "all devices" means on its nodes.
FLAWS: Topic = "pool flaws"

_SUPPLIES = 128


def offers(device_class: str) -> Topic:
    """Woken when devices of a class come, change or are freed."""
    return "devices", device_class


class DeviceIndex(Plugin, Index, Pricing, Capacity):
    """This index knows each claim's users and devices, the free devices, and what queues pay."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.claims = Claims(ledger)
        self.extended = Extended(ledger, self.supply)
        self._demands = Cache(8 * _SUPPLIES)  # so that equal claims are paid for once
        self._supplies = Cache(_SUPPLIES)
        self._made = Cache(8 * _SUPPLIES)  # the filters that have had a supply
        # The classes that a pod has asked for. Nobody waits for the devices of any other.
        self._asked: set[str] = set()

    def supply(self, wanted: DeviceFilter) -> DeviceSupply:
        return self._supplies.fetch(wanted, lambda: self._new_supply(wanted))

    def _new_supply(self, wanted: DeviceFilter) -> DeviceSupply:
        supply = DeviceSupply(wanted, self.claims.pools, self.ledger.nodes, self.ledger.meter)
        supply.lasting = wanted not in self._made
        self._made.fetch(wanted, lambda: True)
        return supply

    def records(self, info: PodInfo) -> list[Record]:
        return [self.claims.records[key] for key in _keys(info.pod)]

    def demand(self, record: Record) -> Demand | None:
        """None if the claim cannot be allocated as things are."""
        claim = record.claim
        if claim is None or claim.spec.problem:
            return None
        try:
            found = self._compiled(record, claim)
        except KeyError:
            return None
        return None if found.problem else found

    def _compiled(self, record: Record, claim: Claim) -> Demand:
        """The record keeps the result, as a gang may have more distinct claims than any cache."""
        spec, classes = claim.spec, self.ledger.all(DeviceClass)
        key = spec, *[classes[ask.device_class] for each in spec.requests for ask in each]

        def make() -> Demand:
            made = demand(spec, classes)
            self.ledger.meter.add(made.work)
            return made

        if record.compiled is None or record.compiled[0] != key:
            record.compiled = key, self._demands.fetch(key, make)
        return record.compiled[1]

    @staticmethod
    def is_common(record: Record) -> bool:
        """Whether it matters which claim this is, and not only what it asks for."""
        return record.shared or bool(record.claim and record.claim.allocation)

    def wanted_by(self, job: Job, budget: Budget) -> list[Demand]:
        """This lists what the job's unbound pods ask for, each demand once."""
        budget.spend(10 * len(job.pods))
        pods = job.pods.values()
        infos = [e for e in pods if not (e.pod.node or e.pod.finished or e.refusal)]
        demands = [self.demand(record) for info in infos for record in self.records(info)]
        asks = (ask for info in infos for ask in self.extended.asks(info.pod).values())
        demands += (self.extended.demand((ask,)) for ask in asks)
        return list(dict.fromkeys(filter(None, demands)))

    # Changes

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        either = new or old
        if isinstance(either, Claim):
            return self._claim_changed(either.key, new if isinstance(new, Claim) else None)
        if isinstance(either, Slice):
            return self._slice_changed(
                [each for each in (old, new) if isinstance(each, Slice)], new
            )
        if isinstance(either, TaintRule):
            pools = self.claims.settle()
            pools.set_rules(self.ledger.all(TaintRule).values())
            return [ClusterEvent.QUOTA, *self._offers(pools.ids())]
        if isinstance(either, DeviceClass):
            return self._class_changed(either)
        if self._asked and isinstance(new, Node):
            # What a class lends to a node is not in the allocatable by which the node wakes pods.
            classes = self.ledger.all(DeviceClass)
            backed = (
                resource for name in sorted(self._asked) for resource in classes[name].resources
            )
            return [offered(resource) for resource in backed if not new.allocatable.get(resource)]
        return ()

    def news(self) -> Iterable[Topic]:
        return self._offers(self.claims.freed()) if self.claims.unannounced else ()

    def _claim_changed(self, key: str, new: Claim | None) -> list[Topic]:
        record = self.claims.record(key)
        old = record.claim
        self.claims.put(record, new)
        if standing(old) == standing(new):
            return []
        return [info.job for info in record.users if info.waiting]

    def _slice_changed(self, versions: list[Slice], new: object | None) -> list[Topic]:
        pools, ids = self.claims.settle(), {each.pool for each in versions}
        flaws = [pools.flaw(pool) for pool in ids]
        topics = self._offers(ids)
        pools.put_slice(versions[0].key, versions[-1] if new else None)
        if flaws != [pools.flaw(pool) for pool in ids]:
            topics.append(FLAWS)
        return [ClusterEvent.QUOTA, *topics, *self._offers(ids)]

    def _class_changed(self, changed: DeviceClass) -> list[Topic]:
        before = self.extended.classes
        self.extended.read_classes()
        after = self.extended.classes
        if changed.key not in self.ledger.all(DeviceClass):
            self._asked.discard(changed.key)
        moved = (name for name in {*before, *after} if before.get(name) != after.get(name))
        return [ClusterEvent.QUOTA, offers(changed.key), *map(offered, sorted(moved))]

    def _offers(self, pools: Collection[PoolId]) -> list[Topic]:
        """For each class with a device in these pools: with counters, one device frees another."""
        if not (pools and self._asked):
            return []
        classes, known = self.ledger.all(DeviceClass), self.claims.settle()
        devices = [device for pool in pools for device in known.devices(pool)]
        return [
            topic
            for name in sorted(self._asked)
            if any(map(DeviceFilter(classes[name].selectors).selects, devices))
            for topic in (offers(name), *map(offered, classes[name].resources))
        ]

    # Pods

    def note(self, info: PodInfo, old: Pod | None, new: Pod | None) -> None:
        before, after = (_keys(pod) if pod and not pod.finished else [] for pod in (old, new))
        for key in before:
            if key not in after:
                self.claims.use(info, key, -1)
        for key in after:
            if key not in before:
                self.claims.use(info, key, 1)

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        if info.pod.claims or booking.grants:
            granted = (grant.key for grant in booking.grants if isinstance(grant, ClaimGrant))
            for key in {*_keys(info.pod), *granted}:
                self.claims.hold(info, key, booking if sign > 0 else None)
            for grant in booking.grants:
                if isinstance(grant, NodeCostGrant):
                    self.ledger.take(booking, grant.extra, sign)

    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        if not (grants or info.pod.claims):
            return charge
        total = dict(charge)
        if not info.pod.finished:
            for record in self.records(info):
                if not record.shared or (row is None and record.eldest is info):
                    add(total, record.cost(record.granted(grants)))
        for grant in grants:
            if isinstance(grant, ClaimGrant) and not grant.uid:
                add(total, cost(grant.spec, grant.allocation))
        return total

    def shared_charge(self, infos: Sequence[PodInfo]) -> Resources:
        total: dict[str, int] = {}
        queues = {record: info.job.queue for info in infos for record in self.records(info)}
        for record, queue in queues.items():
            if record.bill and record.bill[0].queue == queue:
                add(total, record.bill[2])
        return total

    def capacity(self, total: dict[str, int]) -> None:
        classes = self.ledger.all(DeviceClass)
        if not classes:
            return
        accounts = (a for each in self.ledger.accounts.values() for a in each.values())
        in_play = {name for account in accounts for name in (*account.demand, *account.used)}
        for name, each in classes.items():
            if class_resource(name) in in_play:
                add(total, self.supply(DeviceFilter(each.selectors)).capacity(name))
        for resource in in_play & self.extended.classes.keys():
            self.extended.lend(resource)

    def by_node(self, resource: str, amounts: Thousandths) -> None:
        """A class's capacities, such as memory, are taken to be alike on all its devices."""
        for name, each in self.ledger.all(DeviceClass).items():
            if resource.startswith(class_resource(name)):
                supply = self.supply(DeviceFilter(each.selectors))
                totals = supply.capacity(name)
                if resource in totals and (devices := totals[class_resource(name)]):
                    amounts += supply.counts[DEVICES] * (1000 * totals[resource] / devices)


def _keys(pod: Pod) -> list[str]:
    return [ref.key for ref in pod.claims if ref.key]


def standing(claim: Claim | None) -> object:
    """All of a claim that bears on whether its pods can be placed."""
    return claim and (
        claim.uid,
        claim.owner,
        claim.deleting,
        claim.allocation,
        claim.consumers,
        claim.conditions,
    )

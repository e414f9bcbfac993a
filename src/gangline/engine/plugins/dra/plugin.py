"""The placement rule for pods that name claims, or whose resources a device class answers to."""

from collections.abc import Collection, Hashable, Iterable

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Booking, Job, PodInfo
from gangline.engine.plugins.dra.check import FLAWS, DeviceCheck, offers
from gangline.engine.plugins.dra.claims import Claims, Record, cost
from gangline.engine.plugins.dra.demand import Demand, Filter, demand
from gangline.engine.plugins.dra.extended import Extended
from gangline.engine.plugins.dra.supply import DeviceSupply
from gangline.engine.plugins.interface import Check, Plugin, offered
from gangline.model.devices import (
    Claim,
    ClaimRef,
    DeviceClass,
    PoolId,
    Slice,
    TaintRule,
    class_resource,
)
from gangline.model.nodes import Node
from gangline.model.pods import ClaimGrant, Grant, Pod
from gangline.model.quantity import Resources, add
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic

_SUPPLIES = 128


class DraPlugin(Plugin):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.claims = Claims(ledger)
        self.extended = Extended(ledger, self.supply)
        self._supplies: dict[Filter, DeviceSupply] = {}
        # The classes that a pod has asked for. Nobody waits for the devices of any other.
        self._asked: set[str] = set()

    def supply(self, wanted: Filter) -> DeviceSupply:
        pools = self.claims.settle()
        supply = self._supplies.pop(wanted, None) or DeviceSupply(wanted, pools, self.ledger.nodes)
        if len(self._supplies) >= _SUPPLIES:
            del self._supplies[next(iter(self._supplies))]
        self._supplies[wanted] = supply
        return supply

    def records(self, info: PodInfo) -> list[Record]:
        return [self.claims.records[key] for key in _keys(info.pod)]

    def demand(self, record: Record) -> Demand | None:
        """None if the claim cannot be allocated as things are."""
        claim = record.claim
        if claim is None or claim.spec.problem:
            return None
        try:
            found = demand(claim.spec, self.ledger.all(DeviceClass))
        except KeyError:
            return None
        return None if found.problem else found

    @staticmethod
    def is_common(record: Record) -> bool:
        """Whether it matters which claim this is, and not only what it asks for."""
        return record.shared or bool(record.claim and record.claim.allocation)

    def still_wanted(self, job: Job) -> list[Demand]:
        """What the job's unplaced pods ask for."""
        infos = [info for info in job.waiting() if not info.refusal]
        demands = [self.demand(record) for info in infos for record in self.records(info)]
        asks = (ask for info in infos for ask in self.extended.asks(info.pod).values())
        return [*filter(None, demands), *(self.extended.demand((ask,)) for ask in asks)]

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
        if _standing(old) == _standing(new):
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
            if any(map(Filter(classes[name].selectors).selects, devices))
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

    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        if not (grants or info.pod.claims):
            return charge
        total = dict(charge)
        for record in () if info.pod.finished else self.records(info):
            if not record.shared or (row is None and record.eldest is info):
                add(total, record.cost(record.granted(grants)))
        for grant in grants:
            if isinstance(grant, ClaimGrant) and not grant.uid:
                add(total, cost(grant.spec, grant.allocation))
        return total

    def shared_cost(self, infos: Iterable[PodInfo]) -> Resources:
        """What the queues of some booked pods pay for the shared claims that those pods use."""
        total: dict[str, int] = {}
        queues = {record: e.job.queue for e in infos for record in self.records(e)}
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
                add(total, self.supply(Filter(each.selectors)).capacity(name))
        for resource in in_play & self.extended.classes.keys():
            self.extended.lend(resource)

    def prepare(self, info: PodInfo) -> Refusal | Hashable:
        if not info.pod.claims:
            return None
        token: list[Hashable] = []
        for ref in info.pod.claims:
            record = self.claims.records.get(ref.key)
            if refusal := self._unready(info.pod, ref, record):
                return refusal
            assert record
            if heir := self._heir(record, info.job):
                text = f"the devices of claim {ref.key} are being freed for {heir.name}"
                return Refusal(Reason.CLAIM_NOT_READY, text, (ClusterEvent.PODS,))
            common = self.is_common(record) and _standing(record.claim)
            token.append((common, record.eldest is info, self.demand(record)))
        return tuple(token)

    def _heir(self, record: Record, job: Job) -> Job | None:
        """Another job that was promised this claim's devices, now that its pods are going.

        A victim's replacement would otherwise take the claim up again, and be evicted in turn.
        """
        claim = record.claim
        if not (self.ledger.nominations and claim and claim.allocation and claim.consumers):
            return None
        if not claim.freeable or any(holder.placed for holder in record.holders):
            return None
        devices = {result.device for result in claim.allocation.results}
        heirs = (
            other
            for other, nominated in self.ledger.nominations.items()
            if other is not job
            for info in nominated
            for grant in (info.booking.grants if info.booking else ())
            if isinstance(grant, ClaimGrant) and grant.key != record.key
            if any(result.device in devices for result in grant.allocation.results)
        )
        return next(heirs, None)

    def _unready(self, pod: Pod, ref: ClaimRef, record: Record | None) -> Refusal | None:
        claim = record.claim if record else None
        if record is None:
            text = f"its claim has not been made from template {ref.template} yet"
        elif claim is None:
            text = f"claim {ref.key} does not exist"
        elif claim.deleting:
            text = f"claim {ref.key} is being deleted"
        elif ref.template and claim.owner != pod.uid:
            text = f"claim {ref.key} was made for another pod"
        elif failures := claim.failures:
            text = f"the devices of claim {ref.key} report {', '.join(failures)}"
        elif claim.allocation or self.demand(record):
            return None
        else:
            return self._unusable(claim)
        return Refusal(Reason.CLAIM_NOT_READY, text)

    def _unusable(self, claim: Claim) -> Refusal:
        classes = self.ledger.all(DeviceClass)
        names = [ask.device_class for ask in claim.spec.asks]
        if missing := next((name for name in names if name not in classes), None):
            text = f"claim {claim.key} names device class {missing}, which does not exist"
            return Refusal(Reason.CLASS_MISSING, text, (offers(missing),))
        problem = claim.spec.problem or demand(claim.spec, classes).problem
        return Refusal(Reason.INVALID, f"claim {claim.key}: {problem}", tuple(map(offers, names)))

    def check(self, info: PodInfo) -> Check | None:
        pod = info.pod
        if not pod.claims and self.extended.classes.keys().isdisjoint(pod.shape.requests):
            return None
        asks = self.extended.asks(pod)
        self._asked.update(ask.device_class for ask in asks.values())
        for wanted in filter(None, map(self.demand, self.records(info))):
            self._asked.update(wanted.classes)
        lent = [resource for resource in asks if self.extended.lend(resource).any()]
        # While only device plugins offer its resources, it is placed at their speed.
        return DeviceCheck(self, info) if pod.claims or lent else None


def _keys(pod: Pod) -> list[str]:
    return [ref.key for ref in pod.claims if ref.key]


def _standing(claim: Claim | None) -> object:
    """All of a claim that bears on whether its pods can be placed."""
    return claim and (
        claim.uid,
        claim.owner,
        claim.deleting,
        claim.allocation,
        claim.consumers,
        claim.conditions,
    )

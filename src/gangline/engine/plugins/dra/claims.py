"""One record for each claim: who uses it, which devices it holds, and who pays for them."""

from collections.abc import Hashable, Iterable
from functools import lru_cache

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Account, Booking, PodInfo, State
from gangline.engine.plugins.dra.demand import Demand
from gangline.engine.plugins.dra.pools import Pools
from gangline.engine.plugins.quota import QuotaPlugin
from gangline.model.containers import tally
from gangline.model.devices import (
    NANO,
    Allocation,
    Amounts,
    Ask,
    Claim,
    ClaimSpec,
    DeviceId,
    PoolId,
    class_resource,
)
from gangline.model.pods import ClaimGrant
from gangline.model.quantity import Resources, add


class Record(Struct, eq=False, gc=False):
    """A record tracks one ResourceClaim. It lasts while the claim exists or any pod names it."""

    key: str
    claim: Claim | None = None
    users: dict[PodInfo, None] = {}
    holders: dict[PodInfo, Booking] = {}  # the users that are booked
    # What one more user would get, or None if it needs devices. Read through `Claims.settle`.
    grant: ClaimGrant | None = None
    nominated: bool = False  # those devices are only nominated, and may still be another's
    counted: tuple[Allocation, ...] = ()
    # The oldest user, whose queue counts a shared claim in what it wants.
    eldest: PodInfo | None = None
    bill: tuple[Account, Booking, Resources] | None = None
    # The claim's spec and classes when its selectors were last compiled, and the result.
    compiled: tuple[Hashable, Demand] | None = None

    @property
    def shared(self) -> bool:
        return len(self.users) > 1

    def granted(self, grants: Iterable[object]) -> ClaimGrant | None:
        return next((g for g in grants if isinstance(g, ClaimGrant) and g.key == self.key), None)

    def cost(self, grant: ClaimGrant | None = None) -> Resources:
        """What a queue pays for it: by its devices if they are known, or else the least."""
        claim = self.claim
        if grant:
            return cost(grant.spec, grant.allocation)
        if claim is None:
            return {}
        return cost(claim.spec, claim.allocation) if claim.allocation else _least(claim.spec)


class Claims:
    """This index tracks every ResourceClaim, and the devices that the claims hold.

    Device usage follows from the stored claims and the bookings, and is worked out when it is read.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.records: dict[str, Record] = {}
        # How many stored claims hold each device whole. More than one is an allocator's mistake.
        self.owners: dict[DeviceId, int] = {}
        self._ledger = ledger
        self.pools = Pools()
        self._stale: dict[Record, None] = {}
        # Claims whose pods have gone, and which the claim controller is about to free.
        self._leaving: dict[Record, None] = {}
        self._lookahead = False
        # What each claim held when `freed` was last called, and the claims touched since.
        self._announced: dict[str, tuple[Allocation, ...]] = {}
        self.unannounced: dict[str, None] = {}

    def settle(self, lookahead: bool = False) -> Pools:
        """With `lookahead`, the devices of claims whose pods have gone count as free."""
        if self._lookahead != lookahead:
            self._lookahead = lookahead
            self._stale |= self._leaving
        while self._stale:
            self._update(self._stale.popitem()[0])
        return self.pools

    def record(self, key: str) -> Record:
        """A claim's record, about to be changed."""
        record = self.records.get(key) or self.records.setdefault(key, Record(key))
        self._stale[record] = self.unannounced[key] = None
        return record

    def freed(self) -> set[PoolId]:
        """The pools that have got devices back since the last call. No trial may be open."""
        self.settle()
        pools = set()
        for key in self.unannounced:
            held = self.records[key].counted if key in self.records else ()
            for old in self._announced.pop(key, ()):
                if not any(map(old.matches, held)):
                    pools |= {result.device[:2] for result in old.results}
            if held:
                self._announced[key] = held
        self.unannounced.clear()
        return pools

    def put(self, record: Record, claim: Claim | None) -> None:
        before = record.cost()
        for each, sign in ((record.claim, -1), (claim, 1)):
            if each and each.allocation:
                for device in each.allocation.whole:
                    tally(self.owners, device, sign)
        record.claim = claim
        if record.cost() != before:
            for info in record.users:
                self._ledger.reprice(info)

    def use(self, info: PodInfo, key: str, sign: int) -> None:
        """A pod, which is out of the ledger just now, begins or ceases to name a claim."""
        record = self.record(key)
        shared, eldest = record.shared, record.eldest
        if sign > 0:
            record.users[info] = None
            record.eldest = min(eldest or info, info, key=_age)
        else:
            del record.users[info]
            if info is eldest:
                record.eldest = min(record.users, key=_age, default=None)
        if record.shared != shared or record.eldest is not eldest:
            for other in dict.fromkeys((eldest, record.eldest)):
                if other and other is not info:
                    self._ledger.reprice(other)

    def hold(self, info: PodInfo, key: str, booking: Booking | None) -> None:
        record = self.record(key)
        if booking:
            record.holders[info] = booking
        else:
            del record.holders[info]
        if record.bill or record.shared:
            self._rebill(record)

    def _rebill(self, record: Record) -> None:
        """A shared claim is in no pod's charge. The queue of its oldest booked user pays once."""
        if record.bill:
            Account.pay(*record.bill, -1)
            record.bill = None
        if record.shared and record.holders:
            info, booking = min(record.holders.items(), key=_seniority)
            grant = record.granted(booking.grants)
            cost = self._ledger.plugin(QuotaPlugin).charge(
                info, booking.row, (), record.cost(grant)
            )
            record.bill = info.job.account, booking, cost
            Account.pay(*record.bill, 1)

    def _update(self, record: Record) -> None:
        claim, grants = record.claim, list[ClaimGrant]()
        self._leaving.pop(record, None)
        if claim and claim.allocation and not self._is_freed(record, claim):
            grants.append(ClaimGrant(claim.key, claim.uid, claim.spec, claim.allocation, False))
        record.nominated = False
        for _, booking in sorted(record.holders.items(), key=_seniority):
            grant = record.granted(booking.grants)
            if grant and not any(grant.allocation.matches(g.allocation) for g in grants):
                record.nominated |= not grants and booking.state is State.NOMINATED
                grants.append(grant)
        # A grant may outlive its claim, and is then of no use to a namesake.
        record.grant = next((g for g in grants if claim and g.uid == claim.uid), None)
        counted = tuple(grant.allocation for grant in grants)
        if counted != record.counted:
            for allocations, sign in ((record.counted, -1), (counted, 1)):
                for allocation in allocations:
                    self.pools.count(allocation.results, sign)
            record.counted = counted
        if not (claim or record.users or record.holders):
            del self.records[record.key]

    def _is_freed(self, record: Record, claim: Claim) -> bool:
        """This says whether a trial has removed all its consumers, or looks ahead to their end."""
        if not (claim.freeable and claim.consumers):
            return False
        infos = [self._ledger.pods.get(uid) for uid in claim.consumers]
        live = [info for info in infos if info and not info.pod.finished]
        if any(info.booking or not info.pod.node for info in live):
            return False
        if len(live) < len(infos):
            self._leaving[record] = None
            return self._lookahead
        return True


def _age(info: PodInfo) -> tuple[float, str]:
    return info.pod.created, info.pod.name


def _seniority(holder: tuple[PodInfo, Booking]) -> tuple[bool, bool, float, str]:
    info, booking = holder
    return booking.state is State.NOMINATED, booking.state is State.RELEASING, *_age(info)


def _price(ask: Ask, devices: int, amounts: Amounts) -> dict[str, int]:
    if ask.admin:
        return {}
    sizes = {class_resource(ask.device_class, name): n * 1000 // NANO for name, n in amounts}
    return {
        name: n * devices for name, n in {class_resource(ask.device_class): 1000, **sizes}.items()
    }


def cost(spec: ClaimSpec, allocation: Allocation) -> Resources:
    asks, total = {ask.name: ask for ask in spec.asks}, dict[str, int]()
    for result in allocation.results:
        if ask := asks.get(result.request):
            add(total, _price(ask, 1, ask.capacity if result.consumed is None else result.consumed))
    return total


@lru_cache(maxsize=512)
def _least(spec: ClaimSpec) -> Resources:
    total: dict[str, int] = {}
    for alternatives in spec.requests:
        prices = [_price(ask, ask.count or 1, ask.capacity) for ask in alternatives]
        add(total, {name: min(price.get(name, 0) for price in prices) for name in prices[0]})
    return total

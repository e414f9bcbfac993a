"""What can serve a claim that waits for its first pod: free volumes, and room to provision."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Nodes
from gangline.engine.plugins.volumes.reach import Layout
from gangline.model.containers import Cache, tally, tally_in
from gangline.model.pods import VolumeGrant
from gangline.model.volumes import CSIStorageCapacity, Volume, VolumeClaim

_TRAITS_KEPT = 64


class Stock:
    """The free volumes of one class, smallest first. One that goes is only crossed out."""

    def __init__(self, nodes: Nodes, volumes: Iterable[Volume], taken: Iterable[str]) -> None:
        self.volumes = sorted(volumes, key=lambda volume: (volume.size, volume.key))
        self.layout = Layout(nodes, [volume.reach for volume in self.volumes])
        self.index = {volume.key: i for i, volume in enumerate(self.volumes)}
        self.listed = np.ones(len(self.volumes), bool)
        self.untaken = self.listed.copy()
        self.untaken[[self.index[name] for name in taken if name in self.index]] = False
        self._sizes = np.array([volume.size for volume in self.volumes], np.int64)
        self._meeting = Cache(_TRAITS_KEPT)

    def serving(self, claim: VolumeClaim) -> Mask:
        traits = claim.traits
        meeting: Mask = self._meeting.fetch(
            traits, lambda: np.array([traits.met_by(v) for v in self.volumes], bool)
        )
        return meeting & self.listed & (self._sizes >= claim.size)


class StoragePools:
    """The capacity that is reported for one class."""

    def __init__(
        self, nodes: Nodes, pools: Iterable[CSIStorageCapacity], pledged: dict[str, int]
    ) -> None:
        ordered = sorted(pools, key=lambda pool: pool.key)
        self.keys = [pool.key for pool in ordered]
        self.layout = Layout(nodes, [pool.reach for pool in ordered])
        self.index = {key: i for i, key in enumerate(self.keys)}
        # The largest volume that each could still provision.
        self.left = np.array([_left(pool, pledged) for pool in ordered], np.int64)


def _left(pool: CSIStorageCapacity, pledged: dict[str, int]) -> int:
    if pool.key in pledged:
        return min(pool.largest, pool.total - pledged[pool.key])
    return pool.largest


class VolumeSupply:
    """This index tracks each StorageClass's free volumes and capacity, less what is booked."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._free: defaultdict[str, dict[str, Volume]] = defaultdict(dict)  # by class
        self._reported = defaultdict[str, dict[str, CSIStorageCapacity]](dict)  # by class
        self._kept: dict[str, str] = {}  # volumes, by their `claim`
        self._stocks: dict[str, Stock] = {}
        self._pools: dict[str, StoragePools] = {}
        self._nodes_version = -1
        # What bookings hold. A claim has two grants only while a nomination is overbooked.
        self._held: dict[str, dict[VolumeGrant, int]] = {}
        self._taken: dict[str, int] = {}
        self._pledged: dict[str, int] = {}

    def stock(self, name: str) -> Stock:
        self._follow_nodes()
        if name not in self._stocks:
            self._stocks[name] = Stock(self._ledger.nodes, self._free[name].values(), self._taken)
        return self._stocks[name]

    def pools(self, name: str) -> StoragePools:
        self._follow_nodes()
        if name not in self._pools:
            reported = self._reported[name].values()
            self._pools[name] = StoragePools(self._ledger.nodes, reported, self._pledged)
        return self._pools[name]

    def _follow_nodes(self) -> None:
        if self._nodes_version != self._ledger.nodes.version:
            self._nodes_version, self._stocks, self._pools = self._ledger.nodes.version, {}, {}

    def held(self, claim: VolumeClaim) -> VolumeGrant | None:
        """What some booked pod was given for this claim."""
        return next((g for g in self._held.get(claim.key, ()) if g.uid == claim.uid), None)

    def kept_for(self, claim: VolumeClaim) -> Volume | None:
        """The volume that names this claim, and that the volume controller will bind to it."""
        name = self._kept.get(claim.uid) or self._kept.get(claim.key, "")
        volume = self._ledger.all(Volume).get(name)
        if volume is None or volume.terminating or volume.size < claim.size:
            return None
        return volume if volume.traits.block == claim.traits.block else None

    def volume_changed(self, old: Volume | None, new: Volume | None) -> None:
        if old and self._kept.get(old.claim) == old.key:
            del self._kept[old.claim]
        if new and new.claim:
            self._kept[new.claim] = new.key
        if old and old.free:
            del self._free[old.traits.storage_class][old.key]
            if stock := self._stocks.get(old.traits.storage_class):
                stock.listed[stock.index[old.key]] = False
        if new and new.free:
            self._free[new.traits.storage_class][new.key] = new
            self._stocks.pop(new.traits.storage_class, None)

    def pool_changed(self, old: CSIStorageCapacity | None, new: CSIStorageCapacity | None) -> None:
        if old:
            del self._reported[old.storage_class][old.key]
        if new:
            self._reported[new.storage_class][new.key] = new
        if old and new and (old.storage_class, old.reach) == (new.storage_class, new.reach):
            self._measure(new)
        else:
            for pool in filter(None, (old, new)):
                self._pools.pop(pool.storage_class, None)

    def count(self, grant: VolumeGrant, sign: int) -> None:
        """The pods that share a claim each carry its grant, which counts once."""
        if tally_in(self._held, grant.claim, grant, sign) not in (0, sign):
            return  # it is neither the first pod nor the last
        if grant.volume:
            tally(self._taken, grant.volume, sign)
            stock = self._stocks.get(grant.storage_class)
            if stock and grant.volume in stock.index:
                stock.untaken[stock.index[grant.volume]] = grant.volume not in self._taken
        elif grant.pool:
            tally(self._pledged, grant.pool, grant.size * sign)
            if pool := self._ledger.all(CSIStorageCapacity).get(grant.pool):
                self._measure(pool)

    def _measure(self, pool: CSIStorageCapacity) -> None:
        if pools := self._pools.get(pool.storage_class):
            pools.left[pools.index[pool.key]] = _left(pool, self._pledged)

"""Persistent volumes and disks."""

from collections.abc import Hashable, Iterable, Iterator

from gangline.engine.ledger.index import Index
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.plugins.interface import Check, Checker, PreFilter, pods_by_shape
from gangline.engine.plugins.volumes.check import Gain, VolumeNeeds, Volumes
from gangline.engine.plugins.volumes.supply import VolumeSupply
from gangline.engine.plugins.volumes.usage import VolumeUsage
from gangline.engine.work import Cycle
from gangline.model.nodes import Node
from gangline.model.pods import Pod, VolumeGrant
from gangline.model.reasons import Reason, Refusal, Topic
from gangline.model.volumes import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    Mount,
    StorageClass,
    Volume,
    VolumeAttachment,
    VolumeClaim,
    VolumePhase,
)


class VolumesPlugin(PreFilter, Checker, Index):
    """This plugin checks volume binding, zones, access modes and attach limits."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._supply, self._usage = VolumeSupply(ledger), VolumeUsage(ledger)

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        if info.pod.mounts:
            for mount in info.pod.mounts:
                self._usage.count(mount, booking.row, sign)
            for grant in booking.grants:
                if isinstance(grant, VolumeGrant):
                    self._supply.count(grant, sign)

    def released(self, info: PodInfo, booking: Booking) -> Iterator[Topic]:
        kept = info.booking.grants if info.booking else ()
        for grant in booking.grants:
            if isinstance(grant, VolumeGrant) and grant not in kept:
                yield Gain.SUPPLY, grant.storage_class
        if info.booking is None or info.booking.row != booking.row:
            for mount in info.pod.mounts:
                yield Gain.UNUSED, mount.key
                if attachment := self._usage.attachment(mount):
                    yield Gain.SLOTS, attachment.driver

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        usage, topics = self._usage, list[Topic]()
        if isinstance(old, Volume | None) and isinstance(new, Volume | None):
            return self._volume_changed(old, new)
        if isinstance(old, CSIStorageCapacity | None) and isinstance(
            new, CSIStorageCapacity | None
        ):
            self._supply.pool_changed(old, new)
            return [(Gain.SUPPLY, new.storage_class)] if new and not _shrank(old, new) else ()
        for value, sign in ((old, -1), (new, 1)):
            match value:
                case Node():
                    usage.node_changed(value.key)
                case VolumeClaim():
                    usage.claim_changed(value.key)
                    if sign < 0 and value.key in usage.users:
                        topics += self._slots_of(value)
                case StorageClass():
                    usage.all_changed()
                case CSIDriver():
                    classes = self.ledger.all(StorageClass).values()
                    topics += [(Gain.SUPPLY, c.key) for c in classes if c.driver == value.key]
                case CSINode():
                    usage.drivers_changed(value, sign)
                    topics += [(Gain.SLOTS, driver) for driver in value.limits if sign < 0]
                    topics += [(Gain.DRIVER, driver) for driver in value.drivers if sign > 0]
                    topics += [(Gain.SUPPLY, c) for c in self._classes_of(value) if sign < 0]
                case VolumeAttachment():
                    usage.attached_changed(value, sign)
                    topics += [(Gain.SLOTS, value.driver)] if sign < 0 else []
        return topics

    def _slots_of(self, claim: VolumeClaim) -> list[Topic]:
        """A claim that was counted as a new volume may turn out to need no slot."""
        storage_class = self.ledger.all(StorageClass).get(claim.traits.storage_class)
        return [(Gain.SLOTS, storage_class.driver)] if storage_class and not claim.bound else []

    def _classes_of(self, drivers: CSINode) -> list[str]:
        return [
            c.key for c in self.ledger.all(StorageClass).values() if c.driver in drivers.topology
        ]

    def _volume_changed(self, old: Volume | None, new: Volume | None) -> Iterator[Topic]:
        self._supply.volume_changed(old, new)
        if old and (new is None or new.attachment != old.attachment):
            # One that was released is used by no pod, and thousands go when a job ends.
            if old.phase is not VolumePhase.RELEASED:
                self._usage.all_changed()
        elif new:
            self._usage.volume_came(new)
        if new and new.free:
            yield Gain.SUPPLY, new.traits.storage_class
        yield from ((VolumeClaim, volume.claim) for volume in (old, new) if volume and volume.claim)

    def prefilter(self, info: PodInfo) -> Refusal | Hashable:
        pod = info.pod
        if not pod.mounts:
            return None
        for mount in pod.mounts:
            if not mount.inline and (refusal := self._unready(pod, mount)):
                return refusal
        if not any(map(self._constrains, pod.mounts)):
            return None
        # A job's pods share a check whatever their claims. Lone pods share a verdict by claims.
        return info.job if info.job.grouped else pod.mounts

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        if not any(map(self._constrains, info.pod.mounts)):
            return None
        needs = {}
        for each in pods_by_shape(cycle, info.job)[info.pod.shape]:
            mounts = len(each.pod.mounts)
            cycle.budget.spend(2 + mounts * (20 + mounts // 4))
            unplaced = not (each.pod.node or each.placed) or each.stands_in
            if unplaced and not isinstance(self.prefilter(each), Refusal | None):
                needs[each] = VolumeNeeds(self.ledger, self._supply, self._usage, each)
        return Volumes(self.ledger, cycle.budget, needs)

    def _constrains(self, mount: Mount) -> bool:
        """A file system that every node can mount leaves its pods as cheap to place as any."""
        claim = self.ledger.all(VolumeClaim).get(mount.key)
        volume = self.ledger.all(Volume).get(claim.volume) if claim else None
        if claim is None or volume is None or claim.traits.single_pod:
            return True
        driver = volume.attachment.driver if volume.attachment else ""
        limited = driver in self._usage.limited or self._usage.is_required(driver)
        return limited or volume.reach is not None or bool(volume.zones)

    def _unready(self, pod: Pod, mount: Mount) -> Refusal | None:
        claim = self.ledger.all(VolumeClaim).get(mount.key)
        wake: list[Topic] = [(VolumeClaim, mount.key)]
        if claim is None:
            problem = "has not been made for it yet" if mount.ephemeral else "does not exist"
        elif claim.phase is VolumePhase.LOST:
            problem = f"has lost its volume {claim.volume}"
        elif claim.terminating:
            problem = "is being deleted"
        elif mount.ephemeral and claim.owner != pod.uid:
            problem = "has the name of this pod's ephemeral volume, but was not made for it"
        elif claim.bound:
            wake.append((Volume, claim.volume))
            exists = claim.volume in self.ledger.all(Volume)
            problem = "" if exists else f"is bound to volume {claim.volume}, which does not exist"
        else:
            wake.append((StorageClass, claim.traits.storage_class))
            problem = self._unbound(claim)
        if not problem:
            return None
        return Refusal(Reason.VOLUME_CLAIM, f"volume claim {mount.key} {problem}", tuple(wake))

    def _unbound(self, claim: VolumeClaim) -> str:
        name = claim.traits.storage_class
        storage_class = self.ledger.all(StorageClass).get(name)
        if claim.volume:
            return f"is not yet bound to the volume that it names, {claim.volume}"
        if storage_class is None:
            lack = f"its storage class {name} does not exist" if name else "it has no storage class"
            return f"is not bound, and {lack}"
        return "" if storage_class.waits else f"is not bound yet (storage class {name})"


def _shrank(old: CSIStorageCapacity | None, new: CSIStorageCapacity) -> bool:
    if old is None or (old.storage_class, old.reach) != (new.storage_class, new.reach):
        return False
    return new.largest <= old.largest and new.total <= old.total

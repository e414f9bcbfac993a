"""Binds the claims that the volume controller and the provisioners would have bound."""

from collections import defaultdict

from msgspec.structs import replace

from gangline.engine import Engine
from gangline.model.volumes import Attachment, StorageClass, Volume, VolumeClaim, VolumePhase

_NEW = (VolumePhase.NONE, VolumePhase.PENDING)


def bind_claims(engine: Engine) -> None:
    ledger = engine.ledger
    volumes, claims = ledger.all(Volume), ledger.all(VolumeClaim)
    for volume in [volume for volume in volumes.values() if volume.phase in _NEW]:
        engine.put(replace(volume, phase=VolumePhase.AVAILABLE), volume.key)
    for claim in [claim for claim in claims.values() if claim.volume and not claim.bound]:
        named = volumes.get(claim.volume)
        if claim.phase is VolumePhase.BOUND or (named and _accepts(named, claim)):
            _bind(engine, claim, named)
    kept = {volume.claim: volume for volume in volumes.values() if volume.claim}
    free: defaultdict[str, dict[str, Volume]] = defaultdict(dict)
    for volume in sorted(volumes.values(), key=lambda v: (len(v.traits.modes), v.size, v.key)):
        if volume.free:
            free[volume.traits.storage_class][volume.key] = volume
    for claim in [claim for claim in claims.values() if not (claim.volume or claim.terminating)]:
        storage_class = ledger.all(StorageClass).get(claim.traits.storage_class)
        own = kept.get(claim.uid) or kept.get(claim.key)
        if own and _accepts(own, claim):
            _bind(engine, claim, own)
        elif not (storage_class and storage_class.waits):
            stock = free[claim.traits.storage_class]
            serving = (v for v in stock.values() if v.size >= claim.size and claim.traits.met_by(v))
            if found := next(serving, None):
                _bind(engine, claim, stock.pop(found.key))
            # A claim from a cluster that is still pending there has had its chance.
            elif storage_class and storage_class.driver and claim.phase is VolumePhase.NONE:
                _bind(engine, claim, _provision(claim, storage_class))


def _accepts(volume: Volume, claim: VolumeClaim) -> bool:
    """Between a volume and a claim of which one names the other, labels do not count."""
    if volume.size < claim.size or volume.traits.block != claim.traits.block:
        return False
    if volume.claim:
        return volume.kept_for(claim)
    return volume.free and replace(claim.traits, selector=()).met_by(volume)


def _provision(claim: VolumeClaim, storage_class: StorageClass) -> Volume:
    name = f"pvc-{claim.uid}"
    attachment = Attachment(storage_class.driver, name)
    reach = storage_class.reach
    return Volume(name, claim.traits, claim.size, VolumePhase.BOUND, reach, attachment=attachment)


def _bind(engine: Engine, claim: VolumeClaim, volume: Volume | None) -> None:
    if volume:
        engine.put(replace(volume, claim=claim.uid, phase=VolumePhase.BOUND), volume.key)
    engine.put(replace(claim, volume=volume.key if volume else claim.volume, bound=True), claim.key)

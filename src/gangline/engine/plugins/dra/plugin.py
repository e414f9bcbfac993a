"""The plugin for pods that name claims, or whose resources a device class answers to."""

from collections.abc import Hashable

from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.dra.check import DeviceCheck
from gangline.engine.plugins.dra.claims import Record
from gangline.engine.plugins.dra.index import DeviceIndex, offers, standing
from gangline.engine.plugins.interface import Check, Checker, PreFilter, Preparer
from gangline.engine.work import Cycle
from gangline.model.devices import (
    Claim,
    ClaimRef,
    DeviceClass,
)
from gangline.model.pods import ClaimGrant, Pod
from gangline.model.privacy import named_for
from gangline.model.reasons import ClusterEvent, Reason, Refusal


class DraPlugin(DeviceIndex, Preparer, PreFilter, Checker):
    """This plugin holds a pod back until its ResourceClaims are usable, and then checks them."""

    def prepare(self, job: Job, work: int) -> bool:
        """This compiles the claims' selectors, of which each pod may bring any number."""
        meter = self.ledger.meter
        end = meter.work + work
        for info in job.waiting() if self.claims.records else ():
            for record in self.records(info):
                self.demand(record)
                if meter.work > end:
                    return False
        return True

    def prefilter(self, info: PodInfo) -> Refusal | Hashable:
        if not info.pod.claims:
            return None
        token: list[Hashable] = []
        for ref in info.pod.claims:
            record = self.claims.records.get(ref.key)
            if refusal := self._unready(info.pod, ref, record):
                return refusal
            assert record
            if heir := self._heir(record, info.job):
                name = named_for(info.pod.namespace, heir.name)
                text = f"the devices of claim {ref.key} are being freed for {name}"
                return Refusal(Reason.CLAIM_NOT_READY, text, (ClusterEvent.PODS,))
            common = self.is_common(record) and standing(record.claim)
            token.append((common, record.eldest is info, self.demand(record), ref.containers))
        return tuple(token)

    def _heir(self, record: Record, job: Job) -> Job | None:
        """This returns another job nominated for this claim's devices, whose pods are going.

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
            if info.booking
            for grant in info.booking.grants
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
            return self._unusable(record, claim)
        return Refusal(Reason.CLAIM_NOT_READY, text)

    def _unusable(self, record: Record, claim: Claim) -> Refusal:
        classes = self.ledger.all(DeviceClass)
        names = [ask.device_class for ask in claim.spec.asks]
        if missing := next((name for name in names if name not in classes), None):
            text = f"claim {claim.key} names device class {missing}, which does not exist"
            return Refusal(Reason.CLASS_MISSING, text, (offers(missing),))
        problem = claim.spec.problem or self._compiled(record, claim).problem
        return Refusal(Reason.INVALID, f"claim {claim.key}: {problem}", tuple(map(offers, names)))

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        pod = info.pod
        if not pod.claims and self.extended.classes.keys().isdisjoint(pod.shape.requests):
            return None
        asks = self.extended.asks(pod)
        self._asked.update(ask.device_class for ask in asks.values())
        for wanted in filter(None, map(self.demand, self.records(info))):
            self._asked.update(wanted.classes)
        for ask in asks.values():
            self.supply(self.extended.demand((ask,)).filters[ask]).prepare(cycle.budget)
        lent = [resource for resource in asks if self.extended.lend(resource).any()]
        # While only device plugins offer its resources, it is placed at their speed.
        return DeviceCheck(self, cycle, info) if pod.claims or lent else None

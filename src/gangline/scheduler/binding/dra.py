"""Writes a gang's claims before any of its Bindings, and gives back those it does not use."""

from collections.abc import Callable, Iterator

from gangline.engine import Booking, Job, PodInfo
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.formats import claim_writes, kinds, node_costs
from gangline.formats.dra import FINALIZER, allocation_json
from gangline.formats.extended_claims import ExtendedClaim
from gangline.model import api
from gangline.model.api import Kind, Lane, Reply, Request
from gangline.model.devices import Allocation, Claim, PoolId, Slice, extended_claim
from gangline.model.pods import ClaimGrant, NodeCostGrant
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.binding.steps import BindBatch, Step
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Wait, backoff

CONDITIONS_SECONDS = 600.0
_CONFLICTS = 8

# Looks at a claim and gives the next write, or why it cannot go on, or None when it is done.
Plan = Callable[[Claim | None], Request | str | None]


class ClaimStep(Step):
    """This step allocates and reserves a pod's ResourceClaims."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._claims = context.ledger.all(Claim)
        self._owners = context.ledger.plugin(DraPlugin).claims.owners
        self._busy: set[str] = set()
        self._sweeping: set[PodInfo] = set()
        self._freeing: set[PodInfo] = set()
        # By pool: the pods whose claim is being written, with its key and their booking then.
        self._securing: dict[PoolId, dict[PodInfo, tuple[str, Booking]]] = {}
        # The pools that we have allocated from, and whether another allocator was reported.
        self._pools: dict[PoolId, bool] = {}
        self._withheld: set[tuple[str, str]] = set()  # each driver and cause is reported once
        context.watchers += (self._look_for_rivals, self._report_withheld)

    def applies(self, info: PodInfo) -> bool:
        return bool(info.booking and info.booking.grants and _grants(info.booking))

    def prepare(self, info: PodInfo, batch: BindBatch) -> Task[Refusal | None]:
        grants = _grants(batch.bookings[info])
        for grant in grants:
            securing = self._secure if grant.uid else self._make_extended
            if problem := (yield from securing(grant, info, batch)):
                return Refusal(Reason.BIND_FAILED, f"claim {grant.key} {problem}")
        if cost := _node_cost(batch.bookings[info]):
            reply = yield from self._insist(node_costs.record(info.pod, cost.claims))
            if not reply.ok:
                return Refusal(Reason.BIND_FAILED, f"the cost of its devices {_refused(reply)}")
            self.context.store.observe(kinds.POD, reply.body)
        for grant in grants:
            if problem := (yield from self._await_conditions(grant, info, batch)):
                return Refusal(Reason.BIND_FAILED, f"claim {grant.key} {problem}")
        return None

    def leave(self, info: PodInfo, batch: BindBatch, bound: bool) -> Task[None]:
        if not bound:
            for grant in _grants(batch.bookings[info]):
                yield from self._give_back(grant.key, info, sweeping=False)
            if _node_cost(batch.bookings[info]) and not info.pod.node:
                yield from self._insist(node_costs.record(info.pod, ()))

    def lead(self) -> None:
        self.context.watchers.append(self._free_if_finished)
        for key in self._claims:
            self._free_if_finished(kinds.RESOURCE_CLAIM, key)

    def refused(self, job: Job) -> None:
        """A waiting pod holds no devices. A crash or a failed write may have left it some."""
        if self._claims:
            for info in job.waiting():
                if info not in self._sweeping and any(self._idle_claims(info)):
                    self._sweeping.add(info)
                    self.context.tasks.start(self._sweep(info), Lane.BIND)

    # Taking

    def _secure(self, grant: ClaimGrant, info: PodInfo, batch: BindBatch) -> Task[str]:
        pools = _pools(grant.allocation)

        def plan(claim: Claim | None) -> Request | str | None:
            if claim is None or claim.uid != grant.uid or claim.deleting:
                return "was deleted"
            if claim.allocation is None and not grant.fresh:
                return "lost its devices"
            if claim.allocation and not claim.allocation.matches(grant.allocation):
                return "was given other devices meanwhile"
            if clash := self._clash(claim, grant.allocation):
                return clash
            if batch.abandoned or (claim.allocation and info.pod.uid in claim.consumers):
                return None
            if claim.allocation is None and FINALIZER not in claim.finalizers:
                return claim_writes.protect(claim)
            # One write serves every member that shares the claim.
            record = self.context.ledger.plugin(DraPlugin).claims.records[claim.key]
            pods = {e.pod.uid: e.pod.name for e in record.holders if e in batch.bookings}
            if claim.allocation:
                return claim_writes.reserve(claim, pods)
            for pool in pools:
                self._pools.setdefault(pool, False)
            body = allocation_json(claim, grant.allocation, self.context.tasks.now)
            return claim_writes.allocate(claim, body, pods)

        def while_booked(claim: Claim | None) -> Request | str | None:
            return plan(claim) if info.booking is batch.bookings[info] else None

        for pool in pools:
            self._securing.setdefault(pool, {})[info] = grant.key, batch.bookings[info]
        try:
            return (yield from self._converge(grant.key, while_booked))
        finally:
            for pool in pools:
                del self._securing[pool][info]
                if not self._securing[pool]:
                    del self._securing[pool]

    def _clash(self, claim: Claim, allocation: Allocation) -> str:
        for device in allocation.whole:
            if self._owners.get(device, 0) > (claim.allocation is not None):
                return f"cannot have {'/'.join(device)}, which another claim holds"
        if claim.allocation:
            return ""
        # A deleted pod's devices are free in the ledger, though their allocation may yet land.
        for pool in _pools(allocation):
            for info, (key, booking) in self._securing[pool].items():
                if info.booking is not booking and key != claim.key:
                    return f"must wait for an unanswered write to claim {key}, whose pod has gone"
        return ""

    def _make_extended(self, grant: ClaimGrant, info: PodInfo, batch: BindBatch) -> Task[str]:
        pod, store = info.pod, self.context.store
        if problem := (yield from self._remove_extended(grant.key, info)):
            return problem
        reply = yield from self._insist(api.get(kinds.POD.path(pod.namespace, pod.name)))
        if not reply.ok:
            return _refused(reply)
        extended = ExtendedClaim(grant.key, reply.body, grant.spec, grant.allocation)
        reply = yield from self._insist(extended.create())
        if reply.status == 409:  # an earlier try landed
            reply = yield from self._insist(api.get(kinds.RESOURCE_CLAIM.path_of(grant.key)))
        if not reply.ok:
            return _refused(reply)
        store.observe(kinds.RESOURCE_CLAIM, reply.body)
        claim = self._claims.get(grant.key)
        if claim is None or claim.owner != pod.uid or claim.spec != extended.spec:
            return "is not the one that this pod needs"
        made = ClaimGrant(claim.key, claim.uid, claim.spec, extended.allocation)
        if problem := (yield from self._secure(made, info, batch)):
            return problem
        reply = yield from self._insist(extended.announce())
        if not reply.ok:
            return _refused(reply)
        store.observe(kinds.POD, reply.body)
        return ""

    def _await_conditions(self, grant: ClaimGrant, info: PodInfo, batch: BindBatch) -> Task[str]:
        tasks, began = self.context.tasks, self.context.tasks.now
        topics = (kinds.RESOURCE_CLAIM, grant.key), (kinds.POD, info.pod.key), batch
        while not batch.abandoned and info.booking is batch.bookings[info]:
            claim = self._claims.get(grant.key)
            if not (claim and claim.allocation and claim.allocation.matches(grant.allocation)):
                return "lost its devices"
            if claim.failures:
                return f"has devices that report {', '.join(claim.failures)}"
            if not claim.awaited:
                break
            deadline = (claim.allocated_at or began) + CONDITIONS_SECONDS
            if tasks.now >= deadline:
                return f"waited {CONDITIONS_SECONDS:g} s for {', '.join(claim.awaited)}"
            yield Wait(deadline, topics)
        return ""

    # Giving back

    def _idle_claims(self, info: PodInfo) -> Iterator[str]:
        pod = info.pod
        if info.booking or pod.gates:
            return
        for ref in pod.claims:
            claim = self._claims.get(ref.key)
            if claim and claim.allocation and _release(claim, pod.uid, _is_tried(info)):
                yield ref.key
        if (key := extended_claim(pod.key, pod.uid)) in self._claims:
            yield key

    def _sweep(self, info: PodInfo) -> Task[None]:
        try:
            for key in list(self._idle_claims(info)):
                yield from self._give_back(key, info, sweeping=True)
        finally:
            self._sweeping.discard(info)

    def _give_back(self, key: str, info: PodInfo, sweeping: bool) -> Task[None]:
        def plan(claim: Claim | None) -> Request | None:
            if claim is None or info.pod.node or (sweeping and info.booking):
                return None
            if key == extended_claim(info.pod.key, info.pod.uid):
                return _removal(claim, info)
            return _release(claim, info.pod.uid, sweeping and _is_tried(info))

        if problem := (yield from self._converge(key, plan)):
            self.context.log.warning("cannot free a claim", claim=key, error=problem)

    def _free_if_finished(self, kind: Kind, key: str) -> None:
        """Kubernetes 1.34 frees a claim for extended resources only once its pod is deleted."""
        info = None
        if kind is kinds.POD and self._claims:
            info = self.context.pod(key)
        elif kind is kinds.RESOURCE_CLAIM and (claim := self._claims.get(key)):
            info = self.context.ledger.pods.get(claim.owner)
        if info and info.pod.finished and info not in self._freeing:
            claim = self._claims.get(extended_claim(info.pod.key, info.pod.uid))
            if claim and _removal(claim, info):
                self._freeing.add(info)
                self.context.tasks.start(self._free(claim.key, info), Lane.BIND)

    def _free(self, key: str, info: PodInfo) -> Task[None]:
        try:
            if problem := (yield from self._remove_extended(key, info)):
                self.context.log.warning("cannot free a claim", claim=key, error=problem)
        finally:
            self._freeing.discard(info)

    def _remove_extended(self, key: str, info: PodInfo) -> Task[str]:
        return self._converge(key, lambda claim: _removal(claim, info) if claim else None)

    # Writing

    def _converge(self, key: str, plan: Plan) -> Task[str]:
        """Follow a plan to its end, while no other task writes this claim. Returns any problem.

        No write of the plan can land after that.
        """
        while key in self._busy:
            yield Wait(topics=(("claim written", key),))
        self._busy.add(key)
        try:
            conflicts = 0
            while isinstance(step := plan(claim := self._claims.get(key)), Request):
                assert claim
                reply = yield from self._write(claim, step)
                conflicts += reply.status == 409
                deleted = reply.ok and step.method == "DELETE"
                if deleted or (reply.status == 409 and conflicts <= _CONFLICTS):
                    reply = yield from self._insist(api.get(kinds.RESOURCE_CLAIM.path_of(key)))
                if reply.status == 404:
                    self.context.store.forget(kinds.RESOURCE_CLAIM, key, claim.uid)
                elif not reply.ok:
                    return _refused(reply)
                else:
                    self.context.store.observe(kinds.RESOURCE_CLAIM, reply.body)
                if self._claims.get(key) is claim:
                    return "did not take a change that was written to it"
            return step or ""
        finally:
            self._busy.discard(key)
            self.context.tasks.signal(("claim written", key))

    def _write(self, claim: Claim, request: Request) -> Task[Reply]:
        """Returns only when no try can land any more, and the ledger has any that did.

        A refusal may come before the server looks at the claim, so it settles no earlier try.
        Those are harmless once the claim has moved past the version that they carry.
        """
        tasks, pauses = self.context.tasks, backoff(0.1, 5.0)
        reply, in_doubt_until = yield from self._send(request)
        if reply.ok or not in_doubt_until:
            return reply
        while self._claims.get(claim.key) is claim:
            yield Wait(tasks.now + next(pauses), ((kinds.RESOURCE_CLAIM, claim.key),))
            over = tasks.now >= in_doubt_until
            read = yield from self.context.store.reread(kinds.RESOURCE_CLAIM, claim.key)
            if over and read.ok and self._claims.get(claim.key) is claim:
                return reply
        return Reply(409, b"the claim has changed")  # as another try would be told

    def _insist(self, request: Request) -> Task[Reply]:
        reply, _ = yield from self._send(request)
        return reply

    def _send(self, request: Request) -> Task[tuple[Reply, float]]:
        """The first firm answer, and until when an earlier try may land, or 0."""
        tasks, pauses, in_doubt_until = self.context.tasks, backoff(0.1, 5.0), 0.0
        request = self.context.store.routed(kinds.RESOURCE_CLAIM, request)
        while (reply := (yield request)).transient:
            if api.may_yet_land(request, reply):
                in_doubt_until = tasks.now + api.WRITE_TIMEOUT
            yield tasks.sleep(max(next(pauses), reply.retry_after))
        return reply, in_doubt_until

    def _report_withheld(self, kind: Kind, key: str) -> None:
        found = self.context.ledger.all(Slice).get(key) if kind is kinds.RESOURCE_SLICE else None
        if found and (why := found.withheld) and (found.pool[0], why) not in self._withheld:
            self._withheld.add((found.pool[0], why))
            self.context.log.warning("devices are not offered", slice=key, why=why)

    def _look_for_rivals(self, kind: Kind, key: str) -> None:
        """The API server lets two claims hold one device, so a pool needs a single allocator."""
        claim = self._claims.get(key) if kind is kinds.RESOURCE_CLAIM and self._pools else None
        if claim is None or claim.allocation is None:
            return
        infos = [self.context.ledger.pods.get(uid) for uid in claim.consumers]
        foreign = bool(infos) and all(e and not (e.pod.ours or e.pod.started) for e in infos)
        for device in claim.allocation.whole:
            if self._pools.get(device[:2]) is False and (foreign or self._owners[device] > 1):
                self._pools[device[:2]] = True
                pool = "/".join(device[:2])
                text = f"Another scheduler allocates from pool {pool}, so a device can go out twice"
                self.context.log.warning("a pool has two allocators", pool=pool, claim=key)
                self.context.event(kind, key, claim.uid, "SecondAllocator", text, warning=True)


def _grants(booking: Booking) -> list[ClaimGrant]:
    return [grant for grant in booking.grants if isinstance(grant, ClaimGrant)]


def _node_cost(booking: Booking) -> NodeCostGrant | None:
    return next((grant for grant in booking.grants if isinstance(grant, NodeCostGrant)), None)


def _pools(allocation: Allocation) -> list[PoolId]:
    return sorted({result.device[:2] for result in allocation.results})


def _is_tried(info: PodInfo) -> bool:
    """Whether it waits with its claims as they are, and not for the end of a back-off."""
    return info.refusal is None or info.refusal.reason is not Reason.BIND_FAILED


def _release(claim: Claim, uid: str, unreserved_too: bool) -> Request | None:
    """As with the claim controller, only what a scheduler allocated is ever deallocated."""
    last = claim.consumers == (uid,) or (unreserved_too and not claim.consumers)
    if last and claim.allocation and FINALIZER in claim.finalizers:
        return claim_writes.deallocate(claim)
    return claim_writes.unreserve(claim, uid) if uid in claim.consumers else None


def _removal(claim: Claim, info: PodInfo) -> Request | None:
    if claim.owner != info.pod.uid:
        return None
    if FINALIZER in claim.finalizers:
        return claim_writes.protect(claim, on=False)
    path = kinds.RESOURCE_CLAIM.path_of(claim.key)
    return None if claim.deleting else api.delete(path, claim.uid)


def _refused(reply: Reply) -> str:
    return f"could not be written ({reply.status}): {reply.message}"

"""Gets a pod's waiting claims bound to the volumes that were chosen with its node.

The volume controller and the provisioners do the binding. As kube-scheduler does, we offer a free
volume to its claim, or name on the claim the node to provision for, and then wait.
"""

from itertools import islice

from msgspec import Struct

from gangline.engine import PodInfo
from gangline.formats import kinds, volumes
from gangline.model import api
from gangline.model.api import Json, Kind, Reply
from gangline.model.nodes import Node
from gangline.model.pods import Grant, VolumeGrant
from gangline.model.reasons import Reason, Refusal
from gangline.model.volumes import Volume, VolumeClaim, VolumePhase
from gangline.scheduler.binding.steps import BindBatch, Step
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Wait, backoff

_TIMEOUT_SECONDS = 600
_UNDO_TRIES = 5


class _Work(Struct):
    """One claim's binding, which all the pods that share it wait for."""

    pods: set[PodInfo] = set()
    sending: bool = False
    sent: bool = False  # a write of ours may have landed
    seen: bool = False  # the request was on the object, so its absence is an answer


class VolumeStep(Step):
    """This step has a pod's PersistentVolumeClaims bound before the pod is."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._claims, self._volumes = context.ledger.all(VolumeClaim), context.ledger.all(Volume)
        self._work: dict[VolumeGrant, _Work] = {}

    def applies(self, info: PodInfo) -> bool:
        return bool(info.pod.mounts and info.booking and _own(info.booking.grants))

    def prepare(self, info: PodInfo, batch: BindBatch) -> Task[Refusal | None]:
        tasks, node = self.context.tasks, self.context.ledger.node_of(info)
        grants = _own(batch.bookings[info].grants)
        for grant in grants:
            self._work.setdefault(grant, _Work()).pods.add(info)
        deadline, pauses = tasks.now + _TIMEOUT_SECONDS, backoff(0.1, 5.0)
        while info.booking is batch.bookings[info] and not batch.abandoned:
            present = self.context.ledger.all(Node).get(node)
            if present is None or info.pod.terminating:
                break
            if problem := next(filter(None, (self._problem(g, present) for g in grants)), ""):
                return Refusal(Reason.BIND_FAILED, problem)
            waiting = [grant for grant in grants if not self._ready(grant)]
            if not waiting:
                break
            if tasks.now >= deadline:
                text = f"volume claim {waiting[0].claim} was not bound in {_TIMEOUT_SECONDS} s"
                return Refusal(Reason.BIND_FAILED, text)
            if due := next((grant for grant in waiting if self._due(grant)), None):
                reply = yield from self._ask(due)
                if reply.transient:
                    yield Wait(tasks.now + max(next(pauses), reply.retry_after), (batch,))
                elif not reply.ok and reply.status != 409:
                    text = f"binding volume claim {due.claim} was refused ({reply.status})"
                    return Refusal(Reason.BIND_FAILED, f"{text}: {reply.message}")
                continue
            topics = [batch, (kinds.POD, info.pod.key), (kinds.NODE, node), *waiting]
            for grant in waiting:
                volume = self._claims[grant.claim].volume or grant.volume
                topics += ((kinds.VOLUME_CLAIM, grant.claim), (kinds.VOLUME, volume))
            yield Wait(deadline, tuple(topics))
        return None

    def leave(self, info: PodInfo, batch: BindBatch, bound: bool) -> Task[None]:
        for grant in _own(batch.bookings[info].grants):
            if work := self._work.get(grant):
                work.pods.discard(info)
                if not work.pods:
                    del self._work[grant]
                    if work.sent and not bound:
                        yield from self._undo(grant)

    def _ready(self, grant: VolumeGrant) -> bool:
        claim = self._claims[grant.claim]
        return claim.bound and claim.volume in self._volumes

    def _problem(self, grant: VolumeGrant, node: Node) -> str:
        claim, name = self._claims.get(grant.claim), f"volume claim {grant.claim}"
        if claim is None or claim.uid != grant.uid or claim.terminating:
            return f"{name} was deleted"
        if claim.volume:
            volume = self._volumes.get(claim.volume)
            reach = volume.reach if volume else None
            if reach is None or any(term.matches(node.key, node.labels) for term in reach):
                return ""
            return f"{name} got volume {claim.volume}, which node {node.key} cannot reach"
        work = self._work[grant]
        if self._asked(grant):
            work.seen = True
        elif grant.volume:
            volume = self._volumes.get(grant.volume)
            if work.seen or volume is None or not volume.free:
                return f"volume {grant.volume} is no longer free for {name}"
        elif claim.selected_node:
            return f"{name} is being provisioned for another node, {claim.selected_node}"
        elif work.seen:
            return f"storage class {grant.storage_class} could not provision {name} on {grant.node}"
        return ""

    def _asked(self, grant: VolumeGrant) -> bool:
        claim, volume = self._claims.get(grant.claim), self._volumes.get(grant.volume)
        if grant.volume:
            return volume is not None and volume.claim in (grant.uid, grant.claim)
        return claim is not None and (claim.uid, claim.selected_node) == (grant.uid, grant.node)

    def _due(self, grant: VolumeGrant) -> bool:
        work = self._work[grant]
        return not (work.seen or work.sending or self._claims[grant.claim].volume)

    def _ask(self, grant: VolumeGrant) -> Task[Reply]:
        work, claim = self._work[grant], self._claims[grant.claim]
        work.sending = work.sent = True
        body = volumes.keep_for(claim) if grant.volume else volumes.select_node(grant.node)
        reply = yield from self._patch(*_target(grant), body)
        work.sending, work.seen = False, work.seen or reply.ok
        self.context.tasks.signal(grant)
        return reply

    def _undo(self, grant: VolumeGrant) -> Task[None]:
        """Take the request back, unless it has been acted on: a bound claim stays bound."""
        body = volumes.keep_for(None) if grant.volume else volumes.select_node(None)
        for pause in islice(backoff(0.1, 5.0), _UNDO_TRIES):
            claim, volume = self._claims.get(grant.claim), self._volumes.get(grant.volume)
            acted = (claim and claim.volume) or (volume and volume.phase is VolumePhase.BOUND)
            if acted or not self._asked(grant) or grant in self._work:
                return
            reply = yield from self._patch(*_target(grant), body)
            if reply.transient:
                yield self.context.tasks.sleep(pause)
        if self._asked(grant):
            self.context.log.warning("cannot take back a volume request", claim=grant.claim)

    def _patch(self, kind: Kind, key: str, body: Json) -> Task[Reply]:
        """Change the very version that we looked at, and learn what the object is now."""
        store = self.context.store
        cached = store.cached(kind, key)
        assert cached
        meta = body["metadata"] | {"resourceVersion": str(cached.version)}
        reply: Reply = yield api.patch(kind.path_of(key), body | {"metadata": meta})
        if reply.ok:
            store.observe(kind, reply.body)
            return reply
        current = yield from store.reread(kind, key)
        return current if reply.status == 409 and not current.ok else reply


def _own(grants: tuple[Grant, ...]) -> list[VolumeGrant]:
    return [grant for grant in grants if isinstance(grant, VolumeGrant)]


def _target(grant: VolumeGrant) -> tuple[Kind, str]:
    return (kinds.VOLUME, grant.volume) if grant.volume else (kinds.VOLUME_CLAIM, grant.claim)

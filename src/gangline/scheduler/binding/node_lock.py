"""Takes and releases the locks on nodes. Every change is a compare-and-swap."""

from collections import deque

from msgspec import Struct

from gangline.engine import PodInfo, State
from gangline.formats import kinds, wire
from gangline.formats.hami import locks
from gangline.formats.hami.protocol import LOCKS, Lock
from gangline.model import api
from gangline.model.api import Reply
from gangline.model.pods import Phase
from gangline.model.privacy import named_for
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Wait, backoff

# A pod of ours that has been unbound for this long under its lock was left by a crash.
_ABANDONED_SECONDS = 30.0
_COMPLAIN_SECONDS = 15.0
_RELEASE_TRIES = 8


class _Claim(Struct, eq=False):
    """One pod's bid for one lock."""

    lock: Lock
    node: str
    info: PodInfo
    # Every value that we have tried to write: one that got no answer may have landed.
    values: set[str] = set()


class NodeLocks:
    """Pods take a node's lock in turn, as its device plugin serves one pod at a time."""

    def __init__(self, context: Context) -> None:
        self._context, self._tasks = context, context.tasks
        self._claims: dict[PodInfo, _Claim] = {}
        self._lines: dict[tuple[str, Lock], deque[_Claim]] = {}
        # Some locks name no pod, so remember whom each of ours is for: its value, key and UID.
        self._taken: dict[tuple[str, Lock], tuple[str, str, str]] = {}
        context.watchers.append(self._changed)

    def take(self, lock: Lock, node: str, info: PodInfo) -> Task[Refusal | None]:
        """Returns None once the pod has the lock, or no longer wants it."""
        claim = self._claims[info] = _Claim(lock, node, info)
        line = self._lines.setdefault((node, lock), deque())
        line.append(claim)
        try:
            if line[0] is not claim:
                yield Wait(topics=(claim,))
            return (yield from self._acquire(claim))
        finally:
            line.remove(claim)
            if line:
                self._tasks.signal(line[0])
            else:
                del self._lines[node, lock]

    def finish(self, info: PodInfo, release: bool) -> Task[None]:
        claim = self._claims.pop(info, None)
        if not (release and claim and claim.values):
            return
        # If this fails, whoever comes next finds that the lock's pod has no use for it.
        for _, pause in zip(range(_RELEASE_TRIES), backoff(0.05, 2.0), strict=False):
            reply, version, value = yield from self._read(claim)
            if reply.ok and value in claim.values:
                reply = yield locks.swap(claim.lock, claim.node, version, None)
            if not (reply.transient or reply.status == 409):
                return
            yield self._tasks.sleep(pause)

    def _acquire(self, claim: _Claim) -> Task[Refusal | None]:
        pod, pauses = claim.info.pod, backoff(0.02, 2.0)
        trusts_watch = True  # until a swap fails
        while self._wanted(claim):
            watched = self._watched(claim) if trusts_watch else None
            reply, version, value = watched or (yield from self._read(claim))
            if value not in (None, *claim.values) and (
                yield from self._outwait(claim, value or "")
            ):
                continue
            if reply.ok and value not in claim.values:
                value = locks.lock_value(claim.lock, pod.namespace, pod.name, self._tasks.now)
                doubtful = value in claim.values
                claim.values.add(value)
                reply = yield locks.swap(claim.lock, claim.node, version, value)
                if reply.ok:
                    self._context.store.observe(kinds.NODE, reply.body)
                elif not (reply.transient or doubtful):
                    # A rival's lock that names no pod can have the very same value.
                    claim.values.remove(value)
            if reply.ok and value:
                self._taken[claim.node, claim.lock] = value, pod.key, pod.uid
                return None
            if not (reply.transient or reply.status == 409):
                text = f"locking {claim.node} was refused ({reply.status}): {reply.message}"
                return Refusal(Reason.BIND_FAILED, text)
            trusts_watch = False
            yield self._tasks.sleep(max(next(pauses), reply.retry_after))
        return None

    def _watched(self, claim: _Claim) -> tuple[Reply, str, str | None] | None:
        """This is `_read` with no request. If it is outdated, the swap fails."""
        nodes = self._context.store.caches[kinds.NODE]
        cached = nodes.cached.get(claim.node)
        if not (cached and cached.version) or claim.node in nodes.set_aside:
            return None
        return Reply(200), str(cached.version), self._observed(claim.node, claim.lock)

    def _read(self, claim: _Claim) -> Task[tuple[Reply, str, str | None]]:
        """The reply, and from it the node's version and its lock."""
        reply = yield from self._context.store.reread(kinds.NODE, claim.node)
        if not reply.ok:
            return reply, "", None
        meta = wire.identify(reply.body)
        return reply, meta.resource_version, meta.annotations.get(claim.lock.key)

    def _outwait(self, claim: _Claim, value: str) -> Task[bool]:
        """Waits while someone's lock stands. False means that it is dead, and may be replaced."""
        holder, began = locks.read_lock(value), self._tasks.now
        if holder.since is None:
            return False  # it cannot lead a device plugin to any pod
        since, complain_at = min(holder.since, began), began + _COMPLAIN_SECONDS
        key, uid = f"{holder.namespace}/{holder.name}" if holder.name else "", ""
        taken = self._taken.get((claim.node, claim.lock))
        if taken and taken[0] == value:
            _, key, uid = taken
        while self._wanted(claim) and self._observed(claim.node, claim.lock) == value:
            ends = since + self._lifetime(claim, key, uid)
            if self._tasks.now >= ends and key:
                # The watch of pods may trail that of nodes, so an end must be confirmed.
                if not (yield from self._reread(key)):
                    ends = since + claim.lock.expiry_seconds
                else:
                    ends = since + self._lifetime(claim, key, uid)
            if self._tasks.now >= ends:
                return False
            if self._tasks.now >= complain_at:
                complain_at = float("inf")
                whose = named_for(claim.info.pod.namespace, key, "pod") if key else "another pod"
                text = f"Waiting for {claim.node}'s device plugin to release the lock of {whose}"
                self._context.pod_event(claim.info, "WaitingForNodeLock", text, warning=True)
            if self._observed(claim.node, claim.lock) == value:
                pods = ((kinds.POD, name) for name in (key, claim.info.pod.key))
                yield Wait(min(ends, complain_at), ((kinds.NODE, claim.node), *pods))
        return True

    def _lifetime(self, claim: _Claim, key: str, uid: str) -> float:
        """For how many seconds a lock that was taken for this pod is respected."""
        if not key:
            return claim.lock.expiry_seconds
        info = self._context.pod(key)
        if info is None or info is claim.info or uid not in ("", info.pod.uid):
            return 0.0
        pod = info.pod
        if pod.phase is not Phase.PENDING or pod.node not in ("", claim.node):
            return 0.0
        rival = self._claims.get(info)
        binding = rival is not None and rival not in self._lines[claim.node, claim.lock]
        if pod.ours and not (pod.node or binding):
            return _ABANDONED_SECONDS
        return claim.lock.expiry_seconds

    def _reread(self, key: str) -> Task[bool]:
        """Returns whether the ledger now has the pod as the API server does."""
        reply = yield from self._context.store.reread(kinds.POD, key)
        return reply.ok or reply.status == 404

    def _wanted(self, claim: _Claim) -> bool:
        booking = claim.info.booking
        if booking is None or booking.state is not State.ASSUMED or claim.info.pod.terminating:
            return False
        return self._context.ledger.nodes.at[booking.row] is not None

    def _observed(self, node: str, lock: Lock) -> str | None:
        cached = self._context.store.cached(kinds.NODE, node)
        value: str | None = cached.observed.get(lock.key) if cached and cached.observed else None
        return value

    def _changed(self, kind: api.Kind, key: str) -> None:
        if self._taken and kind is kinds.NODE:
            for lock in LOCKS:
                taken = self._taken.get((key, lock))
                if taken and taken[0] != self._observed(key, lock):
                    del self._taken[key, lock]

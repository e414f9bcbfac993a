"""Leader election on a Lease. No machine's clock is ever compared with another's."""

import asyncio
import socket
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

import structlog
from msgspec import Raw

from gangline.formats import kinds, wire
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import WRITE_TIMEOUT, Change, Json, Kind, Reply, Request

log = structlog.get_logger()

_JSON_PATCH = "application/json-patch+json"


class _Spec(wire.Wire):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0


class _Record(wire.Wire):
    metadata: wire.Meta = wire.Meta()
    spec: _Spec = _Spec()


class Lease:
    """Call `acquire`, then run `keep`; cancel that and `release` once every write is answered.

    It belongs to one event loop, but any thread may read `held`.
    """

    def __init__(
        self,
        client: Client,
        namespace: str,
        name: str,
        *,
        duration: int = 15,
        renew_every: float = 2.0,
        give_up_after: float = 10.0,
    ) -> None:
        self.identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}"
        self._client = client
        self._namespace, self._name = namespace, name
        self._path = kinds.LEASE.path(namespace, name)
        self._duration = duration
        self._renew_every = renew_every
        self._give_up_after = give_up_after
        self._reflector = Reflector(
            client,
            kinds.LEASE,
            self._observe,
            namespace=namespace,
            field_selector=f"metadata.name={name}",
        )
        self._record = _Record()
        self._exists = False
        self._changed = asyncio.Event()
        # Moments on our monotonic clock: when we stop writing, when the other holder's term
        # runs out, and when the last of its writes can land.
        self._held_until = self._free_at = self._settled_at = 0.0

    @property
    def held(self) -> bool:
        return monotonic() < self._held_until

    @property
    def seconds_left(self) -> float:
        """How long we may still write, if no renewal succeeds."""
        return max(0.0, self._held_until - monotonic())

    @property
    def holder(self) -> str:
        """Who held the Lease when `acquire` last saw it."""
        return self._record.spec.holder_identity

    async def acquire(self) -> float:
        """Wait to lead. Returns the seconds for which the last leader's writes may yet land."""
        watching = asyncio.create_task(self._reflector.run())
        try:
            await self._reflector.catch_up()
            while not self.held:
                self._changed.clear()
                if (wait := self._free_at - monotonic()) > 0:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), wait)
                else:
                    await self._contend()
        finally:
            watching.cancel()
        log.info("leading", lease=f"{self._namespace}/{self._name}", identity=self.identity)
        return max(0.0, self._settled_at - monotonic())

    async def keep(self) -> None:
        """Renew the Lease. Returns when it is lost."""
        problem, sent = "this process was stalled", monotonic()
        while self.held:
            # Counted from the last send, so that a renewal that timed out is repeated at once.
            await asyncio.sleep(min(sent + self._renew_every, self._held_until) - monotonic())
            sent = monotonic()
            if not self.held:
                break
            reply = await self._send(self._if_ours(renewTime=_now()), self._held_until - sent)
            if not reply.ok:
                problem = reply.message
                log.warning("cannot renew the lease", status=reply.status, error=problem)
            if reply.status in (404, 422):
                problem, self._held_until = "it was deleted or taken", 0.0
            elif reply.ok and self.held:
                self._held_until = sent + self._give_up_after
        log.error("lost the lease", reason=problem)

    async def release(self) -> None:
        """Hand over at once. The next leader takes this to mean that no write is in flight."""
        held, self._held_until = self.held, 0.0
        # Otherwise let it expire, which makes the next leader wait.
        if held and monotonic() >= self._settled_at:
            reply = await self._send(self._if_ours(holderIdentity=""), self._renew_every)
            if not reply.ok:
                log.warning("cannot release the lease", status=reply.status, error=reply.message)

    def _observe(self, kind: Kind, change: Change, body: Raw) -> None:
        # A deletion shortens no term: the holder goes on until it next fails to renew.
        self._exists = change is Change.PUT or (change is Change.LIST_FINISHED and self._exists)
        if change is not Change.PUT:
            return
        before, self._record = self._record, wire.decode(body, _Record)
        if self._record.metadata.resource_version == before.metadata.resource_version:
            return
        self._changed.set()
        if not self.holder:
            self._free_at = self._settled_at = 0.0
        elif self.holder != self.identity:
            now = monotonic()
            self._free_at = now + (self._record.spec.lease_duration_seconds or self._duration)
            self._settled_at = now + self._give_up_after + WRITE_TIMEOUT
            if self.holder != before.spec.holder_identity:
                log.info("standing by", leader=self.holder)

    async def _contend(self) -> None:
        sent = monotonic()
        reply = await self._send(self._claim(), self._give_up_after)
        if reply.ok:
            self._held_until = sent + self._give_up_after
            return
        if reply.status != 409:
            log.warning("cannot take the lease", status=reply.status, error=reply.message)
            await asyncio.sleep(self._renew_every)
        await self._reflector.catch_up()

    def _claim(self) -> Request:
        """A write that fails if anyone has touched the Lease since we saw it."""
        spec = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self._duration,
            "leaseTransitions": self._record.spec.lease_transitions + self._exists,
            **dict.fromkeys(("acquireTime", "renewTime"), _now()),
        }
        if self._exists:
            unchanged = {"resourceVersion": self._record.metadata.resource_version}
            return api.patch(self._path, {"metadata": unchanged, "spec": spec})
        body = {"metadata": {"name": self._name}, "spec": spec}
        return api.post(kinds.LEASE.path(self._namespace), body)

    def _if_ours(self, **fields: str) -> Request:
        """Tests the holder, not the version, which a renewal that lost its reply has changed."""
        steps: list[Json] = [{"op": "test", "path": "/spec/holderIdentity", "value": self.identity}]
        steps += [{"op": "add", "path": f"/spec/{k}", "value": v} for k, v in fields.items()]
        return api.patch(self._path, steps, _JSON_PATCH)

    async def _send(self, request: Request, seconds: float) -> Reply:
        # A dead connection must leave time to try again. The client then opens a new one.
        return await self._client.send(request, seconds=min(seconds, self._give_up_after / 2))


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

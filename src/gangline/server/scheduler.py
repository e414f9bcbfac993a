"""Drives the pure core against an API server."""

import asyncio
import math
import time
from typing import Any

import structlog
from msgspec import Raw

from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model.api import WRITE_TIMEOUT, Change, Kind, Lane, may_yet_land
from gangline.model.policy import Policy
from gangline.model.workloads import Workload
from gangline.scheduler.core import Core
from gangline.scheduler.tasks import Call
from gangline.server.metrics.gangline import Metrics
from gangline.server.supervisor import Supervisor

log = structlog.get_logger()

_SLICE_SECONDS = 0.005  # of deciding, before replies and watches get a turn
# Slices double up to this while each leaves binds or evictions to send, and more to decide. Their
# echoes end a batch, and both we and the API server do a run of alike work in less time.
_BURST_SLICE_SECONDS = 0.04
_BATCH_SECONDS = 0.01  # for which replies and echoes are gathered, if no bind waits for them
_PLENTY = 100  # queued writes, which outlast that time
_FINISH_SECONDS = 5.0  # for the binds of gangs that have begun, when told to stop


class DeposedError(Exception):
    """The Lease was lost, or this loop was stuck for too long. The supervisor has logged why."""


class Scheduler:
    """Runs the scheduling loop, which alone touches the core and its ledger."""

    def __init__(self, core: Core, client: Client, supervisor: Supervisor) -> None:
        self.core = core
        self.metrics = Metrics(core, lambda: self.leading)
        self.leading = False
        self.worked = asyncio.Event()  # set after each round of decisions, for its reader to clear
        self.loop = asyncio.get_running_loop()
        self._client, self._supervisor = client, supervisor
        self.reflectors = [self._reflector(kind) for kind in core.kinds]
        self._unloaded = frozenset(core.missing())
        self._senders: set[asyncio.Task[None]] = set()
        self._broken: asyncio.Future[None] = self.loop.create_future()
        self._soon = False
        self._slice = _SLICE_SECONDS
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._stopping = False
        self._in_doubt_until = 0.0
        # Wall time that never steps back, or every back-off and timeout would jump with it.
        self._epoch = time.time() - time.monotonic()

    def _reflector(self, kind: Kind) -> Reflector:
        """Most kinds of workload are absent from any one cluster, and are seldom asked for."""
        cache, labels = self.core.store.caches.get(kind), self.core.selector(kind)
        patience = 5 if cache and cache.source.model is Workload else 1
        return Reflector(
            self._client, kind, self._receive, label_selector=labels, patience=patience
        )

    def missing(self) -> list[str]:
        """What keeps it from being ready. Any thread may ask."""
        return [
            f"{reflector.kind}{': ' if reflector.trouble else ''}{reflector.trouble}"
            for reflector in self.reflectors
            if reflector.kind in self._unloaded
        ]

    async def run(self, stop: asyncio.Event, sync_timeout: float) -> None:
        """Until told to stop. Raises DeposedError, or whatever the core could not contain."""
        loading = self._catch_up()  # asked first, so that the first lists answer it
        jobs = [asyncio.create_task(reflector.run()) for reflector in self.reflectors]
        jobs.append(asyncio.create_task(self._lead(loading, sync_timeout)))
        jobs.append(asyncio.create_task(self._until_deposed()))
        jobs.append(asyncio.create_task(self.metrics.watch_for_stalls()))
        jobs.append(asyncio.create_task(self._stand_by()))
        stopped = asyncio.create_task(stop.wait())
        try:
            ends: list[asyncio.Future[Any]] = [*jobs, stopped, self._broken]
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for job in done:
                job.result()
            await self._finish()
        finally:
            self.leading = False
            for task in (*jobs, stopped, *self._senders):
                task.cancel()
        if self._supervisor.failure:
            raise DeposedError
        if not self._senders and time.monotonic() >= self._in_doubt_until:
            await self._supervisor.release()

    async def _stand_by(self) -> None:
        while not self.leading:
            self.core.engine.stand_by(self._now())
            await asyncio.sleep(1)
        await asyncio.Future()

    async def _until_deposed(self) -> None:
        await self._supervisor.watch()
        raise DeposedError

    async def _lead(self, loading: asyncio.Future[Any], sync_timeout: float) -> None:
        while not (await asyncio.wait([loading], timeout=sync_timeout or None))[0]:
            log.warning("still loading; nothing is scheduled meanwhile", missing=self.missing())
        ledger = self.core.ledger
        log.info("loaded", nodes=int(ledger.nodes.present.sum()), pods=len(ledger.pods))
        if (unsettled := await self._supervisor.acquire()) is not None:
            # The last leader's binds may still land, and we must have seen them all.
            await asyncio.sleep(unsettled)
            await self._catch_up()
        self._begin()
        await asyncio.Future()

    def _catch_up(self) -> asyncio.Future[Any]:
        """They fail only by being cancelled, which is no error when we stop while loading."""
        waits = (reflector.catch_up() for reflector in self.reflectors)
        return asyncio.gather(*waits, return_exceptions=True)

    def _begin(self) -> None:
        log.info("deciding")
        self.leading = True
        self.kick()

    async def _finish(self) -> None:
        """Decide nothing more, but do not leave a gang half bound if a moment will do."""
        self._stopping = True
        deadline = time.monotonic() + _FINISH_SECONDS
        while self.leading and self.core.tasks.queued(Lane.BIND) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.leading = False
        if self._senders:
            await asyncio.wait(self._senders, timeout=_FINISH_SECONDS)

    def _receive(self, kind: Kind, change: Change, body: Raw) -> None:
        try:
            news = self.core.receive(kind, change, body)
            if change is Change.LIST_FINISHED:
                self._unloaded = frozenset(self.core.missing())
        except Exception as error:
            self._break(error)
        else:
            if self.leading:
                self._kick_or_gather(news, Lane.BIND)

    def _break(self, error: Exception) -> None:
        """Going on could mean deciding from a wrong ledger. A new process builds a true one."""
        self.leading = False
        if not self._broken.done():
            self._broken.set_exception(error)

    def configure(self, policy: Policy) -> None:
        if policy.workloads != self.core.ledger.policy.workloads:
            log.warning("configuration", problem="a change to workloads takes a restart")
        self.core.engine.configure(policy)
        self.kick()

    def kick(self) -> None:
        """Have the core look at what has changed, once the loop's present work is done."""
        if self.leading and not self._soon:
            self._soon = True
            self.loop.call_soon(self._pump)

    def _kick_or_gather(self, urgent: bool, lane: Lane) -> None:
        """A round of the core costs as much as a write, so not every write may have one."""
        if urgent and self.core.tasks.queued(lane) <= _PLENTY:
            self.kick()
        else:
            self._ring_by(self._now() + _BATCH_SECONDS)

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _pump(self) -> None:
        self._soon = False
        try:
            if self.leading:
                self._work()
        except Exception as error:
            self._break(error)

    def _work(self) -> None:
        self._decide()
        while call := self._take():
            sender = self.loop.create_task(self._send(call))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        self.metrics.bound(self.core.binder.waits)
        self.worked.set()
        engine, idle = self.core.engine, not self.core.tasks.queued(Lane.BIND)
        if not self._stopping and (engine.changed or (idle and engine.read_ahead())):
            self.kick()
        self._ring_by(self.core.next_alarm())

    def _decide(self) -> None:
        tasks, began = self.core.tasks, (now := self._now())
        tasks.advance(now)
        seconds, self._slice, writes = self._slice, _SLICE_SECONDS, tasks.queued(Lane.BIND)
        while not self._stopping and self.core.step(now):
            before, now = now, self._now()
            self.metrics.decided(now - before)
            if now - began > seconds:
                if tasks.queued(Lane.BIND) > writes:
                    self._slice = min(2 * seconds, _BURST_SLICE_SECONDS)
                self.kick()
                break

    def _ring_by(self, alarm: float) -> None:
        if alarm < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = alarm
            self._alarm = self.loop.call_later(max(alarm - self._now(), 0.001), self._ring)

    def _ring(self) -> None:
        self._alarm_at = math.inf
        self.kick()

    def _take(self) -> Call | None:
        return self.core.tasks.take() if self.leading else None

    async def _send(self, call: Call | None) -> None:
        may_write = self._supervisor.may_write
        try:
            while call and call.request and may_write():
                reply = await self._client.send(call.request, allowed=may_write)
                if not reply.ok and may_yet_land(call.request, reply):
                    self._in_doubt_until = time.monotonic() + WRITE_TIMEOUT
                self.core.tasks.now = self._now()
                self.core.tasks.answer(call, reply)
                urgent, call = call.lane < Lane.STATUS, self._take()
                self._kick_or_gather(urgent, call.lane if call else Lane.BIND)
        except Exception as error:
            self._break(error)

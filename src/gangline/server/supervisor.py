"""Holds the Lease for the scheduling loop, from another thread, until that loop is stuck."""

import asyncio
import os
import sys
import threading
import traceback
from contextlib import suppress

import structlog

from gangline.kube.lease import Lease
from gangline.server.threads import run_on

log = structlog.get_logger()

# Far above any honest pause. Lists are applied in slices, so even a first load leaves heartbeats.
STUCK_SECONDS = 60.0
_CHECKS = 60  # in that time
# How long /healthz tells why before the process ends, if the Lease's term lasts that long.
_REPORT_SECONDS = 5.0
# How long the scheduling loop has to end the process by itself.
_EXIT_SECONDS = 1.0


class Supervisor:
    """Renews the Lease and listens for the scheduling loop's heartbeat, on a loop of its own.

    Make it, and call its public methods, on the scheduling loop. Any thread may read `failure`
    and `may_write`.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, lease: Lease | None) -> None:
        # Why the process must end, or empty while all is well.
        self.failure = ""
        self._loop, self._lease = loop, lease
        self._scheduling_loop = asyncio.get_running_loop()
        self._scheduling_thread = threading.get_ident()
        self._heartbeat = threading.Event()
        # These belong to our own loop.
        self._failed = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None

    def may_write(self) -> bool:
        return not self.failure and (self._lease is None or self._lease.held)

    async def watch(self) -> None:
        """Returns when the process must end: the Lease is lost, or the loop was found stuck."""
        await run_on(self._loop, self._watch())

    async def acquire(self) -> float | None:
        """Waits to lead. Returns the seconds for which the last leader's writes may yet land.

        Returns None at once if there is no election.
        """
        return await run_on(self._loop, self._acquire(self._lease)) if self._lease else None

    async def release(self) -> None:
        """Hands over at once. Call it only when no write may yet land."""
        if self._lease:
            await run_on(self._loop, self._release(self._lease))

    async def _watch(self) -> None:
        try:
            await self._listen()
        finally:
            # A Lease that was renewed for an unwatched loop could be held for ever.
            if self._holding:
                self._holding.cancel()

    async def _listen(self) -> None:
        # It counts checks and not time, so a process that was suspended whole has missed only one.
        missed = 0
        while not self.failure:
            if not missed:
                self._heartbeat.clear()
                self._scheduling_loop.call_soon_threadsafe(self._heartbeat.set)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._failed.wait(), STUCK_SECONDS / _CHECKS)
            missed = 0 if self._heartbeat.is_set() else missed + 1
            if missed == _CHECKS:
                self._give_up()

    def _give_up(self) -> None:
        """Lets the Lease expire. A release would tell the next leader that no write is in doubt."""
        left = self._lease.seconds_left if self._lease else 0.0
        reason = f"the scheduling loop has been stuck for {STUCK_SECONDS:g} s"
        self._fail(reason, min(left or _REPORT_SECONDS, _REPORT_SECONDS))
        frame = sys._current_frames()[self._scheduling_thread]
        log.error("giving up", reason=reason, stack="".join(traceback.format_stack(frame)))

    def _fail(self, reason: str, exit_after: float) -> None:
        """Stops all writes and renewals, and ends the process even if the loop never returns.

        The exit cannot be left to a stuck loop. It may have a request in its buffers, which it
        would send on waking, perhaps after the next leader has stopped waiting for our writes.
        """
        self.failure = self.failure or reason
        self._failed.set()
        if self._holding:
            self._holding.cancel()
        timer = threading.Timer(exit_after, os._exit, [1])
        timer.daemon = True
        timer.start()

    async def _acquire(self, lease: Lease) -> float:
        acquired: asyncio.Future[float] = self._loop.create_future()
        if not self.failure:
            self._holding = asyncio.create_task(self._hold(lease, acquired))
        return await asyncio.shield(acquired)

    async def _hold(self, lease: Lease, acquired: asyncio.Future[float]) -> None:
        """Renewals begin without a word from the scheduling loop, which may be busy just then."""
        try:
            acquired.set_result(await lease.acquire())
            await lease.keep()
        except Exception:
            log.exception("cannot hold the lease")
        self._fail("the Lease was lost", _EXIT_SECONDS)

    async def _release(self, lease: Lease) -> None:
        if self._holding:
            self._holding.cancel()
            await asyncio.wait([self._holding])
        if not self.failure:
            await lease.release()

"""What this replica is doing, and whether what it knows is still current."""

import asyncio
import math
import time

from gangline.kube.client import Client
from gangline.model import api
from gangline.model.api import Json
from gangline.scheduler.shadow import Shadow
from gangline.server.scheduler import Scheduler

_PROBE_EVERY, _PROBE_SECONDS = 1.0, 5.0


class Status:
    """A watch whose server hangs looks quiet for a minute, so this asks the server as well."""

    def __init__(self, scheduler: Scheduler, client: Client) -> None:
        self._scheduler, self._client = scheduler, client
        self._turn, self._probed_at, self._answered_at = asyncio.Lock(), -math.inf, 0.0
        self._silence = ""

    @property
    def mode(self) -> str:
        core = self._scheduler.core
        if core.missing():
            return "loading"
        if isinstance(core, Shadow):
            return "shadow"
        return "scheduling" if self._scheduler.leading else "standby"

    async def read(self) -> Json:
        """`staleSeconds` is None while the ledger follows the cluster."""
        await self._probe()
        watches, problems, current_at = self._scheduler.reflectors, list[str](), None
        if (mode := self.mode) == "loading":
            problems = [f"not loaded: {each}" for each in self._scheduler.missing()]
        elif self._silence:
            problems = [f"the API server does not answer: {self._silence}"]
            current_at = max(self._answered_at, *(each.heard_at for each in watches))
        elif failing := [each for each in watches if each.trouble]:
            problems = [f"cannot watch {each.kind}: {each.trouble}" for each in failing]
            current_at = min(each.heard_at for each in failing)
        stale = None if current_at is None else round(time.monotonic() - current_at, 1)
        return {"mode": mode, "now": time.time(), "staleSeconds": stale, "problems": problems}

    async def _probe(self) -> None:
        async with self._turn:
            if time.monotonic() >= self._probed_at + _PROBE_EVERY:
                reply = await self._client.send(api.get("/version"), seconds=_PROBE_SECONDS)
                self._probed_at = time.monotonic()
                self._silence = "" if reply.status else reply.message or "no answer"
                if not self._silence:
                    self._answered_at = self._probed_at

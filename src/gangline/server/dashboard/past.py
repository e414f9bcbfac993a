"""What the dashboard reads from the history. The database is used on another thread."""

import asyncio
import math
import time
from collections.abc import Callable

import sqlalchemy as sa

from gangline.engine import Engine
from gangline.history import activity, lives, series
from gangline.history.database import Database, UnavailableError
from gangline.model.api import Json
from gangline.model.groups import Queue
from gangline.model.history import Wanted
from gangline.model.policy import ROOT
from gangline.scheduler.core import Core
from gangline.scheduler.history.names import job_id
from gangline.scheduler.overview.queues import Models
from gangline.scheduler.overview.slices import Sliced, batches
from gangline.server.dashboard.overview import decisions
from gangline.server.dashboard.views import FOUND
from gangline.server.dashboard.waiting import refusals
from gangline.server.pace import Pace

_LIVES, _STEPS, _NODES = 5, 200, 12


class Past:
    """Each method answers with a `problem` if the database cannot be read."""

    def __init__(self, core: Core, location: str) -> None:
        self._core, self._database = core, Database(location)

    async def activity(self, pace: Pace) -> Json:
        """The history holds what happened, and only the leader knows what was refused."""

        def read(connection: sa.Connection) -> Json:
            return {"decisions": decisions([*activity.activity(connection), *refused])}

        refused = refusals(self._core)
        return await self._read(pace, read)

    async def timeline(self, pace: Pace, namespace: str, names: list[str]) -> Json:
        """The job goes by the first of these names that the history knows."""

        def read(connection: sa.Connection) -> Json:
            wanted = (
                Wanted(since=0, until=math.inf, limit=_LIVES, namespace=namespace, name=name)
                for name in names
                if namespace and name
            )
            found = next(filter(None, (lives.lives(connection, each) for each in wanted)), [])
            whom = {step.beneficiary for life in found for step in life.events}
            own_names = activity.own_names(connection, whom)
            return {"lives": [_brief(life, own_names) for life in found]}

        return await self._read(pace, read)

    async def series(self, pace: Pace, seconds: float, queue: str) -> Json:
        engine = self._core.engine
        known = {queue, *engine.queues.paths, *engine.ledger.all(Queue)}
        below = [name for name in known if queue in engine.queues.ancestry(name)]
        queues, asked = None if queue == ROOT else below, await pace.run(_models_asked(engine))
        return await self._read(
            pace, lambda c: {"series": series.series(c, seconds, queues, asked)}
        )

    async def ended(self, pace: Pace, text: str) -> Json:
        return await self._read(pace, lambda c: {"jobs": activity.ended_jobs(c, text, FOUND)})

    async def _read(self, pace: Pace, read: Callable[[sa.Connection], Json]) -> Json:
        def reading() -> Json:
            with self._database.reading() as connection:
                return read(connection)

        began = time.monotonic()
        try:
            answer = await asyncio.to_thread(reading)
        except UnavailableError as error:
            return {"problem": f"The history cannot be read: {error}"}
        pace.worked += time.monotonic() - began  # the database must have its rest too
        return answer


def _models_asked(engine: Engine) -> Sliced[dict[int, str]]:
    """By a waiting job's id, this gives the model that it must have, if it has no choice."""
    models, asked = Models(engine), {}
    for jobs in batches(list(engine.places)):
        for job in jobs:
            if info := next(iter(job.pods.values()), None):
                asked[job_id(job)] = models.only_one_for(info.pod.shape)
        yield
    return asked


def _brief(life: lives.Life, names: dict[str, str]) -> Json:
    """A gang of thousands may have restarted hundreds of times."""
    steps = [
        {"at": step.at, "event": step.event, "reason": step.reason, "message": step.message}
        | {"beneficiary": names.get(step.beneficiary, step.beneficiary), "pods": len(step.pods)}
        | {"nodes": nodes[:_NODES], "nodeCount": len(nodes)}
        for step in life.events[-_STEPS:]
        for nodes in [sorted({pod.node for pod in step.pods})]
    ]
    named = {"name": life.name, "kind": life.kind, "queue": life.queue, "state": life.state}
    hours = {"gpuHours": life.gpu_hours, "lostGpuHours": life.lost_gpu_hours}
    return named | hours | {"steps": steps, "earlier": len(life.events) - len(steps)}

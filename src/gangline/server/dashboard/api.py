"""The routes under /api/. Each answers with JSON, and none changes anything."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from aiohttp import web

from gangline.formats.questions import UnansweredError
from gangline.kube.client import Client
from gangline.model.errors import InvalidError
from gangline.model.policy import ROOT
from gangline.scheduler.overview.slices import Sliced
from gangline.scheduler.recent import Happened
from gangline.server.dashboard import overview, views
from gangline.server.dashboard.answers import Answer, Answers
from gangline.server.dashboard.status import Status
from gangline.server.dashboard.waiting import waiting
from gangline.server.pace import Pace
from gangline.server.questions.workers import Workers
from gangline.server.scheduler import Scheduler

if TYPE_CHECKING:
    from gangline.server.dashboard.past import Past

Query = Mapping[str, str]  # a parameter that is not given is empty

_LONGEST_PARAMETER = 512
_HOURS = ("1", "6", "24", "168", "720")
_NO_HISTORY = {"problem": "The scheduler keeps no history (--history off)."}


class _Route(NamedTuple):
    make: Callable[[Pace, Query], Awaitable[object]]
    answers: Answers
    fresh_seconds: float = 1.0


class Api:
    """The ledger, the history and `explain` are queued apart, so none holds up another."""

    def __init__(
        self, scheduler: Scheduler, client: Client, workers: Workers, history: str
    ) -> None:
        self._core, self._workers, self._history = scheduler.core, workers, history
        self._status = Status(scheduler, client)

    @cached_property
    def _past(self) -> "Past | None":
        """SQLAlchemy is slow to load, and the first binds must not wait for it."""
        if self._history == "off":
            return None
        from gangline.server.dashboard.past import Past

        return Past(self._core, self._history)

    def routes(self) -> list[web.RouteDef]:
        core, engine, now = self._core, self._core.engine, time.time
        ledger, history, explaining = Answers(), Answers(), Answers()
        sliced: dict[str, Callable[[Query], Sliced[object]]] = {
            "state": lambda _: overview.overview(core, self._status.mode, now()),
            "queues": lambda _: overview.queues(engine),
            "waiting": lambda q: waiting(core, q["find"]),
            "jobs": lambda q: views.jobs(engine, q["queue"], q["state"]),
            "job": lambda q: views.job_detail(core, q["namespace"], q["name"]),
            "nodes": lambda q: views.nodes(engine, now(), q.get("pool"), q.get("rack")),
            "node": lambda q: views.node_detail(engine, q["name"], now()),
            "search": lambda q: views.search(engine, q["q"], now()),
        }
        table = {name: _Route(_paced(work), ledger) for name, work in sliced.items()} | {
            "activity": _Route(self._activity, history),
            "timeline": _Route(self._timeline, history),
            "ended": _Route(self._ended, history),
            "series": _Route(self._series, history, 10.0),
            "explain": _Route(self._explain, explaining, 120.0),
        }
        shared = [web.get(f"/api/{name}", _handler(route)) for name, route in table.items()]
        return [web.get("/api/status", self._say_status), *shared]

    async def _say_status(self, _: web.Request) -> web.Response:
        return web.json_response(body=msgspec.json.encode(await self._status.read()))

    async def _activity(self, pace: Pace, _: Query) -> object:
        """Without the history, it has only what this process has done."""
        answer = await self._past.activity(pace) if self._past else _NO_HISTORY
        if "problem" in answer:
            return answer | {"decisions": overview.decisions(self._core.recent.entries(*Happened))}
        return answer

    async def _timeline(self, pace: Pace, query: Query) -> object:
        names = [query["name"], query["alias"]]
        return (
            await self._past.timeline(pace, query["namespace"], names)
            if self._past
            else _NO_HISTORY
        )

    async def _ended(self, pace: Pace, query: Query) -> object:
        return await self._past.ended(pace, query["q"].lower()) if self._past else _NO_HISTORY

    async def _series(self, pace: Pace, query: Query) -> object:
        if (hours := query["hours"] or "24") not in _HOURS:
            raise web.HTTPBadRequest(text=f"hours: must be one of {', '.join(_HOURS)}\n")
        queue = query["queue"] or ROOT
        return (
            await self._past.series(pace, 3600 * int(hours), queue) if self._past else _NO_HISTORY
        )

    async def _explain(self, _: Pace, query: Query) -> object:
        if (mode := self._status.mode) in ("loading", "standby"):
            return {"problem": f"Only the leader can say, and this replica's state is {mode}."}
        about = {"namespace": query["namespace"], "name": query["name"]}
        try:
            return msgspec.Raw(await self._workers.ask("explain", about, "the dashboard"))
        except (InvalidError, UnansweredError) as error:
            return {"problem": f"The scheduler cannot say: {error}"}


def _paced(work: Callable[[Query], Sliced[object]]) -> Callable[[Pace, Query], Awaitable[object]]:
    return lambda pace, query: pace.run(work(query))


def _handler(route: _Route) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        for name, value in request.query.items():
            if len(value) > _LONGEST_PARAMETER or not value.isprintable():
                text = f"must be printable, and at most {_LONGEST_PARAMETER} characters long"
                raise web.HTTPBadRequest(text=f"{name[:64]!r}: {text}\n")
        query = defaultdict(str, request.query.items())
        answer = await route.answers.get(
            request.path_qs, lambda pace: route.make(pace, query), route.fresh_seconds
        )
        return _response(request, answer)

    return handle


def _response(request: web.Request, answer: Answer) -> web.Response:
    """The page polls, and gets no body while it has the latest answer."""
    headers = {"ETag": f'W/"{answer.made}"', "Age": str(int(time.monotonic() - answer.made))}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    if answer.packed and "gzip" in request.headers.get("Accept-Encoding", ""):
        return web.json_response(body=answer.packed, headers=headers | {"Content-Encoding": "gzip"})
    return web.json_response(body=answer.body, headers=headers)

"""Reads the nodes' loads at intervals, and tells the engine. No decision waits for a reading."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable

import structlog

from gangline.engine import Engine
from gangline.formats import node_load
from gangline.formats.documents import printable
from gangline.formats.node_load import Query
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.node_load import LoadRules, MetricsSource, NodeLoads, Overloaded
from gangline.model.quantity import CPU, MEMORY, PODS
from gangline.server.outside import CallError, service

log = structlog.get_logger()

_FRESH_SECONDS = 300.0  # a node with no newer reading is taken as unmeasured
_TIMEOUT_SECONDS = 30.0
_MOST_BYTES = 32 * 2**20


async def follow(
    engine: Engine,
    client: Client,
    kick: Callable[[], None],
    settings: tuple[LoadRules, MetricsSource],
) -> None:
    rules, source = settings
    login = base64.b64encode(f"{source.username}:{source.password}".encode()).decode()
    authorization = f"Basic {login}" if source.username else ""

    async def fetch(query: Query) -> bytes:
        if source.type != node_load.ADAPTOR:
            return await outside.call(source.address + query.path, query.body)
        reply = await client.send(api.get(query.path), seconds=_TIMEOUT_SECONDS)
        if not reply.ok:
            raise CallError(f"{reply.status or 'no answer'}: {reply.message}")
        return reply.body

    readings = Readings(engine, rules, source)
    try:
        async with service(
            "metrics", _TIMEOUT_SECONDS, _MOST_BYTES, source.verify_tls, authorization
        ) as outside:
            while True:
                await readings.take(fetch, time.time())
                kick()
                await asyncio.sleep(source.interval_seconds)
    finally:
        engine.remove(NodeLoads, "")
        engine.remove(Overloaded, "")
        kick()


class Readings:
    """This keeps each node's latest reading, so that a brief outage changes nothing."""

    def __init__(self, engine: Engine, rules: LoadRules, source: MetricsSource) -> None:
        self._engine, self._rules, self._source = engine, rules, source
        self._latest: dict[str, dict[str, tuple[float, float]]] = {CPU: {}, MEMORY: {}}
        self._booked: dict[str, dict[str, int]] = {}  # at the last reading
        self._problem = ""

    async def take(self, fetch: Callable[[Query], Awaitable[bytes]], now: float) -> None:
        problem, known, seen = "", self._engine.ledger.nodes.rows, set[str]()
        try:
            for query in node_load.QUERIES[self._source.type](self._source):
                for each in query.read(await fetch(query)):
                    self._latest[each.resource][each.node] = max(each.load, 0), min(each.at, now)
                    seen.add(each.node)
            if known and seen.isdisjoint(known):
                problem = f"it reports on {len(seen)} hosts, and none has the name of a node"
        except ValueError as error:
            problem = printable(str(error)[:400])
        if problem != self._problem:
            self._problem = problem
            if problem:
                log.warning("cannot read node loads", source=self._source.type, problem=problem)
            else:
                log.info("reading node loads again")
        self._publish(now)

    def _publish(self, now: float) -> None:
        engine, ledger = self._engine, self._engine.ledger
        self._latest = {
            resource: {n: each for n, each in by_node.items() if now - each[1] < _FRESH_SECONDS}
            for resource, by_node in self._latest.items()
        }
        measured = {r: {n: each[0] for n, each in by.items()} for r, by in self._latest.items()}
        booked = {
            r: dict(
                zip(
                    ledger.nodes.names,
                    (ledger.allocatable[r] - ledger.free[r]).tolist(),
                    strict=True,
                )
            )
            for r in (CPU, MEMORY, PODS)
        }
        # Pods that were placed since the reading before this one hardly show in it.
        loads, self._booked = NodeLoads(measured, self._booked or booked), booked
        engine.put(loads, "")
        engine.put(self._rules.overloaded(loads), "")

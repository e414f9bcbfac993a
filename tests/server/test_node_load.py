import asyncio
import json

import pytest

from gangline.formats import wire
from gangline.model.node_load import LoadRules, MetricsSource, NodeLoads, Overloaded
from gangline.server import node_load
from gangline.server.outside import CallError, service
from tests.support.build import nodes
from tests.support.scene import START, Scene
from tests.support.services import prometheus_reply, serving


def overloaded(engine):
    return {r: set(names) for r, names in engine.ledger.all(Overloaded)[""].by_resource.items()}


def prometheus(path, *_):
    return prometheus_reply(**{"n0:9100": 0.9 if "node_cpu" in path else 0.1, "n1": "NaN"})


def elasticsearch(path, body, headers):
    assert (path, headers["Authorization"]) == ("/metricbeat-*/_search", "Basic dTpw")
    assert body["aggs"]["hosts"]["terms"]["field"] == "host.hostname"
    host = {"key": "n0", "doc_count": 3, "cpu": {"value": 0.9}, "memory": {"value": None}}
    return {"aggregations": {"hosts": {"buckets": [host]}}}


@pytest.mark.parametrize("answer", [prometheus, elasticsearch])
def test_loads_are_read_over_http_and_go_when_the_plugin_does(answer):
    engine = Scene(nodes(2)).engine

    async def read(url):
        source = MetricsSource(type=answer.__name__, address=url, username="u", password="p")
        told = asyncio.Event()
        task = asyncio.create_task(node_load.follow(engine, None, told.set, (LoadRules(), source)))
        await told.wait()
        found = overloaded(engine)
        task.cancel()
        await asyncio.wait([task])
        return found

    with serving(answer) as url:
        assert asyncio.run(read(url)) == {"cpu": {"n0"}, "memory": set()}
    assert not engine.ledger.all(Overloaded)


def take(readings, reply, now):
    async def fetch(_):
        if isinstance(reply, Exception):
            raise reply
        return json.dumps(reply).encode()

    asyncio.run(readings.take(fetch, now))


def test_the_adaptors_readings_are_quantities_with_their_own_times():
    engine = Scene(nodes(2)).engine
    readings = node_load.Readings(engine, LoadRules(), MetricsSource(type="prometheus_adaptor"))
    items = [
        {"describedObject": {"name": name}, "timestamp": wire.timestamp(at), "value": "850m"}
        for name, at in (("n0", START - 10), ("n1", START - 400))
    ]
    take(readings, {"items": items}, START)
    assert engine.ledger.all(NodeLoads)[""].measured["cpu"] == {"n0": 0.85}


@pytest.mark.parametrize("failure", [CallError("down"), {"data": 7}, prometheus_reply(n0="x")])
def test_readings_outlast_a_failure_for_five_minutes(failure):
    engine = Scene(nodes(1)).engine
    readings = node_load.Readings(engine, LoadRules(), MetricsSource(type="prometheus"))
    take(readings, prometheus_reply(n0=0.9), START)
    take(readings, failure, START + 299)
    assert overloaded(engine)["cpu"] == {"n0"}
    take(readings, failure, START + 301)
    assert overloaded(engine)["cpu"] == set()


@pytest.mark.parametrize(
    ("reply", "said"),
    [(503, "status 503"), (302, "status 302"), (b" " * 2**21, "over 1 MiB")],
    ids=["an error", "a redirect", "too much"],
)
def test_a_bad_reply_is_an_error(reply, said):
    async def call(url):
        async with service("test", 30, 2**20) as outside:
            await outside.call(url)

    with serving(lambda *_: reply) as url, pytest.raises(CallError, match=said):
        asyncio.run(call(url))

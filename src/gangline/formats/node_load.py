"""Asks three kinds of source for each node's mean load over ten minutes, and reads the replies.

Each is asked about all nodes at once. The metrics' names are those that Volcano expects.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from gangline.formats import wire
from gangline.formats.wire import Wire
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.node_load import MetricsSource
from gangline.model.quantity import CPU, MEMORY

ADAPTOR = "prometheus_adaptor"  # the only one that is reached through the API server

_CPU_TIME = "sum by (instance) (rate(node_cpu_seconds_total{}[10m]))".format
_PROMQL = {
    # The idle rate alone would make a node that is younger than ten minutes look busy.
    CPU: "1 - " + _CPU_TIME('{mode="idle"}') + " / " + _CPU_TIME(""),
    MEMORY: "1 - avg_over_time(node_memory_MemAvailable_bytes[10m]) / node_memory_MemTotal_bytes",
}
_CUSTOM_METRICS = {CPU: "node_cpu_usage_avg", MEMORY: "node_memory_usage_avg"}
_METRICBEAT = {CPU: "host.cpu.usage", MEMORY: "system.memory.actual.used.pct"}
_MOST_HOSTS = 30_000


class Sample(NamedTuple):
    resource: str
    node: str
    load: float  # from 0 to 1
    at: float = math.inf  # when it was taken, if the source says


class Query(NamedTuple):
    path: str
    body: Json | None
    parse: Callable[[bytes], Iterable[Sample]]

    def read(self, reply: bytes) -> list[Sample]:
        """Raises ValueError."""
        try:
            return [each for each in self.parse(reply) if math.isfinite(each.load)]
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(Struct):
    result: list[_Series]


class _PrometheusReply(Struct):
    data: _Vector


def _prometheus(_: MetricsSource) -> Iterator[Query]:
    for resource, text in _PROMQL.items():

        def parse(reply: bytes, resource: str = resource) -> Iterator[Sample]:
            for series in msgspec.json.decode(reply, type=_PrometheusReply).data.result:
                node = series.metric.get("instance", "").partition(":")[0]
                yield Sample(resource, node, float(series.value[1]))

        yield Query(f"/api/v1/query?{urlencode({'query': text})}", None, parse)


class _MetricValue(Wire):
    described_object: wire.Named
    timestamp: datetime
    value: quantity.Quantity


class _MetricValueList(Wire):
    items: list[_MetricValue] | None = None


def _adaptor(_: MetricsSource) -> Iterator[Query]:
    for resource, name in _CUSTOM_METRICS.items():

        def parse(reply: bytes, resource: str = resource) -> Iterator[Sample]:
            for item in msgspec.json.decode(reply, type=_MetricValueList).items or ():
                load, at = float(quantity.parse(item.value)), wire.seconds(item.timestamp)
                yield Sample(resource, item.described_object.name, load, at)

        yield Query(f"/apis/custom.metrics.k8s.io/v1beta1/nodes/*/{name}", None, parse)


class _Mean(Struct):
    value: float | None = None


class _Host(Struct):
    key: str
    cpu: _Mean
    memory: _Mean


class _Hosts(Struct):
    buckets: list[_Host]


class _Aggregations(Struct):
    hosts: _Hosts


class _SearchReply(Struct):
    aggregations: _Aggregations


def _elasticsearch(source: MetricsSource) -> Iterator[Query]:
    def parse(reply: bytes) -> Iterator[Sample]:
        for host in msgspec.json.decode(reply, type=_SearchReply).aggregations.hosts.buckets:
            for resource, mean in ((CPU, host.cpu), (MEMORY, host.memory)):
                if mean.value is not None:
                    yield Sample(resource, host.key, mean.value)

    hosts = {
        "terms": {"field": source.hostname_field, "size": _MOST_HOSTS},
        "aggs": {resource: {"avg": {"field": field}} for resource, field in _METRICBEAT.items()},
    }
    recent = {"range": {"@timestamp": {"gte": "now-10m"}}}
    path = f"/{quote(source.index, safe='*,')}/_search"
    yield Query(path, {"size": 0, "query": recent, "aggs": {"hosts": hosts}}, parse)


QUERIES = {"prometheus": _prometheus, ADAPTOR: _adaptor, "elasticsearch": _elasticsearch}

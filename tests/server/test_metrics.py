"""Metric names are a promise: the manual, the alerts and the dashboard must agree with them."""

import asyncio
import json
import re
import time
from itertools import product
from pathlib import Path

import msgspec
import structlog
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gangline.controllers.cache import Settings
from gangline.controllers.catalog import CONTROLLERS
from gangline.formats import controlled, kinds, wire
from gangline.formats.sources import sources
from gangline.history.database import Database
from gangline.history.writer import Writer
from gangline.model.api import Change
from gangline.model.nodes import Node
from gangline.model.policy import Policy
from gangline.scheduler.core import Core
from gangline.scheduler.reconcile.runner import Runner
from gangline.scheduler.shadow import Shadow
from gangline.server.history import History
from gangline.server.keys import make_keys
from gangline.server.metrics import hami as card_metrics
from gangline.server.metrics.gangline import Metrics
from gangline.server.metrics.volcano import PluginLatency
from gangline.server.pace import Pace
from tests.engine.ledger.test_tenants import namespace
from tests.engine.placement.test_pools import cluster, team
from tests.support import cards
from tests.support.build import GPU, flatten, gang, group, node, pod, queue
from tests.support.fed import Fed
from tests.support.scene import Scene

ROOT = Path(__file__).parents[2]
NAME = re.compile(r"\b(?:gangline|volcano|hami|mpi_operator)_\w*")


def new(kind=Core):
    return kind(sources({"gangline"}), Policy(), structlog.get_logger())


def served():
    core = new()
    core.runner = Runner(core, CONTROLLERS, Settings(make_keys))
    history = History(core, lambda: Writer(Database("unused.db"), 0), lambda: True)
    registries = [Metrics(each, lambda: True).registry for each in (core, new(Shadow))]
    latency = PluginLatency()
    latency.observe("policy", "filter", 0.1)
    return {f"hami_{name}" for name in card_metrics._GAUGES} | {
        family.name + {"counter": "_total", "info": "_info"}.get(family.type, "")
        for collector in (*registries, history, latency)
        for family in collector.collect()
        if not family.name.startswith("process_")
    }


def test_the_manual_lists_every_metric_and_no_other():
    listed, page = set(), (ROOT / "docs/metrics.md").read_text()
    for name in filter(NAME.match, re.findall(r"`([^`]+)`", page)):
        choices = [part.split(",") for part in re.split("[{}]", name)]
        listed |= set(map("".join, product(*choices)))
    assert listed == served() | {"gangline_longest_stall_seconds"}  # which needs a running loop


def test_the_alerts_and_the_dashboard_ask_for_metrics_that_exist():
    files = ROOT / "deploy/chart/files"
    [alerts] = yaml.safe_load((files / "alerts.yaml").read_text())["groups"]
    panels = json.loads((files / "grafana.json").read_text())["panels"]
    names = served()
    for query in (*alerts["rules"], *(target for panel in panels for target in panel["targets"])):
        asked = {name.removesuffix("_bucket") for name in NAME.findall(query["expr"])}
        assert set() < asked <= names, query["expr"]


def test_volcanos_metrics_have_its_units_and_come_from_the_leader():
    core, spec = new(), {"queue": "lab"}
    manifests = [
        node("n"),
        queue("lab", weight=3, capability={GPU: "6"}),
        gang("runs", 2, gpus=2, cpu=1, memory="1Gi", on=["n", "n"], spec=spec),
        gang("waits", 3, gpus=1, spec=spec),
    ]
    for kind in core.kinds:
        core.receive(kind, Change.LIST_STARTED, b"")
        for item in flatten(manifests):
            if (item["apiVersion"], item["kind"]) == (kind.api_version, kind.name):
                item["metadata"] |= {"uid": item["metadata"]["name"], "resourceVersion": "1"}
                core.receive(kind, Change.PUT, msgspec.json.encode(item))
        core.receive(kind, Change.LIST_FINISHED, b"")
    while core.step(1.0):
        pass
    metrics = Metrics(core, lambda: True)
    metrics.decided(0.02)

    def value(name, **labels):
        return metrics.registry.get_sample_value(f"volcano_{name}", labels)

    assert value("queue_allocated_milli_cpu", queue_name="lab") == 2000
    assert value("queue_allocated_memory_bytes", queue_name="lab") == 2 * 2**30
    assert [
        value(f"queue_{measure}_scalar_resources", queue_name="lab", resource=GPU)
        for measure in ("allocated", "request", "deserved", "capacity")
    ] == [4000, 7000, 6000, 6000]
    assert value("queue_weight", queue_name="lab") == 3
    assert (value("unschedule_job_count"), value("unschedule_task_count", job_id="waits")) == (1, 3)
    latency = "e2e_scheduling_latency_milliseconds"
    assert [value(f"{latency}_bucket", le=le) for le in ("5", "25")] == [0, 1]
    assert value(f"{latency}_sum") == 20
    assert (
        Metrics(core, lambda: False).registry.get_sample_value("volcano_unschedule_job_count")
        is None
    )


def test_the_series_of_volcanos_dashboards_have_data(monkeypatch):
    queues = queue("lab", guarantee={"resource": {GPU: "2"}}), queue("cap", capability={GPU: "3"})
    fed = Fed(Core, node("n"), queues, pod("low", gpus=4, on="n"), gang("waits", 2, gpus=9))
    metrics = Metrics(fed.core, lambda: True)
    fed.put(pod("small", cpu=1), pod("urgent", gpus=6, priority=9))
    while fed.core.step(fed.now + 2):
        metrics.decided(0.004)
    monkeypatch.setattr("time.time", lambda: fed.now + 60)

    def value(name, **labels):
        return metrics.registry.get_sample_value(f"volcano_{name}", labels)

    assert [
        value("queue_real_capacity_scalar_resources", queue_name=name, resource=GPU)
        for name in ("lab", "cap", "default")
    ] == [8000, 3000, 6000]
    assert [
        value("e2e_job_scheduling_duration", job_namespace="default", job_name=job, queue="default")
        for job in ("small", "waits", "low")
    ] == [2000, 60_000, None]
    assert value("pod_preemption_victims") == 1
    latency = "action_scheduling_latency_milliseconds_bucket"
    assert [value(latency, action="preempt", le=le) for le in ("1.0", "5.0")] == [0, 1]
    assert value(latency, action="allocate", le="5.0") >= 2


def test_the_series_that_name_jobs_can_be_left_out():
    share = cards.pod("secret-a", memory=1000, on="n", holds="n-0,NVIDIA,1000,0:;")
    fed = Fed(Core, cards.node("n", 2), share, gang("secret-b", 2, cpu=999)).run()
    metrics = Metrics(fed.core, lambda: True)
    named, without = (asyncio.run(metrics.scrape(each)).splitlines() for each in (True, False))
    assert {line.partition(b"{")[0] for line in named if b"secret" in line} == {
        b"hami_vgpu_core_allocated_ratio",
        b"hami_vgpu_memory_allocated_bytes",
        b"volcano_e2e_job_scheduling_duration",
        b"volcano_unschedule_task_count",
    }
    assert [line for line in without if b"secret" in line] == []
    assert len(without) == sum(b"secret" not in line for line in named)


def test_a_scrape_lets_the_ledger_change_and_names_each_series_once(monkeypatch):
    shares = [
        cards.pod(f"p{i}", memory=1000, on=f"n{i}", holds=f"n{i}-0,NVIDIA,1000,0:;")
        for i in range(120)
    ]
    waiting = [pod(f"w{i}", cpu=999) for i in range(600)]
    fed = Fed(Core, [cards.node(f"n{i}", 2) for i in range(120)], shares, waiting).run()
    metrics, engine, turns = Metrics(fed.core, lambda: True), fed.core.engine, iter(range(999))

    def scraped():
        families = list(text_string_to_metric_families(asyncio.run(metrics.scrape()).decode()))
        series = [(s.name, *s.labels.items()) for family in families for s in family.samples]
        assert len({family.name for family in families}) == len(families)
        assert len(set(series)) == len(series)
        return {family.name: family.samples for family in families}

    found = scraped()
    assert [sample.value for sample in found["gangline_waiting_pods"]] == [600]
    assert len(found["hami_gpu_shared_count"]) == 240
    assert len(found["hami_vgpu_memory_allocated_bytes"]) == 120
    assert {sample.labels["zone"] for sample in found["hami_gpu_shared_count"]} == {"vGPU"}

    async def meddle(_):
        turn = next(turns)
        engine.remove_pod(f"p{119 - turn}")
        engine.remove_pod(f"w{turn}")
        engine.remove(Node, f"n{turn}")
        fed.put(queue(f"q{turn}"))

    monkeypatch.setattr(Pace, "rest", meddle)
    assert len(scraped()["hami_gpu_shared_count"]) < 240


def test_a_queue_with_quota_in_a_pool_has_metrics_for_that_pool():
    lab = team("lab", h100={"deserved": 8, "capability": 16})
    work = [pod(model, gpus=4, queue="lab", on=f"{model}-0") for model in ("a100", "h100")]
    fed = Fed(Core, cluster(a100=1, h100=2), lab, work).run()
    value = Metrics(fed.core, lambda: True).registry.get_sample_value
    in_pool = {"resource": f"{GPU}@h100"}
    assert value("gangline_queue_allocated", {"queue": "lab", "resource": GPU}) == 8
    assert value("gangline_queue_allocated", {"queue": "lab"} | in_pool) == 4
    assert value("gangline_queue_deserved", {"queue": "lab"} | in_pool) == 8
    capacity = value("volcano_queue_capacity_scalar_resources", {"queue_name": "lab"} | in_pool)
    assert capacity == 16_000


def test_a_group_counts_under_its_namespaces_default_queue():
    core = new()
    core.runner = runner = Runner(core, CONTROLLERS, Settings(make_keys))
    for kind, as_type, manifest in (
        (kinds.NAMESPACE, wire.Object, namespace("vision", "lab")),
        (kinds.QUEUE, controlled.Queue, queue("lab")),
        (kinds.VOLCANO_GROUP, controlled.Group, group("g", 1, namespace="vision", queue="default")),
    ):
        item = wire.decode(msgspec.json.encode(manifest), as_type)
        runner.cache.set(kind, item.metadata.key, item)
    value = Metrics(core, lambda: True).registry.get_sample_value
    name = "volcano_queue_pod_group_pending_count"
    assert [value(name, {"queue_name": each}) for each in ("default", "lab")] == [0, 1]


def test_past_use_goes_on_fading_while_nothing_is_decided():
    core = Core(sources({"gangline"}), Policy(half_life_seconds=60), structlog.get_logger())
    scene = Scene(node("n0"), pod("a", gpus=8), policy=core.ledger.policy)
    scene.now, core.engine = time.time() - 700, scene.engine
    scene.run().run(100).delete_pods("a").run()
    metric = Metrics(core, lambda: True).registry.get_sample_value
    assert 0 < metric("gangline_queue_past_use_gpus", {"queue": "default"}) < 0.01

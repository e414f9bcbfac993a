"""Shares on a real API server, with a device plugin that goes by the node's lock."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import structlog

from gangline.formats.sources import sources
from gangline.formats.wire import timestamp
from gangline.model.api import Change
from gangline.model.policy import Policy
from gangline.sandbox import device_plugin
from gangline.scheduler.core import Core
from tests.support import build
from tests.support.cards import ALLOCATED, LOCK, MEMORY, MLU, card, container, mlu_node, node, pod


def test_each_container_gets_its_own_cards_and_limits(cluster, scheduler, tmp_path):
    config = tmp_path / "device-config.yaml"
    config.write_text("nvidia:\n  memoryFactor: 2\n")
    staged = {
        "initContainers": [container("i", 1, 100)],
        "containers": [container("x"), container("y", 2, 200)],
    }
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "q", "namespace": "default"},
    }
    cluster.create(
        node("n", [card("a", 49152), card("b", 49152)]),
        quota | {"spec": {"hard": {f"limits.{MEMORY}": "25000"}}},
        pod("large", 1, 15240),
        [pod(f"small-{i}", 1, 512 + i) for i in range(6)],
        build.pod("staged", **staged),
    )
    cluster.start_kubelets(device_plugin=device_plugin.allocate)
    running = scheduler("--device-config-file", config, "--log-level", "debug")
    given = {}
    for name in cluster.wait_bound(8):
        annotations = cluster.wait_phase(name, "Running")["metadata"]["annotations"]
        assert annotations["hami.io/bind-phase"] == "success"
        given[name] = json.loads(annotations["sandbox.gangline.io/devices"])
        assert list(given[name].values()) == [s for s in annotations[ALLOCATED].split(";") if s]
    assert given["large"]["main"].endswith(",NVIDIA,30480,0:")
    assert given["small-0"]["main"].endswith(",NVIDIA,1024,0:")
    assert [text.count(",400,") for text in given["staged"].values()] == [0, 2]
    assert LOCK not in cluster.get("Node", "n")["metadata"]["annotations"]
    logged = [json.loads(line) for line in running.log().splitlines()]
    read = {line["pod"]: line["cards"] for line in logged if line["level"] == "debug"}
    assert [(each["count"], each["memory_mib"]) for each in read["default/large"]] == [(1, 30480)]

    def metric(name):
        lines = running.get("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"hami_{name}{{"))

    used = 30480 + sum(2 * (512 + i) for i in range(6)) + 800
    cluster.wait_until(lambda: metric("vgpu_memory_allocated_bytes") == used * 2**20)
    assert metric("gpu_memory_allocated_bytes") == used * 2**20
    assert (metric("gpu_shared_count"), metric("gpu_core_limit_ratio")) == (9, 200)
    assert (metric("resource_quota_used"), metric("resource_quota_limit")) == (used, 50000)


def test_the_plugin_gives_a_pod_the_wrong_share_if_the_lock_is_skipped(cluster):
    def assigned(name, devices):
        told = {"hami.io/vgpu-devices-to-allocate": devices}
        return pod(name, 1, 100, annotations=told)

    locked = node("n", annotations={LOCK: "2026-01-01T00:00:00Z,default,first"})
    cluster.create(
        locked, assigned("first", "a,NVIDIA,1,0:;"), assigned("second", "b,NVIDIA,2,0:;")
    )
    cluster.start_kubelets(device_plugin=device_plugin.allocate)
    cluster.bind("second", "n")
    annotations = cluster.wait_phase("second", "Running")["metadata"]["annotations"]
    assert json.loads(annotations["sandbox.gangline.io/devices"]) == {"main": "a,NVIDIA,1,0:"}


class Writer:
    """A real scheduler core, whose requests the test sends when it chooses."""

    def __init__(self, cluster, name):
        self.cluster, self.now = cluster, 1_800_000_000.0
        self.core = Core(sources({name}), Policy(), structlog.get_logger())
        for kind in self.core.kinds:
            self.core.receive(kind, Change.LIST_STARTED, b"")
            for item in cluster.list(kind) if kind.name in ("Node", "Pod") else ():
                self.core.receive(kind, Change.PUT, json.dumps(item).encode())
            self.core.receive(kind, Change.LIST_FINISHED, b"")

    def next_call(self):
        while self.core.step(self.now):
            pass
        return self.core.tasks.take()

    def send(self, call):
        reply = self.cluster.send(call.request)
        self.core.tasks.answer(call, reply)
        return reply.status

    def up_to_locking(self):
        while (
            call := self.next_call()
        ).request.method != "PATCH" or "/nodes/" not in call.request.path:
            self.send(call)
        return call

    def carry_on(self):
        for _ in range(10):
            self.now += 1
            while call := self.next_call():
                self.send(call)


@pytest.mark.parametrize("before", [None, timestamp(1_700_000_000)], ids=["free", "expired"])
@pytest.mark.parametrize(
    ("make", "resource", "key"),
    [(node, build.GPU, LOCK), (mlu_node, MLU, "cambricon.com/dsmlu.lock")],
    ids=["nvidia", "cambricon"],
)
def test_of_two_writers_that_race_for_a_lock_exactly_one_wins(cluster, make, resource, key, before):
    cluster.create(make("n", annotations={key: before} if before else None))
    cluster.create(
        [build.pod(name, resources={resource: "1"}, schedulerName=name) for name in "ab"]
    )
    writers = [Writer(cluster, name) for name in "ab"]
    calls = [writer.up_to_locking() for writer in writers]
    with ThreadPoolExecutor(2) as pool:
        statuses = list(pool.map(Writer.send, writers, calls))
    assert sorted(statuses) == [200, 409]
    won = cluster.get("Node", "n")["metadata"]["annotations"][key]
    for writer in writers:
        writer.carry_on()
    assert list(cluster.bound()) == ["ab"[statuses.index(200)]]
    assert cluster.get("Node", "n")["metadata"]["annotations"][key] == won != before

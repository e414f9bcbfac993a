"""Quota by pool, and admission, on the real API server."""

import pytest
import yaml

from gangline.manifests import crds
from tests.engine.placement.test_pools import PRODUCT, jobs, team
from tests.support.build import GPU, group, node, pod
from tests.support.upstream import UPSTREAM, needs_upstream


@pytest.mark.parametrize("whose", ["ours", pytest.param("upstream's", marks=needs_upstream)])
def test_a_queues_status_has_what_it_holds_in_each_pool(cluster, scheduler, whose):
    name = "queues.scheduling.volcano.sh"
    ours = definition = next(crd for crd in crds() if crd["metadata"]["name"] == name)
    if whose != "ours":
        [path] = (UPSTREAM / "crds").rglob("scheduling.volcano.sh_queues.yaml")
        definition = next(filter(None, yaml.load_all(path.read_bytes(), yaml.CSafeLoader)))

    def define(crd):
        versions = {"spec": {"versions": crd["spec"]["versions"]}}
        cluster.patch("customresourcedefinitions", name, versions)

    define(definition)
    try:
        cluster.create(node("n", labels={PRODUCT: "h100"}), team("a", h100={"capability": 4}))
        scheduler()
        cluster.create(jobs("a", 2, gpus=4))

        def allocated():
            return cluster.get("queues", "a").get("status", {}).get("allocated", {})

        cluster.wait_until(lambda: allocated().get(f"{GPU}@h100") == "4")
        assert len(cluster.bound()) == 1
    finally:
        define(ours)


def test_held_room_is_no_pod(cluster, scheduler):
    process = scheduler()
    cluster.create(node("n", cpu=3), group("a", 1, minResources={"cpu": "3"}))
    cluster.create(pod("driver", cpu=1, group="a"))
    cluster.wait_bound(1)
    cluster.create(pod("other", cpu=2))
    cluster.wait_until(lambda: cluster.get("pods", "other")["status"].get("conditions"))
    assert process.metric("gangline_pods") == 2
    cluster.create(pod("executor", cpu=2, group="a"))
    cluster.wait_bound(2)
    assert set(cluster.bound()) == {"driver", "executor"}

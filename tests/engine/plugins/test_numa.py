"""A pod goes only where the kubelet could align its CPUs, and gets devices beside them."""

import pytest

from gangline.formats import config, keys
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.offline.explain.test_answer import explain
from tests.support import cards, dra
from tests.support.build import group, node, nodes, pod
from tests.support.numa import SINGLE, container, pinned, topology
from tests.support.scene import ALL_IN_SLICES, Scene, evicted, nodes_of, plan, reasons_of

ON = Policy(numa_weight=1)
RESTRICTED, BEST = "restricted", "best-effort"
# Each zone has four CPUs free.
HALVES = {"free": "4-7,12-15", "pods": {"r0": "0-3", "r1": "8-11"}}
RUNNING = [pinned("r0", 4, on="n"), pinned("r1", 4, on="n")]
FULL, NEVER, NO_NODE = "InsufficientResources", "NeverFits", "NoMatchingNode"


@pytest.mark.parametrize(
    ("report", "new", "reason"),
    [
        (topology("n", **HALVES), pinned("p", 4), None),
        (topology("n", **HALVES), pinned("p", 6), FULL),
        (topology("n", free=HALVES["free"]), pinned("p", 6), FULL),
        (topology("n", **HALVES), pinned("p", 3, 3), None),
        (topology("n", **HALVES), pinned("p", 3, 3, 2), FULL),
        (topology("n", **HALVES), pinned("p", 1, initContainers=[container("i", 6)]), FULL),
        (topology("n", **HALVES), pinned("p", 10), NEVER),
        (topology("n", **HALVES), pinned("p", "6500m"), None),
        (topology("n", **HALVES), pod("p", cpu=6, annotations={keys.NUMA_POLICY: BEST}), None),
        (topology("n", RESTRICTED, **HALVES), pinned("p", 6), FULL),
        (topology("n", RESTRICTED), pinned("p", 6), None),
        (topology("n", RESTRICTED, zones=3), pinned("p", 10), None),
        (topology("n", BEST, **HALVES), pinned("p", 6, policy=BEST), None),
        (topology("n", "none", **HALVES), pinned("p", 6), None),
        (topology("n", BEST), pinned("p", 1, policy=SINGLE), NO_NODE),
        (
            topology("n", policies={"TopologyManagerPolicy": BEST}),
            pinned("p", 1, policy=BEST),
            NO_NODE,
        ),
        (topology("n"), pinned("p", 8), None),
        (topology("n", resReserved={"cpu": "500m"}), pinned("p", 8), FULL),
        ([], pinned("p", 1, policy=SINGLE), NO_NODE),
        ([], pinned("p", 10), None),
    ],
)
def test_what_a_node_admits(report, new, reason):
    assert reasons_of(plan(node("n"), report, RUNNING, new, policy=ON)).get("p") == reason


def test_it_is_off_until_listed_and_plan_says_what_is_ignored():
    result = plan(node("n"), topology("n"), pinned("p", 10, policy=SINGLE))
    assert nodes_of(result) == {"p": "n"}
    assert "is ignored: the configuration does not list numa-aware" in result.notes[-1]
    text = b"actions: allocate\ntiers: [{plugins: [{name: numa-aware, arguments: {weight: 4}}]}]"
    assert config.read(text, "")[0].numa_weight == 4
    burstable = pod("p", cpu=1, annotations={keys.NUMA_POLICY: SINGLE})
    assert "not Guaranteed" in plan(node("n"), burstable, policy=ON).notes[-1]


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES])
@pytest.mark.parametrize("names_pods", [True, False])
def test_pods_count_once_before_and_after_they_are_reported(names_pods, limits):
    scene = Scene(node("n"), topology("n"), policy=ON, limits=limits)
    assert list(scene.apply([pinned(name, 5) for name in "abc"]).run().bound) == ["a", "b"]
    report = topology("n", free="5-7,13-15", pods={"a": "0-4", "b": "8-12"} if names_pods else {})
    scene.apply(report, [pinned(name, 3) for name in "def"]).run(1)
    assert sorted(scene.bound) == ["a", "b", "d", "e"]
    scene.delete_pods("a", "b", "d", "e").run(1)
    assert sorted(scene.bound) == ["c", "f"]


def test_a_report_wakes_the_pods_that_it_lets_in():
    scene = Scene(node("n"), pinned("p", 2, policy=SINGLE), policy=ON).run()
    assert scene.apply(topology("n")).run(1).bound == {"p": "n"}


def test_a_gang_is_counted_whole():
    gang = [group("g", 5), [pinned(f"g-{i}", 5, group="g") for i in range(5)]]
    cluster = nodes(2), topology("n0"), topology("n1")
    assert set(reasons_of(plan(cluster, gang, policy=ON)).values()) == {NEVER}
    assert len(plan(cluster, node("n2"), topology("n2"), gang, policy=ON).bindings) == 5


def test_best_effort_prefers_fewer_numa_nodes():
    cluster = node("n"), node("z"), topology("n", BEST, **HALVES), topology("z", BEST), RUNNING
    assert nodes_of(plan(cluster, pinned("p", 6), policy=ON)) == {"p": "n"}
    assert nodes_of(plan(cluster, pinned("p", 6, policy=BEST), policy=ON)) == {"p": "z"}


def test_preemption_clears_one_numa_node():
    held = {"a": "0-2", "b": "8-10", "c": "3-5", "d": "11-13"}
    running = [pinned(name, 3, on="n", priority=9 * (name == "a")) for name in held]
    report = topology("n", free="6-7,14-15", pods=held)
    result = plan(node("n"), report, running, pinned("p", 8, priority=5), policy=ON)
    assert (evicted(result), nodes_of(result)) == (["b", "d"], {"p": "n"})


def with_cards(count):
    hosts = cards.node("n", [cards.card(f"z{i // 2}-{i}", numa=i // 2) for i in range(4)])
    return [hosts], lambda name: ([], {"resources": cards.wanted(count)})


def with_devices(count):
    devices = [dra.device(f"z{i // 2}-{i}", {"numaNode": i // 2}) for i in range(4)]
    cluster = [node("n", gpus=0), dra.device_class(), dra.device_slice("n", devices)]
    return cluster, lambda name: (dra.claim(name, dra.ask(count=count)), dra.using(name))


def zones_given(result):
    given = ((each.pod[8:], each.devices) for each in result.bindings)
    return {name: {d["id"].rpartition("/")[2][:2] for d in devices} for name, devices in given}


@pytest.mark.parametrize("kind", [with_cards, with_devices])
@pytest.mark.parametrize(("held", "zone"), [("0-5", "z1"), ("8-13", "z0")])
def test_devices_are_beside_the_cpus(kind, held, zone):
    cluster, asking = kind(2)
    needs, options = asking("p")
    report = topology("n", pods={"r": held}), pinned("r", 6, on="n")
    result = plan(cluster, report, needs, pinned("p", 4, **options), policy=ON)
    assert zones_given(result) == {"p": {zone}}


@pytest.mark.parametrize("kind", [with_cards, with_devices])
def test_cpus_are_counted_where_the_devices_are(kind):
    cluster, asking = kind(2)
    pods = [[asking(name)[0], pinned(name, 3, policy=SINGLE, **asking(name)[1])] for name in "ab"]
    result = plan(cluster, topology("n"), pods, pinned("c", 6, priority=-1), policy=ON)
    assert (zones_given(result), reasons_of(result)) == ({"a": {"z0"}, "b": {"z1"}}, {"c": FULL})


@pytest.mark.parametrize("kind", [with_cards, with_devices])
def test_only_a_pod_that_asks_for_one_numa_node_waits_for_devices_there(kind):
    cluster, asking = kind(3)
    needs, options = asking("p")
    assert plan(cluster, topology("n"), needs, pinned("p", 2, **options), policy=ON).bindings
    strict = pinned("p", 2, policy=SINGLE, **options)
    answer = explain("p", cluster, topology("n"), needs, strict, policy=ON)
    assert "no NUMA node that has both its CPUs and its devices free" in answer.message
    assert "NUMA" in answer.funnels[0].steps[-1].text


@pytest.mark.parametrize(
    ("report", "field"),
    [
        (topology("n", "strict"), "spec.policies"),
        (topology("n", free="7-0"), "spec.numares"),
        (topology("n", free="0-99999"), "spec.numares"),
        (topology("n", pods={"p": "all"}), "spec.podAllocations"),
        (topology("n", zones=9), "spec.cpuDetail"),
        (topology("n", cpuDetail={}), "spec.cpuDetail"),
        (topology("n", cpuDetail={"first": {}}), "spec.cpuDetail"),
    ],
)
def test_a_bad_report_names_its_field(report, field):
    with pytest.raises(InvalidError, match=field):
        Scene(report)

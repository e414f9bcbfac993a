"""Shares together with quotas, queues, gangs and preemption."""

import pytest

from tests.engine.plugins.gpushare.test_plugin import POLICY, cards_of, holder, quota, waits
from tests.support import build
from tests.support.build import GPU
from tests.support.cards import (
    CORES,
    MEMORY,
    MLU,
    MLU_CORES,
    MLU_MEMORY,
    card,
    container,
    mig_card,
    mlu_node,
    node,
    pod,
    wanted,
)
from tests.support.scene import Scene, evicted, nodes_of, plan, reasons_of


def test_two_cards_are_charged_twice_and_every_quota_must_hold():
    scene = Scene(
        node("n", 2), quota("loose", memory=9000), quota(memory=3000), pod("p", 2, 2048, 20)
    )
    assert scene.run().why("p") == (
        "NamespaceQuota: no node fits: 1 node where the pod would take 4096 nvidia.com/gpumem, "
        "and ResourceQuota default/q has 3000 left (ResourceQuotaNotFit)"
    )
    assert "p" in scene.apply(quota(memory=4096, cores=40)).run().bound
    charged = scene.engine.queues.allocated("default")
    assert (charged[MEMORY], charged[CORES], charged[GPU]) == (4096_000, 40_000, 400)


@pytest.mark.parametrize(
    ("limit", "resources", "fit"),
    [
        pytest.param(quota(memory=9000), wanted(percent=25), 2, id="a percentage is resolved"),
        pytest.param(quota(cores=199), wanted(), 1, id="a whole card has all its cores"),
        pytest.param(quota(cores=0), wanted(1, 1, 1), 0, id="zero blocks"),
        pytest.param(quota(mlu=50), {MLU: "1", MLU_MEMORY: "20", MLU_CORES: "1"}, 2, id="units"),
    ],
)
def test_a_quota_stops_the_pods_beyond_it_and_no_other_namespace(limit, resources, fit):
    pods = [build.pod(f"p{i}", resources=resources) for i in range(3)]
    other = build.pod("other", resources=resources, namespace="other")
    result = plan(node("n", 4), mlu_node("m"), limit, pods, other)
    assert len(result.bindings) == fit + 1
    assert set(reasons_of(result).values()) == {"NamespaceQuota"}


def test_a_gang_that_would_pass_its_quota_leaves_it_untouched():
    job = build.gang("g", 3, resources=wanted(1, 2000))
    result = plan(node("n"), quota(memory=5000), job, pod("p", 1, 5000))
    assert list(nodes_of(result)) == ["p"]


def test_a_large_gang_beyond_its_quota_is_told_so_without_a_search():
    job = build.gang("g", 70, resources=wanted(1, 100))
    result = plan(node("n", 8), build.node("plain"), quota(memory=6900), job)
    assert set(reasons_of(result).values()) == {"NamespaceQuota"}


@pytest.mark.parametrize(
    "share", [wanted(1, 4096), wanted(percent=25), wanted(1, 100, 25)], ids=str
)
def test_a_queue_pays_for_a_share_as_a_fraction_of_a_card(share):
    pods = [build.pod(f"p{i}", resources=share, queue="q") for i in range(5)]
    result = plan(node("n", 4), build.queue("q", capability={GPU: "1"}), pods)
    assert "this gang needs 0.25" in waits(result)


def test_a_share_goes_to_a_card_on_which_its_queue_can_afford_it():
    shared = [node("a", [card("a", 16000)]), node("b", [card("b", 80000), card("c", 16000)])]
    job = build.gang("g", 5, resources=wanted(1, 16000), spec={"queue": "q"})
    result = plan(shared, build.queue("q", capability={GPU: "1"}), job)
    assert [fill.shares for fill in result.cards] == [0, 5, 0]


def test_a_pod_over_its_quota_sleeps_while_other_pods_start():
    scene = Scene(node("n"), quota(memory=100), pod("p", 1, 200)).run()
    assert scene.apply(build.pod("other", cpu=1)).run().decisions == 2


def test_a_group_of_shares_is_not_admitted_by_its_slots():
    minimum = {"queue": "q", "minResources": wanted(4, 16384)}
    job = build.gang("g", 4, resources=wanted(1, 4096), spec=minimum)
    assert len(plan(node("n"), build.queue("q", capability={GPU: "1"}), job).bindings) == 4


def test_queues_share_cards_rather_than_slots_and_reclaim_them():
    queues = [build.queue(name) for name in "ab"]
    scene = Scene(node("n", 2), queues, [pod(f"a-{i}", 1, 8192, queue="a") for i in range(4)]).run()
    assert scene.engine.queues.capacity[GPU] == 2000
    scene.apply([pod(f"b-{i}", 1, 8192, queue="b") for i in range(4)])
    for _ in range(4):
        scene.run(after=5).reap()
    assert scene.running == {"a": 2, "b": 2}


def test_a_gang_of_shares_starts_whole_in_one_domain_or_not_at_all():
    racks = [build.hypernode("small", 1, nodes=["a"]), build.hypernode("big", 1, nodes=["b", "c"])]
    rack = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
    gangs = [build.gang(name, 3, resources=wanted(percent=50), spec=rack) for name in "gh"]
    placed = nodes_of(plan(map(node, "abc"), racks, gangs))
    assert sorted(placed) == ["g-0", "g-1", "g-2"]
    assert set(placed.values()) == {"b", "c"}


def test_a_gang_backtracks_over_the_cards_of_its_pods():
    result = plan(node("n", 3), build.gang("g", 3, resources=wanted(2, percent=50)))
    assert [fill.shares for fill in result.cards] == [2, 2, 2]


def test_a_gang_leaves_a_card_to_the_member_that_names_it():
    named = [{"nvidia.com/use-gpuuuid": ids} for ids in ("a,b", "b,c", "a,b")]
    pods = [pod(f"p{i}", group="g", annotations=ids) for i, ids in enumerate(named)]
    assert cards_of(plan(node("n", list(map(card, "abc"))), build.group("g", 3), pods), "p1") == [
        "c"
    ]


def test_a_pod_backtracks_over_the_cards_of_its_containers():
    containers = [container(f"c{i}", 1, size) for i, size in enumerate((7, 7, 5, 5, 4, 4))]
    pods = build.pod("p", containers=containers, annotations={POLICY: "binpack"})
    result = plan(node("n", [card("a", 16), card("b", 16)]), pods)
    assert [fill.memory_mib for fill in result.cards] == [16, 16]


@pytest.mark.parametrize(
    ("cards", "containers", "most"),
    [
        ([card("a"), card("b", 1000)], [container("c", 2, 1000)], 1),
        (3, [container("c", 1), container("d", 1)], 1),
    ],
)
def test_a_gang_that_empty_cards_cannot_hold_is_told_so(cards, containers, most):
    result = plan(node("n", cards), build.gang("g", most + 1, containers=containers))
    assert set(reasons_of(result).values()) == {"NeverFits"}


def test_a_percentage_goes_to_a_card_on_which_the_quota_allows_it():
    shared = node("n", [card("a", 80000), card("b", 16000)])
    assert cards_of(plan(shared, quota(memory=9000), pod("p", percent=50))) == ["b"]


@pytest.mark.parametrize(("cores", "pods"), [(None, 7), (50, 4)])
def test_the_partitions_of_one_card_cost_one_card_whatever_cores_they_name(cores, pods):
    job = build.gang("g", pods, resources=wanted(1, 100, cores), spec={"queue": "q"})
    result = plan(node("n", [mig_card("a")]), build.queue("q", capability={GPU: "1"}), job)
    assert len(result.bindings) == pods


def test_a_guarantee_of_card_memory_keeps_that_much_from_other_queues():
    guaranteed = build.queue("q", guarantee={"resource": {MEMORY: "6000"}})
    result = plan(node("n"), guaranteed, [pod(f"p{i}", 1, 5000) for i in range(3)])
    assert f"may use only 384 {MEMORY} more" in waits(result)


def test_preemption_frees_shares_on_one_card_and_no_more():
    held = [holder("a", 12288), holder("a", 2000), holder("b", 6000), holder("b", 6001)]
    result = plan(node("n", [card("a"), card("b")]), held, pod("p", 1, 14000, priority=10))
    assert (evicted(result), cards_of(result)) == (["on-a-12288"], ["a"])


def test_preemption_makes_room_for_all_of_a_pods_containers():
    held = [holder("n-0", memory) for memory in (4000, 4001, 4002)]
    containers = [container(name, 1, 4000) for name in "ab"]
    result = plan(node("n"), held, build.pod("p", containers=containers, priority=10))
    assert (len(result.evictions), cards_of(result)) == (1, ["n-0", "n-0"])


def test_a_gang_that_keeps_to_numa_nodes_evicts_one_pod_for_each_of_its_own():
    names = [f"n{i}" for i in range(4)]
    shared = [node(n, [card(f"{n}-{i}", numa=i // 4) for i in range(8)]) for n in names]
    taken = [(n, i) for n in names for i in range(8) if i % 4]
    held = [pod(f"{n}-{i}", 1, 9000, on=n, holds=f"{n}-{i},NVIDIA,9000,0:;") for n, i in taken]
    options = {"annotations": {"nvidia.com/numa-bind": "true"}, "spec": {"priorityClassName": "hi"}}
    job = build.gang("g", 6, resources=wanted(2), **options)
    result = plan(shared, held, build.priority_class("hi", 9), job)
    assert (len(result.evictions), len(result.bindings)) == (6, 6)


def test_nothing_is_evicted_when_no_one_card_can_be_cleared():
    held = [holder(on, 6000, priority=10) for on in "ab"] + [holder(on, 9000) for on in "ab"]
    result = plan(node("n", [card("a"), card("b")]), held, pod("p", 1, 12000, priority=10))
    assert (evicted(result), result.bindings) == ([], [])


def test_freed_shares_are_kept_for_the_pod_that_they_were_freed_for():
    scene = Scene(node("n"), holder("n-0", 12288), pod("high", 1, 12288, priority=10)).run()
    assert scene.victims == ["on-n-0-12288"]
    scene.apply(pod("low", 1, 8000)).run().reap()
    assert list(scene.run().bound) == ["high"]


def test_volcanos_spread_policy_keeps_a_group_on_distinct_cards():
    room = {f"volcano.sh/vgpu-{name}": "9999" for name in ("number", "memory", "cores")}
    register = "".join(f"{name},10,24576,NVIDIA-A10,true,hami-core:" for name in "ab")
    shared = build.node(
        "n", resources=room, annotations={"volcano.sh/node-vgpu-register": register}
    )
    share = {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "100"}
    apart = {"volcano.sh/vgpu-podgroup-policy": "spread"}
    result = plan(shared, build.gang("g", 3, minimum=2, resources=share, annotations=apart))
    assert [binding.devices[0]["id"] for binding in result.bindings] == ["a", "b"]
    assert len(result.pending) == 1

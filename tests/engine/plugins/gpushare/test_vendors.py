"""Each vendor's own rules for which cards a pod may have, and which are best."""

import json
import re

import pytest

from gangline.formats.documents import Document
from gangline.formats.hami import allocations
from gangline.formats.hami.config import read_device_config, with_flags
from gangline.formats.hami.hooks.base import Given
from gangline.formats.hami.vendors import DEFAULT_VENDORS
from gangline.model.errors import InvalidError
from gangline.model.nodes import Node
from gangline.model.pods import held_in
from gangline.model.policy import Policy
from gangline.offline import plan as planner
from gangline.offline.loading.load import load
from tests.support import build, cards
from tests.support.scene import START, evicted, nodes_of
from tests.support.vendors import (
    ascend_node,
    enflame_node,
    kunlun_node,
    mthreads_node,
    neuron_node,
    sgpu_node,
    vastai_node,
    xpu_node,
)

B3, C = "huawei.com/Ascend910B3", "huawei.com/Ascend910C"
XPU, VXPU, VA = "kunlunxin.com/xpu", "kunlunxin.com/vxpu", "vastaitech.com/va"
NEURON, SGPU, DRS = "aws.amazon.com/neuron", "metax-tech.com/sgpu", "enflame.com/drs-gcu"
SOFT = {"huawei.com/vnpu-mode": "hami-core"}
CARD_POLICY, NODE_POLICY = "hami.io/gpu-scheduler-policy", "hami.io/node-scheduler-policy"


def plan(*manifests, vendors=DEFAULT_VENDORS):
    documents = [Document("test", "", body) for body in build.flatten(manifests)]
    return planner.make(documents, Policy(), START, vendors)


def asking(amounts, name="p", **options):
    """The pod named a goes first, whatever its size."""
    options |= {"priority": 1} if name == "a" else {}
    return build.pod(name, resources={key: str(n) for key, n in amounts.items()}, **options)


def outcome(result, name="p"):
    """The numbers at the ends of the pod's cards' ids, or else why it waits."""
    for binding in result.bindings:
        if binding.pod == f"default/{name}":
            return sorted(int(re.search(r"\d+$", device["id"])[0]) for device in binding.devices)
    return next(f"{p.reason}: {p.message}" for p in result.pending if p.pod == f"default/{name}")


def expect(got, expected):
    assert expected in got if isinstance(expected, str) else got == expected


def holders(resource, busy, node="n", **options):
    """Running pods, each with one whole card."""
    vendor = DEFAULT_VENDORS.by_resource[resource]
    prefix = f"{node}-{vendor.counted.infix}-" if vendor.counted else "m" * (resource == SGPU)
    held = {
        i: {vendor.allocated_key: f"{prefix}{i},x,0,{3 * (resource == NEURON)}:;"} for i in busy
    }
    return [
        asking({resource: 1}, f"{node}-{i}", on=node, annotations=held[i], **options) for i in busy
    ]


HALVES = [0] * 4 + [1] * 4
TRN = neuron_node("trn1.32xlarge", 16)


@pytest.mark.parametrize(
    ("host", "resource", "busy", "count", "expected"),
    [
        pytest.param(ascend_node("910B3", HALVES), B3, [0], 4, [4, 5, 6, 7], id="a free network"),
        pytest.param(ascend_node("910B3", HALVES), B3, [4], 2, [5, 6], id="the tightest network"),
        pytest.param(ascend_node("910B3", HALVES), B3, [0], 5, [1, 4, 5, 6, 7], id="two networks"),
        pytest.param(ascend_node("910C", HALVES), C, [0, 3], 2, [4, 5], id="a whole module"),
        pytest.param(ascend_node("910C", HALVES), C, [0, 3, 5], 4, "TopologyNotFit", id="halves"),
        pytest.param(ascend_node("910C", HALVES), C, [4], 1, [5], id="one card, beside another"),
        pytest.param(ascend_node("910C", HALVES), C, [], 3, "Invalid", id="an odd number"),
        pytest.param(vastai_node("abab"), VA, [], 2, [0, 2], id="dies of one board"),
        pytest.param(sgpu_node([0, 1, 1, 1, 2, 2]), SGPU, [], 2, [4, 5], id="a link zone"),
        pytest.param(kunlun_node(), XPU, [0], 4, [4, 5, 6, 7], id="a wing"),
        pytest.param(kunlun_node(), XPU, [5], 2, [4, 6], id="the tighter wing"),
        pytest.param(kunlun_node(), XPU, [0, 1, 4], 1, [5], id="one card breaks no pair"),
        pytest.param(kunlun_node(), XPU, [0, 1, 3, 4, 5, 7], 2, [2, 6], id="a link across"),
        pytest.param(kunlun_node(), XPU, [0, 1, 3, 4, 5, 6], 2, "TopologyNotFit", id="no link"),
        pytest.param(kunlun_node(), XPU, [0, 5], 4, [2, 3, 6, 7], id="two links across"),
        pytest.param(kunlun_node(), XPU, [], 8, list(range(8)), id="both wings"),
        pytest.param(kunlun_node(), XPU, [], 3, "is not one of 1, 2, 4, 8", id="three"),
        pytest.param(neuron_node(), NEURON, [1], 3, [2, 3, 4], id="a run on a ring"),
        pytest.param(TRN, NEURON, [1], 4, [4, 5, 6, 7], id="an aligned block"),
        pytest.param(TRN, NEURON, [1, 9], 8, "InsufficientResources", id="no block is free"),
        pytest.param(TRN, NEURON, [], 2, "NeverFits", id="no block is of that size"),
    ],
)
def test_several_cards_are_linked(host, resource, busy, count, expected):
    expect(outcome(plan(host, holders(resource, busy), asking({resource: count}))), expected)


@pytest.mark.parametrize(("policy", "expected"), [("spread", [2, 3]), ("binpack", [4, 5])])
def test_a_pods_policy_picks_among_the_groups_that_have_enough_cards(policy, expected):
    def share(count, name, **options):
        amounts = {SGPU: count, "metax-tech.com/vcore": 20, "metax-tech.com/vmemory": 4}
        return asking(amounts, name, **options)

    key = DEFAULT_VENDORS.by_resource[SGPU].allocated_key
    held = [share(1, f"old-{i}", on="n", annotations={key: f"m{i},x,4096,20:;"}) for i in (0, 4, 5)]
    pod = share(2, "p", annotations={CARD_POLICY: policy})
    assert outcome(plan(sgpu_node([1, 1, 2, 2, 3, 3]), held, pod)) == expected


def test_preemption_frees_cards_that_are_wired_together():
    classes = [build.priority_class(name, value) for name, value in (("mid", 5), ("high", 9))]
    cheap, dear = holders(XPU, [0, 5]), holders(XPU, [1, 2, 3, 6, 7], priorityClassName="mid")
    urgent = asking({XPU: 2}, priorityClassName="high")
    assert evicted(plan(kunlun_node(), classes, cheap, dear, urgent)) in (["n-0"], ["n-5"])
    cheap, dear = holders(XPU, [1]), holders(XPU, [0, 2, 3, 5, 6, 7], priorityClassName="high")
    assert evicted(plan(kunlun_node(), classes, cheap, dear, urgent)) == []


def test_a_node_with_a_free_network_beats_a_fuller_one():
    hosts = [ascend_node("910B3", HALVES, name) for name in "ab"]
    result = plan(hosts, holders(B3, [0, 1, 4, 5], "a"), holders(B3, [0], "b"), asking({B3: 4}))
    assert nodes_of(result) == {"p": "b"}


@pytest.mark.parametrize(("aware", "expected"), [("true", "b"), ("false", "a")])
def test_metax_ranks_nodes_by_link_zones_only_if_asked(aware, expected):
    hosts = [sgpu_node([1, 2], "a"), sgpu_node([1, 1], "b")]
    pod = asking({SGPU: 2}, annotations={"metax-tech.com/sgpu-topology-aware": aware})
    assert nodes_of(plan(hosts, pod)) == {"p": expected}


@pytest.mark.parametrize(("policy", "expected"), [("", "b"), ("binpack", "b"), ("spread", "c")])
def test_metax_nodes_go_by_their_plugins_ratings(policy, expected):
    def rated(name, loss, score):
        ratings = {"losses": loss, "scores": score}
        said = {
            f"metax-tech.com/gpu.topology.{k}": json.dumps({"2": n}) for k, n in ratings.items()
        }
        return build.node(name, gpus=0, resources={"metax-tech.com/gpu": "4"}, annotations=said)

    hosts = [rated("a", 200, 100), rated("b", 100, 100), rated("c", 300, 110)]
    pod = asking({"metax-tech.com/gpu": 2}, annotations={NODE_POLICY: policy})
    assert nodes_of(plan(hosts, pod)) == {"p": expected}


def test_under_mutex_a_board_with_a_busy_die_is_not_idle():
    pod = asking({VA: 1}, annotations={CARD_POLICY: "mutex"})
    assert outcome(plan(vastai_node("bbaa"), holders(VA, [2]), pod))[0] < 2
    assert "ExclusiveDevice" in outcome(plan(vastai_node("aa"), holders(VA, [0]), pod))


def sgpu(name, kind, cores=30):
    key = "app-class" if kind.endswith("line") else "qos-policy"
    said = {f"metax-tech.com/sgpu-{key}": kind} if kind else {}
    amounts = {SGPU: 1, "metax-tech.com/vcore": cores, "metax-tech.com/vmemory": 4}
    return asking(amounts, name, annotations=said)


@pytest.mark.parametrize(
    ("first", "second", "fits"),
    [
        ("", "best-effort", True),
        ("fixed-share", "fixed-share", True),
        ("fixed-share", "burst-share", False),
        ("fixed-share", "", False),
        ("", "online", False),
        ("", "offline", False),
        ("offline", "", False),
        ("offline", "offline", True),
        ("offline", "online", True),
        ("online", "offline", False),
        ("online", "online", True),
    ],
)
def test_pods_on_a_metax_card_agree_on_qos_and_class(first, second, fits):
    got = outcome(plan(sgpu_node(), sgpu("a", first), sgpu("p", second)))
    expect(got, [0] if fits else "CardNotFoundCustomFilterRule")


def test_an_online_pod_needs_no_free_cores():
    assert outcome(plan(sgpu_node(), sgpu("a", "offline", 100), sgpu("p", "online"))) == [0]


def test_an_online_pod_suspends_offline_ones_only_as_a_last_resort():
    def running(name, kind, card, memory_mib):
        pod = sgpu(name, kind)
        held = {"hami.io/metax-sgpu-devices-allocated": f"{card},Metax-SGPU,{memory_mib},0:;"}
        pod["metadata"]["annotations"] |= held
        return pod | {"spec": pod["spec"] | {"nodeName": "n"}}

    others = [running("batch", "offline", "m0", 4096), running("live", "online", "m1", 50000)]
    assert outcome(plan(sgpu_node((0, 0)), others, sgpu("p", "online"))) == [1]


def containers(*asks):
    listed = [{key: str(n) for key, n in amounts.items()} for amounts in asks]
    return build.pod(
        "p", containers=[build.container(f"c{i}", resources=r) for i, r in enumerate(listed)]
    )


def slice_of(memory):
    return {VXPU: 1, f"{VXPU}-memory": memory}


def mthreads(memory, cores=4):
    amounts = {"vgpu": 1, "sgpu-memory": memory, "sgpu-core": cores}
    return {f"mthreads.com/{name}": n for name, n in amounts.items()}


def soft(name, cores, count=1):
    return asking({B3: count, f"{B3}-memory": 1000, f"{B3}-core": cores}, name, annotations=SOFT)


SOFT_NODE = ascend_node("910B3", [None] * 2, **{"hami-vnpu-core": "true"})
CORE = {f"{NEURON}core": 1}


@pytest.mark.parametrize(
    ("host", "pods", "expected"),
    [
        (xpu_node(1), [asking(slice_of(100), "a"), asking(slice_of(24576))], [0]),
        (xpu_node(1), [asking(slice_of(49152), "a"), asking(slice_of(100))], "CustomFilterRule"),
        (xpu_node(2), [containers(slice_of(100), slice_of(49152))], [0, 1]),
        (xpu_node(1), [asking(slice_of(98305))], "Invalid"),
        (mthreads_node(), [containers(mthreads(32), mthreads(64))], [0, 0]),
        (mthreads_node(), [containers(mthreads(64), mthreads(64))], "NeverFits"),
        (mthreads_node(1), [asking(mthreads(2, 13), "a"), asking(mthreads(2))], "InsufficientCore"),
        (mthreads_node(), [asking(mthreads(3))], "is not one of 2, 4"),
        (enflame_node(1), [asking({DRS: 3}, "a"), asking({"enflame.com/gcu-core": 40})], [0]),
        (
            enflame_node(1),
            [asking({DRS: 1}, "a"), asking({"enflame.com/gcu-memory": 21000})],
            "InsufficientMemory",
        ),
        (enflame_node(), [asking({DRS: 2})], "ModeNotFit"),
        (neuron_node(), [asking(CORE, "a"), asking(CORE)], [0]),
        (neuron_node(), [asking(CORE, "a"), asking({NEURON: 1})], [1]),
        (neuron_node(), [asking({f"{NEURON}core": 3})], "neither 1 nor even"),
        (SOFT_NODE, [soft("a", 60, 2), soft("p", 40, 2)], [0, 1]),
        (SOFT_NODE, [soft("a", 60, 2), soft("p", 41)], "InsufficientCore"),
        (ascend_node("910B3", [None]), [soft("p", 1)], "CardTypeMismatch"),
        (
            SOFT_NODE,
            [asking({B3: 1, f"{B3}-core": 1})],
            "needs the annotation huawei.com/vnpu-mode",
        ),
        (sgpu_node(), [sgpu("p", "Fixed")], "Invalid"),
    ],
)
def test_a_card_is_shared_by_its_vendors_rules(host, pods, expected):
    expect(outcome(plan(host, pods)), expected)


@pytest.mark.parametrize(("said", "expected"), [({}, [0]), ({"hami-vnpu-core": "no"}, "Mismatch")])
def test_a_node_overrules_the_config_on_soft_splitting(said, expected):
    vendors, _ = read_device_config({"vnpus": {"hamiVnpuCore": True}})
    host = ascend_node("910B3", [None], **said)
    expect(outcome(plan(host, soft("p", 1), vendors=vendors)), expected)


def test_both_of_kunluns_lists_of_ids_apply():
    lists = {"hami.io/use-xpu-uuid": "x1,x2", "baidu.com/use-gpuuuid": "x2,x3"}
    assert outcome(plan(xpu_node(), asking({VXPU: 1}, annotations=lists))) == [2]


def geometry(name, *kinds):
    listed = [{"name": f"{gib}gb", "memory": gib * 1024, "count": n} for gib, n in kinds]
    return {"group": name, "geometries": listed}


GEOMETRIES = [geometry("group1", (5, 7)), geometry("group2", (10, 3), (5, 1))]
VOLCANO_CONFIG = {
    "resourceCountName": "volcano.sh/vgpu-number",
    "knownMigGeometries": [{"models": ["A100"], "allowedGeometries": GEOMETRIES}],
}
VOLCANO_MIG = build.node(
    "n",
    gpus=0,
    resources={f"volcano.sh/vgpu-{name}": "99999" for name in ("number", "memory", "cores")},
    annotations={"volcano.sh/node-vgpu-register": "GPU-0,7,40960,NVIDIA-A100,true,mig:"},
)


@pytest.mark.parametrize(
    ("held", "memory", "expected"),
    [
        pytest.param([], 1000, "GPU-0[group1-0]", id="the first geometry"),
        pytest.param([], 6000, "GPU-0[group2-0]", id="the first with an instance so large"),
        pytest.param(["group1-0"], 6000, None, id="a card keeps its geometry"),
        pytest.param(["group2-0"], 1000, "GPU-0[group2-3]", id="its smallest instance"),
        pytest.param(["group2-0", "group2-3"], 1000, "GPU-0[group2-1]", id="or a larger one"),
        pytest.param(["unknown-0"], 1000, None, id="an unknown geometry closes the card"),
    ],
)
def test_volcanos_plugin_cuts_mig_cards_in_fixed_geometries(held, memory, expected):
    vendors, warnings = read_device_config({"nvidia": VOLCANO_CONFIG})
    assert not warnings
    olds = [
        asking(
            {"volcano.sh/vgpu-memory": 100},
            f"old-{place}",
            on="n",
            annotations={"volcano.sh/vgpu-ids-new": f"GPU-0[{place}],NVIDIA,100,0:"},
        )
        for place in held
    ]
    manifests = [VOLCANO_MIG, *olds, asking({"volcano.sh/vgpu-memory": memory})]
    documents = [Document("test", "", body) for body in manifests]
    engine = load(documents, Policy(), START, vendors).engine
    placed = [
        info for decision in iter(lambda: engine.decide(START), None) for info in decision.placed
    ]
    written = []
    for info in placed:
        ask, own = info.pod.shape.cards, engine.ledger.all(Node)["n"].cards.cards
        given = Given(
            "n", {card.id: card for card in own}, held_in(info.booking.grants).shares, ask, 0
        )
        written.append(allocations.allocation(ask.protocol, given)["volcano.sh/vgpu-ids-new"])
    assert [text.partition(",")[0] for text in written] == [expected] * bool(expected)


def test_a_mig_card_without_geometries_is_named():
    assert any("knownMigGeometries" in note for note in plan(VOLCANO_MIG).notes)


@pytest.mark.parametrize(
    ("policies", "selector", "own", "expected"),
    [
        ({}, "", {}, "a-0"),
        ({CARD_POLICY: "spread"}, "", {}, "a-1"),
        ({CARD_POLICY: "spread"}, "", {CARD_POLICY: "binpack"}, "a-0"),
        ({NODE_POLICY: "spread"}, "", {}, "b-0"),
        ({NODE_POLICY: "spread"}, "", {NODE_POLICY: "binpack"}, "a-0"),
        ({}, "gpu=on", {}, "b-0"),
    ],
)
def test_the_clusters_policies_hold_for_pods_without_their_own(policies, selector, own, expected):
    hosts = [cards.node("a", 2), cards.node("b", 2, labels={"gpu": "on"})]
    old = cards.pod("old", 1, 4000, on="a", holds="a-0,NVIDIA,4000,0:;")
    vendors = with_flags(DEFAULT_VENDORS, policies, selector)
    result = plan(hosts, old, cards.pod("p", 1, 4000, annotations=own), vendors=vendors)
    assert result.bindings[0].devices[0]["id"] == expected


@pytest.mark.parametrize(
    ("policies", "selector", "flag"),
    [({CARD_POLICY: "best"}, "", "--gpu-scheduler-policy"), ({}, "gpu", "--node-label-selector")],
)
def test_a_bad_flag_is_named(policies, selector, flag):
    with pytest.raises(InvalidError, match=flag):
        with_flags(DEFAULT_VENDORS, policies, selector)

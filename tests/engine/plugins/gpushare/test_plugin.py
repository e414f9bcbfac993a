import json

import pytest

from tests.support import build
from tests.support.build import GPU
from tests.support.cards import (
    ALLOCATED,
    CORES,
    LINKS,
    MEMORY,
    MLU,
    MLU_CORES,
    MLU_MEMORY,
    REGISTER,
    card,
    container,
    mig_card,
    mlu_node,
    node,
    pod,
)
from tests.support.scene import Scene, nodes_of, plan

POLICY = "hami.io/gpu-scheduler-policy"
MIG = "hami.io/vgpu-mig-allocations"


def cards_of(result, name="p"):
    bindings = {binding.pod: binding.devices for binding in result.bindings}
    assert f"default/{name}" in bindings, result.pending
    return [device["id"] for device in bindings[f"default/{name}"]]


def waits(result):
    (pending,) = result.pending
    return f"{pending.reason}: {pending.message}"


def holder(on, memory, cores=0, **options):
    """A running pod on a card, which is on node n."""
    holds = f"{on},NVIDIA,{memory},{cores}:;"
    return pod(f"on-{on}-{memory}", 1, memory, cores, on="n", holds=holds, **options)


def quota(name="q", **hard):
    names = {"memory": MEMORY, "cores": CORES, "mlu": MLU_MEMORY}
    spec = {"hard": {f"limits.{names[key]}": str(value) for key, value in hard.items()}}
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": name, "namespace": "default"},
        "spec": spec,
    }


@pytest.mark.parametrize(
    ("one", "held", "asked", "annotations", "expected"),
    [
        (card("a", health=False), [], (1, 1), {}, "InsufficientResources CardNotHealth"),
        (card("cordoned"), [], (1, 1), {}, "InsufficientResources CardCordoned"),
        (card("a"), [], (2, 1), {}, "NeverFits NodeInsufficientDevice"),
        (card("a"), [], (1, 16385), {}, "NeverFits CardInsufficientMemory"),
        (card("a"), [], (1,), {"nvidia.com/vgpu-mode": "mig"}, "NoMatchingNode CardTypeMismatch"),
        (card("a"), [], (1,), {"nvidia.com/nouse-gpuuuid": "a"}, "NoMatchingNode CardUuidMismatch"),
        (card("a"), [(9000,)], (1, 9000), {}, "InsufficientResources CardInsufficientMemory"),
        (card("a"), [(1, 60)], (1, 1, 41), {}, "InsufficientResources CardInsufficientCore"),
        (card("a"), [(1, 100)], (1, 1), {}, "InsufficientResources CardComputeUnitsExhausted"),
        (card("a"), [(1,)], (1, 1, 100), {}, "InsufficientResources ExclusiveDevice"),
        (card("a"), [(1,)], (1, 1), {POLICY: "mutex"}, "InsufficientResources ExclusiveDevice"),
        (mig_card("a", "1g.5gb"), [], (1, 20000), {}, "NeverFits CardMigTopologyInfeasible"),
        (mig_card("a", "1g.5gb"), [], (1, None, None, 50), {}, "NeverFits CardMigTopology"),
    ],
)
def test_a_card_that_does_not_fit_says_why(one, held, asked, annotations, expected):
    shared = node("n", [one], annotations={"hami.io/device-cordon": "x, cordoned"})
    holders = [holder("a", *amounts) for amounts in held]
    text = waits(plan(shared, holders, pod("p", *asked, annotations=annotations)))
    reason, misfit = expected.split()
    assert text.startswith(reason)
    assert misfit in text


def test_a_card_takes_no_more_pods_than_it_has_slots():
    shared = node("n", [card("a", count=2), card("b", health=False)])
    assert "CardTimeSlicingExhausted" in waits(plan(shared, [pod(f"p{i}", 1, 1) for i in range(3)]))


@pytest.mark.parametrize(
    ("allow", "deny", "expected"),
    [
        pytest.param(" v100, t4", "", ["t4", "v100"], id="allowed"),
        pytest.param("", "A10", ["t4", "v100"], id="denied by part of the name"),
        pytest.param("A10,T4", "a100", ["a10", "t4"], id="both"),
        pytest.param(" ", ",", ["a10", "a100", "t4", "v100"], id="blank"),
    ],
)
def test_model_filters(allow, deny, expected):
    models = [card(name, type=f"NVIDIA {name.upper()}") for name in ("a10", "a100", "t4", "v100")]
    filters = {"nvidia.com/use-gputype": allow, "nvidia.com/nouse-gputype": deny}
    result = plan(node("n", models), [pod(f"p{i}", annotations=filters) for i in range(4)])
    assert sorted(binding.devices[0]["id"] for binding in result.bindings) == expected


@pytest.mark.parametrize("cluster", [[], [build.node("n")], [node("n"), mlu_node("m")]])
@pytest.mark.parametrize(
    "amounts",
    [
        *({GPU: "1", MEMORY: value} for value in ("1.5", "-1", "16Gi")),
        *({GPU: "1", CORES: value} for value in ("101", "-1")),
        *({GPU: value} for value in ("-1", "2147483648")),
        {MLU: "1", MLU_MEMORY: "8388608"},
        {MLU: "1", MLU_CORES: "101"},
    ],
    ids=str,
)
def test_a_bad_request_is_invalid_on_any_cluster_and_stops_no_other_pod(cluster, amounts):
    resource, value = list(amounts.items())[-1]
    result = plan(
        cluster, build.node("cpu", gpus=0), build.pod("p", resources=amounts), build.pod("fine")
    )
    assert waits(result).startswith(
        f"Invalid: spec.containers[0].resources.limits[{resource}]: {value} "
    )
    assert list(nodes_of(result)) == ["fine"]


def test_one_percent_of_a_tiny_card_is_still_a_limit():
    (binding,) = plan(node("n", [card("a", 50)]), pod("p", percent=1)).bindings
    assert binding.devices[0]["memoryMiB"] == 1


def test_a_count_of_zero_gets_no_card_and_pays_nothing():
    assert cards_of(plan(node("n"), quota(memory=0), pod("p", 0, 3000, 30))) == []


def test_only_whole_cards_go_to_a_node_that_shares_none():
    result = plan(build.node("n"), pod("share", 1, 100), pod("whole", 2))
    assert cards_of(result, "whole") == []
    assert "without nvidia.com/gpu cards registered for sharing" in waits(result)


def test_a_node_with_a_bad_registration_gives_no_cards_but_takes_other_pods():
    result = plan(node("n", annotations={REGISTER: "[{"}), pod("p"), build.pod("cpu", cpu=1))
    assert nodes_of(result) == {"cpu": "n"}
    assert result.notes[0].startswith(f"node n: {REGISTER} is invalid")


def test_mig_cards_of_a_plugin_that_lists_no_profiles_are_reported():
    result = plan(node("n", [card("a", mode="mig"), card("b")]), pod("p", 1, 100))
    assert cards_of(result) == ["b"]
    assert "lists no migProfiles" in result.notes[0]


def test_what_a_node_advertises_of_memory_or_cores_is_respected():
    shared = mlu_node("n", 2)
    shared["status"]["allocatable"][MLU_CORES] = "100"
    pods = [
        build.pod(f"p{i}", resources={MLU: "1", MLU_MEMORY: "1", MLU_CORES: "60"}) for i in "ab"
    ]
    assert f"without 60 {MLU_CORES} free" in waits(plan(shared, pods))


@pytest.mark.parametrize(
    ("stages", "memory"),
    [
        pytest.param("app 3000, app 4000", 7000, id="app containers add up"),
        pytest.param("init 9000, init 12000, app 8000", 12000, id="init containers take turns"),
        pytest.param("sidecar 3000, app 4000", 7000, id="a sidecar lasts"),
        pytest.param("sidecar 3000, init 9000, app 1000", 12000, id="and runs beside later ones"),
        pytest.param("init 16000, sidecar 3000, app 1000", 16000, id="but not earlier ones"),
        pytest.param("sidecar 3000, init 16000, app 1000", None, id="so this does not fit"),
    ],
)
def test_a_pod_takes_the_most_that_it_needs_at_one_time(stages, memory):
    spec = {"initContainers": [], "containers": []}
    for i, (stage, amount) in enumerate(map(str.split, stages.split(", "))):
        lasting = {"restartPolicy": "Always"} if stage == "sidecar" else {}
        field = "containers" if stage == "app" else "initContainers"
        spec[field].append(container(f"c{i}", 1, amount, **lasting))
    result = plan(node("n"), build.pod("p", **spec))
    assert result.cards[0].memory_mib == (memory or 0)
    assert memory or waits(result).startswith("NeverFits")


def test_an_init_containers_share_is_free_once_it_has_run():
    spec = {"initContainers": [container("i", 1, 16000)], "containers": [container("a", 1, 1000)]}
    holds = {ALLOCATED: "n-0,NVIDIA,16000,0:;n-0,NVIDIA,1000,0:;"}
    old = build.pod("old", on="n", annotations=holds, **spec)
    scene = Scene(node("n"), old, pod("p", 1, 9000)).run()
    assert "p" not in scene.bound
    scene.apply(old | {"status": {"conditions": [{"type": "Initialized", "status": "True"}]}})
    assert "p" in scene.run().bound


def test_a_small_container_does_not_spoil_the_card_that_a_large_one_needs():
    containers = [container("small", 1, 4000), container("large", 1, 16000)]
    shared = node("n", [card("a"), card("b", 4000)])
    pods = build.pod("p", containers=containers, annotations={POLICY: "numa"})
    assert cards_of(plan(shared, pods)) == ["b", "a"]


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({POLICY: "binpack"}, ["b"]),
        ({POLICY: "spread"}, ["c"]),
        ({POLICY: "numa,binpack"}, ["c"]),
        ({POLICY: "binpack", "hami.io/device-scoring-weights": "slot=0,core=0,memory=1"}, ["a"]),
    ],
    ids=str,
)
def test_a_pods_policy_picks_its_card(annotations, expected):
    shared = node("n", [card("a"), card("b"), card("c", numa=1)])
    held = [holder("a", 8000), holder("b", 1000, 80)]
    assert cards_of(plan(shared, held, pod("p", 1, 100, annotations=annotations))) == expected


@pytest.mark.parametrize(("policy", "nodes"), [("binpack", 1), ("spread", 3)])
@pytest.mark.parametrize("make", [build.node, lambda name: node(name, 4)], ids=["whole", "shared"])
def test_a_pods_policy_picks_its_node(policy, nodes, make):
    job = build.gang("g", 3, gpus=1, annotations={"hami.io/node-scheduler-policy": policy})
    assert len(set(nodes_of(plan(map(make, "abc"), job)).values())) == nodes


def test_cards_can_be_kept_on_one_numa_node():
    shared = node("n", [card("a"), card("b", numa=1), card("c", numa=1), card("d", numa=2)])
    pods = [pod(name, 2, annotations={"nvidia.com/numa-bind": "true"}) for name in "pq"]
    result = plan(shared, pods)
    assert cards_of(result) == ["b", "c"]
    assert "NumaNotFit" in waits(result)


@pytest.mark.parametrize(
    ("scores", "count", "expected"),
    [
        pytest.param({"a": {"b": 10, "c": 20}, "b": {"c": 220}}, 2, "bc", id="the best pair"),
        pytest.param({"a": {"b": 220, "c": 20}, "b": {"c": 10}}, 1, "c", id="the loneliest card"),
        pytest.param({"c": {"a": 10, "gone": 900}, "b": None}, 2, "ac", id="some pairs unknown"),
        pytest.param({}, 2, "ab", id="no scores"),
    ],
)
def test_link_scores_pick_cards_and_gaps_only_lower_them(scores, count, expected):
    links = json.dumps([{"uuid": one, "score": peers} for one, peers in scores.items()])
    shared = node("n", list(map(card, "abc")), annotations={LINKS: links})
    linked = pod("p", count, annotations={POLICY: "topology-aware"})
    assert cards_of(plan(shared, linked)) == list(expected)


def test_a_request_gets_the_smallest_profile_that_holds_it_until_no_place_is_left():
    sizes = {"p1": (1, 10000), "p2": (2, 4000), "p3": (1, 9000), "p4": (1, 100)}
    scene = Scene(node("n", [mig_card("a")]), [pod(k, *v) for k, v in sizes.items()]).run()
    shares = [s for name in scene.bound for s in scene.info(name).booking.grants[0].shares]
    assert [(s.profile, s.span, s.memory_mib) for s in shares] == [
        ("3g.20gb", (4, 4), 19968),
        ("1g.5gb", (3, 1), 4864),
        ("1g.5gb", (2, 1), 4864),
        ("2g.10gb", (0, 2), 9856),
    ]
    assert scene.why("p4").startswith("InsufficientResources")


def test_partitions_that_hami_made_are_adopted_and_unknown_ones_close_the_card():
    instance = [{"gpuUUID": "a", "profile": "1g.5gb", "placement": {"start": 2, "size": 1}}]
    known = holder("a", 4864, 15, annotations={MIG: json.dumps(instance)})
    shared = node("n", [mig_card("a")])
    scene = Scene(shared, known, pod("p", 1, 9000), pod("q", 1, 9000), pod("r", 1, 9000)).run()
    assert [scene.info(name).booking.grants[0].shares[0].span for name in "pq"] == [(0, 2), (4, 2)]
    assert "CardMigTopologyInfeasible" in scene.why("r")
    assert "CardNotHealth" in waits(plan(shared, holder("a", 4864, 15), pod("p", 1, 100)))


@pytest.mark.parametrize(
    "annotations",
    [
        pytest.param({ALLOCATED: "n-0,NVIDIA,1,0:;"}, id="too little"),
        pytest.param({ALLOCATED: "elsewhere,NVIDIA,12000,0:;"}, id="an unknown card"),
        pytest.param({ALLOCATED: "???"}, id="nonsense"),
        pytest.param({POLICY: "???"}, id="nothing, and a bad policy"),
    ],
)
def test_a_bound_pod_is_charged_its_spec_whatever_it_claims(annotations):
    result = plan(
        node("n"), pod("old", 1, 12000, on="n", annotations=annotations), pod("p", 1, 5000)
    )
    assert "CardInsufficientMemory" in waits(result)


def test_an_unbound_pod_holds_nothing_whatever_it_claims():
    claims = {"hami.io/vgpu-node": "n"}
    idle = pod("idle", holds="n-0,NVIDIA,16384,100:;", annotations=claims, cpu=1000)
    assert cards_of(plan(node("n"), idle, pod("p"))) == ["n-0"]


def test_shares_that_are_seen_before_their_node_count_once_it_comes():
    scene = Scene(holder("n-0", 12000), pod("p", 1, 5000)).run().apply(node("n")).run()
    assert "CardInsufficientMemory" in scene.why("p")
    assert scene.engine.queues.allocated("default")[GPU] == 732

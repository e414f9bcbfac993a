import random

import pytest

from gangline.model.policy import Policy
from gangline.scheduler.status.reports import domain_report
from tests.support.build import (
    GPU,
    container,
    gang,
    group,
    hypernode,
    node,
    nodes,
    pod,
    priority_class,
    queue,
)
from tests.support.scene import Scene, evicted, nodes_of, plan, reasons_of

LABELS = Policy(topology_labels=("net/rack", "net/spine"))


def racks(*sizes):
    """Racks r0, r1... of nodes r0n0, r0n1..., two racks to a spine."""
    names = [[f"r{r}n{i}" for i in range(size)] for r, size in enumerate(sizes)]
    spines = [range(len(sizes))[s : s + 2] for s in range(0, len(sizes), 2)]
    return [
        [
            node(name, labels={"net/rack": f"r{r}", "net/spine": f"s{r // 2}"})
            for r, rack in enumerate(names)
            for name in rack
        ],
        [hypernode(f"r{r}", 1, nodes=rack, tierName="rack") for r, rack in enumerate(names)],
        [
            hypernode(f"s{s}", 2, children=[f"r{r}" for r in below])
            for s, below in enumerate(spines)
        ],
    ]


def within(tier, size, mode="hard", name="g", spec=None, **options):
    limit = "highestTierName" if isinstance(tier, str) else "highestTierAllowed"
    spec = {"networkTopology": {"mode": mode, limit: tier}} | (spec or {})
    return gang(name, size, spec=spec, **{"gpus": 8} | options)


def in_subgroups(job, size, minimum=0):
    rack = {"mode": "hard", "highestTierAllowed": 1}
    policy = {
        "name": "s",
        "matchLabelKeys": ["part"],
        "subGroupSize": size,
        "minSubGroups": minimum,
    }
    job[0]["spec"]["subGroupPolicy"] = [policy | {"networkTopology": rack}]
    for i, member in enumerate(job[1:]):
        member["metadata"]["labels"] = {"part": str(i // size)}
    return job


def racks_of(placed):
    return " ".join(placed[name][:2] for name in sorted(placed) if name.startswith("g-"))


@pytest.mark.parametrize("from_labels", [False, True])
@pytest.mark.parametrize(
    ("sizes", "job", "where"),
    [
        pytest.param((4, 2, 3), within(2, 2), "r1 r1", id="the tightest rack"),
        pytest.param((2, 2, 3), within(2, 3), "r2 r2 r2", id="the lowest tier"),
        pytest.param((3, 3, 2, 2), within(2, 4), "r2 r2 r3 r3", id="then the tightest spine"),
        pytest.param((2, 2), within(1, 3), "", id="hard waits"),
        pytest.param((1, 1, 1), within(9, 3), "", id="the whole cluster is no domain"),
        pytest.param((1, 1, 1), within(1, 3, "soft"), "r0 r1 r2", id="soft spreads out if it must"),
        pytest.param(
            (1, 3, 1, 1), within(1, 5, "soft"), "r0 r1 r1 r1 r2", id="over as few domains as it can"
        ),
        pytest.param(
            (2, 4), within(1, 4, minimum=2), "r1 r1 r1 r1", id="elastic pods are given room"
        ),
        pytest.param((2, 3), within(1, 4, minimum=2), "r0 r0", id="and never leave the domain"),
        pytest.param(
            (3, 3), in_subgroups(within(2, 4), 2), "r0 r0 r1 r1", id="each subgroup keeps to a rack"
        ),
        pytest.param((3, 1, 3), in_subgroups(within(2, 4), 2), "", id="inside the job's domain"),
        pytest.param(
            (3, 1),
            in_subgroups(within(2, 4, minimum=2), 2, 1),
            "r0 r0",
            id="a subgroup beyond the minimum is whole too",
        ),
        pytest.param(
            (3, 1), in_subgroups(within(2, 4, minimum=2), 2, 2), "", id="minSubGroups holds"
        ),
    ],
)
def test_placement(sizes, job, where, from_labels):
    cluster = racks(*sizes)
    result = plan(cluster[0], job, policy=LABELS) if from_labels else plan(cluster, job)
    assert racks_of(nodes_of(result)) == where


@pytest.mark.parametrize(
    "selector",
    [
        {"regexMatch": {"pattern": "^r1n[0-9]$"}},
        {"regexMatch": {"pattern": "(?i)1N"}},
        {"labelMatch": {"matchLabels": {"net/rack": "r1"}}},
    ],
)
def test_members_by_pattern_and_label(selector):
    rack = hypernode("only", 1, members=[{"type": "Node", "selector": selector}])
    assert racks_of(nodes_of(plan(racks(2, 2)[0], rack, within(1, 2)))) == "r1 r1"


def test_a_pattern_cannot_stall_the_scheduler():
    member = {"type": "Node", "selector": {"regexMatch": {"pattern": "(a+)+$"}}}
    result = plan(node("a" * 60 + "b"), hypernode("h", 1, members=[member]), within(1, 1))
    assert reasons_of(result) == {"g-0": "NetworkTopology"}


def test_a_lone_pod_takes_its_topology_from_annotations():
    wish = {
        "volcano.sh/network-topology-mode": "hard",
        "volcano.sh/network-topology-highest-tier": "1",
    }
    assert nodes_of(plan(node("loose"), racks(1), pod("p", gpus=1, annotations=wish))) == {
        "p": "r0n0"
    }


def test_reasons_say_how_near_it_came():
    scene = Scene(racks(8, 4), pod("x", gpus=1, on="r0n0"), pod("y", gpus=1, on="r0n1"))
    scene.apply(within("rack", 8), within("row", 1, name="h"), within(1, 9, name="i")).run()
    assert (
        scene.why("g-0")
        == "NetworkTopology: the gang needs 8 nodes in one rack; the best, r0, has 6"
    )
    assert scene.why("h-0") == "NetworkTopology: no network tier is named row (known: rack)"
    assert scene.why("i-0").endswith("the best, r0, has 8, even when empty")


@pytest.mark.parametrize(
    ("faults", "blamed"),
    [
        pytest.param(
            [hypernode("s1", 2, children=["r2", "top"]), hypernode("top", 3, children=["s1"])],
            "s1",
            id="a loop",
        ),
        pytest.param([hypernode("twin", 2, children=["r2"])], "r2", id="a second parent"),
        pytest.param(
            [
                hypernode(
                    "r2",
                    1,
                    members=[{"type": "Node", "selector": {"regexMatch": {"pattern": "("}}}],
                )
            ],
            "r2",
            id="a bad pattern",
        ),
    ],
)
def test_a_broken_hypernode_holds_up_only_the_jobs_that_need_it(faults, blamed):
    scene = Scene(racks(1, 1, 2, 2), faults, within(2, 2, name="small"), within(2, 4)).run()
    assert blamed in scene.engine.tree.problems
    assert scene.running == {"small": 2}
    assert "is set aside" in scene.why("g-0")


def test_a_tree_that_changes_wakes_its_jobs():
    scene = Scene(nodes(2), within(1, 2)).run()
    assert scene.apply(hypernode("h", 1, nodes=["n0", "n1"])).run().running == {"g": 2}


def test_a_replacement_returns_to_its_domain():
    job = within(1, 2, on=["r0n0"])
    scene = Scene(racks(2, 2), job, pod("x", gpus=8, on="r0n1")).run()
    assert "its own, r0, has 0" in scene.why("g-1")
    assert racks_of(scene.delete_pods("x").run().bound) == "r0 r0"
    assert domain_report(scene.engine, scene.info("g-0").job) == "r0"


def test_a_member_on_a_deleted_node_does_not_strand_a_soft_gang():
    assert nodes_of(plan(racks(1), within(1, 2, "soft", on=["gone"]))) == {"g-1": "r0n0"}


def test_a_pattern_that_matches_anything_needs_no_nodes():
    member = {"type": "Node", "selector": {"regexMatch": {"pattern": "x*"}}}
    scene = Scene(hypernode("h", 1, members=[member]), within(1, 2)).run()
    assert scene.apply(nodes(2)).run().running == {"g": 2}


def test_preemption_clears_the_cheapest_domain():
    running = [
        pod(name, gpus=gpus, on=name)
        for name, gpus in {"r0n0": 1, "r0n1": 8, "r1n0": 2, "r1n1": 2}.items()
    ]
    urgent = within(1, 2, spec={"priorityClassName": "high"})
    result = plan(racks(2, 2), priority_class("high", 1), running, urgent)
    assert (evicted(result), racks_of(nodes_of(result))) == (["r1n0", "r1n1"], "r1 r1")


@pytest.mark.parametrize("seed", range(20))
def test_room_that_is_held_stays_on_its_nodes_while_pods_leave(seed):
    rng = random.Random(seed)
    hosts = [f"r{rack}n{i}" for rack in range(2) for i in range(2)]
    low = [
        pod(f"low{i}", gpus=4, on=on, priority=-1) for i, on in enumerate(rng.sample(hosts * 2, 4))
    ]
    scene = Scene(racks(2, 2), queue("default", capability={GPU: 16}), low)
    for name in rng.sample(range(4), 2):
        scene.update(scene.info(f"low{name}"), terminating=True)
    scene.apply(within(1, rng.choice([1, 2]), gpus=4))
    held = []
    for _ in range(4):
        scene.engine.reconsider()
        job = scene.engine.decide(scene.now).job
        held.append({info.booking.row for info in scene.ledger.nominations[job]})
    assert held[0] >= held[1] >= held[2] == held[3]


def test_room_that_is_held_does_not_swing_between_the_nodes_of_a_gangs_own_members():
    low = [pod(f"low{i}", gpus=2, on=f"r0n{i}", priority=-1) for i in range(2)]
    scene = Scene(racks(2), queue("default", capability={GPU: 8}), low)
    for i in range(2):
        scene.update(scene.info(f"low{i}"), terminating=True)
    scene.apply(within(1, 3, gpus=2, on=["r0n0", "r0n1"]))
    assert not all(scene.engine.decide(scene.now) for _ in range(5))
    scene.reap()
    assert scene.run().running == {"g": 3}


def test_preemption_clears_a_rack_for_each_subgroup():
    cluster = racks(3, 3)
    running = [pod(n["metadata"]["name"], gpus=8, on=n["metadata"]["name"]) for n in cluster[0]]
    urgent = in_subgroups(within(2, 4, spec={"priorityClassName": "high"}), 2)
    result = plan(cluster, priority_class("high", 1), running, urgent)
    assert (len(evicted(result)), racks_of(nodes_of(result))) == (4, "r0 r0 r1 r1")


def test_a_reservation_holds_one_domain():
    running = pod("a", gpus=1, on="r0n0"), pod("b", gpus=8, on="r1n0")
    scene = Scene(racks(2, 2), running, within(1, 2)).run().run(300)
    assert scene.apply(pod("new", gpus=4)).run().bound["new"] == "r1n1"


def test_subgroups_of_mixed_shapes_are_packed_together():
    sizes = {"a": (4, 11), "b": (7, 4), "c": (0, 1)}
    cluster = [node(n, gpus=g, cpu=c, labels={"net/rack": "r"}) for n, (g, c) in sizes.items()]
    job = in_subgroups(within(1, 4), 2)
    for member, (gpus, cpu) in zip(job[1:], [(3, 1), (4, 2), (2, 5), (2, 5)], strict=True):
        member["spec"]["containers"] = [container(gpus=gpus, cpu=cpu)]
    placed = nodes_of(plan(cluster, job, policy=LABELS))
    assert placed == {"g-0": "b", "g-1": "b", "g-2": "a", "g-3": "a"}


def packs(room, pods, racks_of_parts):
    """By trying every assignment. Nodes are (rack, GPUs, CPUs), and pods (part, GPUs, CPUs)."""
    if not pods:
        return True
    (part, gpus, cpu), *rest = pods
    return any(
        packs(
            [*room[:i], (rack, has - gpus, cpus - cpu), *room[i + 1 :]],
            rest,
            racks_of_parts | {part: rack},
        )
        for i, (rack, has, cpus) in enumerate(room)
        if has >= gpus and cpus >= cpu and racks_of_parts.get(part, rack) == rack
    )


def lowest_tier(room, pods):
    for tier, racks_each in ((1, 1), (2, 2)):
        for domain in range(4 // racks_each):
            if packs([each for each in room if each[0] // racks_each == domain], pods, {}):
                return tier
    return None


@pytest.mark.parametrize(("shapes", "part_size"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_the_lowest_tier_is_found_whenever_brute_force_finds_one(shapes, part_size):
    rng = random.Random(shapes)
    tiers = set()
    for _ in range(100):
        room = [
            (rack, rng.randint(1, 8), rng.randint(4, 16))
            for rack in range(4)
            for _ in range(rng.randint(1, 3))
        ]
        sizes = [(rng.randint(1, 6), rng.randint(1, 9)) for _ in range(shapes)]
        count = part_size * rng.randint(2, 6 // part_size)
        pods = [(i // part_size, *rng.choice(sizes)) for i in range(count)]
        labelled = [
            node(
                f"r{rack}n{i}",
                gpus=gpus,
                cpu=cpu,
                labels={"net/rack": f"r{rack}", "net/spine": f"s{rack // 2}"},
            )
            for i, (rack, gpus, cpu) in enumerate(room)
        ]
        job = [group("g", count, networkTopology={"highestTierAllowed": 2})]
        job += [pod(f"g-{i}", gpus=g, cpu=c, group="g") for i, (_, g, c) in enumerate(pods)]
        job = in_subgroups(job, part_size) if part_size > 1 else job
        bound = Scene(labelled, job, policy=LABELS).run().bound
        used = {int(name[1]) for name in bound.values()}
        tier = None if not used else 1 if len(used) == 1 else 2
        assert len({rack // 2 for rack in used}) <= 1
        assert tier == lowest_tier(room, pods), (room, pods)
        tiers.add(tier)
    assert tiers == {1, 2, None}

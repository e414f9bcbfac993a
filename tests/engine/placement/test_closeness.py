import random

import pytest

from gangline.engine import CLIQUE_LABEL
from gangline.formats import kinds
from gangline.model.policy import Policy
from tests.engine.placement.test_topology import LABELS, in_subgroups, within
from tests.support import cards, dra, interpod
from tests.support import workloads as w
from tests.support.build import gang, group, hypernode, node, pod
from tests.support.scene import Scene, nodes_of, plan, reasons_of


def striped(*sizes, label="net/rack", **options):
    """Node names alternate between the racks, so that the order of names is no help."""
    return [
        node(f"n{i}-r{r}", labels={label: f"r{r}"}, **options)
        for r, size in enumerate(sizes)
        for i in range(size)
    ]


def racks_of(result, prefix="g-"):
    return sorted(n.split("-")[1] for p, n in nodes_of(result).items() if p.startswith(prefix))


def changed(job, **spec):
    for member in job[1:]:
        member["spec"] |= spec
    return job


@pytest.mark.parametrize(
    ("sizes", "pods", "expected"),
    [
        ((4, 2, 3), 2, ["r1"] * 2),
        ((4, 2, 3), 3, ["r2"] * 3),
        ((4, 2, 3), 6, ["r0"] * 4 + ["r1"] * 2),
        ((1, 1, 1), 3, ["r0", "r1", "r2"]),
    ],
)
def test_a_gang_that_states_nothing_takes_the_tightest_domain(sizes, pods, expected):
    assert racks_of(plan(striped(*sizes), gang("g", pods, gpus=8), policy=LABELS)) == expected


def with_affinity(cluster):
    apart = interpod.apart(interpod.term("g", interpod.HOST))
    return cluster, gang("g", 3, gpus=1, labels={"app": "g"}, **apart)


def with_shares(cluster):
    shared = [cards.node(n["metadata"]["name"], labels=n["metadata"]["labels"]) for n in cluster]
    return shared, group("g", 3), [cards.pod(f"g-{i}", memory=10000, group="g") for i in range(3)]


def with_claims(cluster):
    slices = [dra.device_slice(each["metadata"]["name"], 1) for each in cluster]
    claims = [dra.claim(f"c{i}", dra.ask()) for i in range(3)]
    pods = [pod(f"g-{i}", group="g", **dra.using(f"c{i}")) for i in range(3)]
    return cluster, dra.device_class(), slices, claims, group("g", 3), pods


def elastic_from_one(cluster):
    specs = {"Worker": {"replicas": 3, "template": w.template()}}
    elastic = {"minReplicas": 1, "maxReplicas": 3}
    job = w.workload(kinds.PYTORCH_JOB, "g", pytorchReplicaSpecs=specs, elasticPolicy=elastic)
    return cluster, job


@pytest.mark.parametrize("make", [with_affinity, with_shares, with_claims, elastic_from_one])
def test_every_sort_of_gang_takes_the_tightest_domain(make):
    assert racks_of(plan(*make(striped(4, 2, 3)), policy=LABELS)) == ["r2"] * 3


def test_the_preference_can_be_turned_off():
    policy = Policy(topology_labels=("net/rack",), topology_by_default=False)
    assert racks_of(plan(striped(2, 2), gang("g", 2, gpus=8), policy=policy)) == ["r0", "r1"]


def test_a_master_counts_with_its_workers():
    job = gang("g", 4, gpus=8)
    job[1]["spec"]["containers"][0]["resources"].setdefault("requests", {})["cpu"] = "3"
    assert racks_of(plan(striped(3, 4), job, policy=LABELS)) == ["r1"] * 4


def test_a_replacement_goes_near_the_pods_that_run():
    job = gang("g", 2, gpus=8)
    job[1]["spec"]["nodeName"] = "n2-r1"
    assert racks_of(plan(striped(1, 3), job, policy=LABELS), "g-1") == ["r1"]


def test_the_pods_own_preference_comes_first():
    term = {"matchExpressions": [{"key": "net/rack", "operator": "In", "values": ["r0"]}]}
    wish = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    job = changed(gang("g", 2, gpus=8), affinity={"nodeAffinity": wish})
    assert racks_of(plan(striped(4, 2), job, policy=LABELS)) == ["r0"] * 2


def test_a_rack_is_judged_without_its_unwanted_nodes():
    cluster = striped(4, 2, 3)
    cluster[4].setdefault("spec", {})["taints"] = [{"key": "old", "effect": "PreferNoSchedule"}]
    assert racks_of(plan(cluster, gang("g", 2, gpus=8), policy=LABELS)) == ["r2"] * 2


def test_a_gang_without_gpus_keeps_off_the_gpu_rack():
    hosts = [node(f"c{i}-r9", gpus=0, labels={"net/rack": "r9"}) for i in range(4)]
    assert racks_of(plan(striped(1), hosts, gang("g", 2, gpus=0), policy=LABELS)) == ["r9"] * 2


def test_of_domains_that_hold_it_alike_the_one_in_use_goes_first():
    resident = pod("resident", gpus=1)
    resident["spec"]["nodeName"] = "n0-r1"
    for job in (gang("g", 2, gpus=3), within(1, 2, gpus=3)):
        assert racks_of(plan(striped(2, 2), resident, job, policy=LABELS)) == ["r1"] * 2


@pytest.mark.parametrize("seed", range(20))
def test_alike_pods_span_the_fewest_racks_and_start_whenever_they_fit(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 5) for _ in range(rng.randint(2, 5))]
    pods = rng.randint(2, sum(sizes))
    used = racks_of(plan(striped(*sizes), gang("g", pods, gpus=8), policy=LABELS))
    largest = sorted(sizes, reverse=True)
    assert len(used) == pods
    assert len(set(used)) == next(n for n in range(1, 6) if sum(largest[:n]) >= pods)


def test_cliques_are_a_tier_without_configuration():
    assert racks_of(plan(striped(3, 2, label=CLIQUE_LABEL), gang("g", 2, gpus=8))) == ["r1"] * 2


def test_a_clique_does_not_let_a_gang_leave_its_hypernode():
    halves = [hypernode(f"h{i}", 1, nodes=[f"n{i}-r0", f"n{i}-r1"]) for i in range(2)]
    placed = nodes_of(plan(striped(2, 2, label=CLIQUE_LABEL), halves, within(1, 2)))
    assert sorted(placed.values()) == ["n0-r0", "n0-r1"]


@pytest.mark.parametrize("label", ["cloud/block", CLIQUE_LABEL])
@pytest.mark.parametrize(("pods", "expected"), [(2, ["r1"] * 2), (3, ["r0"] * 3), (4, [])])
def test_any_node_label_may_be_the_tier(label, pods, expected):
    unlabelled = [node(f"x{i}-none", labels={"net/rack": "big"}) for i in range(4)]
    result = plan(striped(3, 2, label=label), unlabelled, within(label, pods), policy=LABELS)
    assert racks_of(result) == expected
    assert expected or set(reasons_of(result).values()) == {"NetworkTopology"}


def test_subgroups_keep_their_known_tier_under_a_label():
    cluster = striped(1, 2, 1, 2)
    for each in cluster:
        each["metadata"]["labels"]["cloud/block"] = "b"
    job = in_subgroups(within("cloud/block", 4), 2)
    assert racks_of(plan(cluster, job, policy=LABELS)) == ["r1", "r1", "r3", "r3"]


def test_a_job_starts_when_a_node_gets_its_label():
    scene = Scene(striped(2), within("cloud/block", 2), policy=LABELS).run()
    assert "no network tier is named cloud/block" in scene.why("g-0")
    assert scene.apply(striped(2, label="cloud/block")).run().running == {"g": 2}


def test_a_preferred_label_that_no_node_has_is_only_noted():
    result = plan(striped(3, 2), within("cloud/blok", 2, mode="soft"), policy=LABELS)
    assert racks_of(result) == ["r1"] * 2
    assert "default/g: its preference for cloud/blok is ignored" in result.notes[0]


def test_subgroups_may_use_nodes_that_lack_the_label_which_their_job_prefers():
    cluster = striped(1, 2)
    cluster[0]["metadata"]["labels"]["cloud/block"] = "b"
    job = in_subgroups(within("cloud/block", 2, mode="soft"), 2)
    assert racks_of(plan(cluster, job, policy=LABELS)) == ["r1"] * 2


def test_the_host_name_as_a_tier_costs_one_domain_for_each_node():
    scene = Scene(striped(3, 3), within("kubernetes.io/hostname", 3, gpus=4), policy=LABELS).run()
    assert "in one hostname; the best, n0-r0, has 2" in scene.why("g-0")
    tree = scene.engine.tree.for_job(scene.info("g-0").job.group.topology, ())
    assert len(list(tree.root.walk())) == 1 + 6


@pytest.mark.parametrize(("labels", "starts"), [(4, True), (5, False)])
def test_a_job_names_at_most_four_labels(labels, starts):
    keys = [f"l{i}" for i in range(labels)]
    job = in_subgroups(gang("g", 2, gpus=1), 2)
    (policy,) = job[0]["spec"]["subGroupPolicy"]
    job[0]["spec"]["subGroupPolicy"] = [
        policy | {"name": key, "networkTopology": {"mode": "hard", "highestTierName": key}}
        for key in keys
    ]
    scene = Scene(node("n", labels=dict.fromkeys(keys, "a")), job).run()
    assert bool(scene.bound) is starts
    assert starts or scene.why("g-0").endswith("may name at most 4 node labels as tiers")

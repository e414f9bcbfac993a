import json

import msgspec
import pytest

from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.model.overview import JobFilter, JobState
from gangline.model.policy import Policy
from gangline.offline.loading.load import load
from gangline.scheduler.overview.jobs import list_jobs
from gangline.scheduler.overview.nodes import list_nodes
from gangline.scheduler.overview.queues import list_queues
from gangline.scheduler.overview.slices import finish, in_order
from tests.support import cards, dra, workloads
from tests.support.build import GPU, flatten, gang, group, node, nodes, pod, queue, window
from tests.support.scene import BY_AGE, START, Scene
from tests.support.workloads import owned, plain_pods, template, workload

MODEL, RACK = "nvidia.com/gpu.product", "topology.kubernetes.io/rack"
HOUR = {"gangline.io/run-time": "1h"}


def loaded(*manifests):
    documents = [Document("test", "", body) for body in flatten(manifests)]
    return load(documents, Policy(), START).engine


def jobs(engine, **wanted):
    return finish(list_jobs(engine, JobFilter(**wanted))).jobs


def amounts(engine, *fields, namespace=""):
    return {
        (row.name, each.pool): tuple(getattr(each, field) for field in fields)
        for row in finish(list_queues(engine, namespace))
        for each in row.amounts
    }


def two_models():
    return [
        nodes(2, "h", labels={MODEL: "H100", RACK: "r1"}),
        nodes(2, "a", labels={MODEL: "A100", RACK: "r2"}),
    ]


BATCH = workload(kinds.BATCH_JOB, "train", template=template(1))
SERVICE = workload(kinds.DEPLOYMENT, "train", template=template(1))
JOBSET = workloads.jobset("train", workloads.replicated("w", 2, made_from=template(1)))
VCJOB = workload(kinds.VOLCANO_JOB, "train")
UNKNOWN = BATCH | {"apiVersion": "example.com/v1", "kind": "Sweep"}


@pytest.mark.parametrize(
    ("manifests", "kind"),
    [
        pytest.param(gang("train", 2, gpus=1), "PodGroup", id="a group of bare pods"),
        pytest.param([pod("train", gpus=2)], "Pod", id="a lone pod"),
        pytest.param(plain_pods(BATCH, 2), "Job", id="pods that are scheduled apart"),
        pytest.param(plain_pods(SERVICE, 2), "Deployment", id="not its ReplicaSet"),
        pytest.param(plain_pods(UNKNOWN, 2), "Sweep", id="a kind that we do not know"),
        pytest.param([JOBSET, workloads.jobset_pods(JOBSET, "w")], "JobSet", id="a derived gang"),
        pytest.param(
            [owned(group("podgroup-1", 1), BATCH), plain_pods(BATCH, 2, group="podgroup-1")],
            "Job",
            id="not the group that was made for it",
        ),
        pytest.param(
            [owned(group("train-1", 2, minResources={GPU: "2"}), VCJOB)],
            "VolcanoJob",
            id="before it has pods",
        ),
    ],
)
def test_a_workload_is_one_row_under_its_own_name_and_kind(manifests, kind):
    engine = loaded(node("n0"), manifests)
    assert [(j.kind, j.name, j.state, j.waiting_gpus) for j in jobs(engine)] == [
        (kind, "train", "Waiting", 2)
    ]
    assert jobs(engine, namespace="default", kind=f"{kind.lower()}s", name="train")
    assert not jobs(engine, namespace="default", kind="MPIJob", name="train")
    assert not jobs(engine, namespace="other", name="train")


@pytest.fixture(scope="module")
def busy():
    scene = Scene(
        two_models(),
        queue("org"),
        queue("vision", parent="org"),
        gang("train", 2, gpus=8, on=["h0", "h1"], annotations=HOUR, spec={"queue": "vision"}),
        pod("theirs", gpus=8, on="a0", schedulerName="default-scheduler", annotations=HOUR),
        pod("agent", cpu=1, on="a0", schedulerName="default-scheduler"),
        pod("serve", gpus=8, on="a1", namespace="other"),
        pod("done", gpus=8, on="a1") | {"status": {"phase": "Succeeded"}},
        policy=BY_AGE,
    )
    scene.apply(gang("wide", 2, gpus=8, spec={"queue": "vision"})).run(1)
    scene.apply(pod("lost", gpus=1, queue="nowhere"), pod("after", gpus=8, queue="vision"))
    return scene.run(600).engine


def test_a_row_says_where_a_job_runs_or_how_it_waits(busy):
    rows = {job.name: job for job in jobs(busy)}
    assert [(name, job.queue, job.place) for name, job in rows.items()] == [
        ("lost", "nowhere", 1),
        ("wide", "vision", 1),
        ("after", "vision", 2),
        ("theirs", "", None),
        ("serve", "default", None),
        ("train", "vision", None),
    ]
    train, wide = rows["train"], rows["wide"]
    assert (train.gpus, train.running_pods, train.models) == (16, 2, ("H100",))
    assert (train.nodes, train.racks) == (("h0", "h1"), ("r1",))
    assert (wide.waiting_gpus, wide.reason) == (16, "InsufficientResources")
    assert wide.expected_start == train.expected_end == START + 3600
    assert (rows["lost"].reason, rows["lost"].expected_start) == ("QueueMissing", None)


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ({"namespace": "other"}, ["serve"]),
        ({"queue": "org"}, ["wide", "after", "train"]),
        ({"kind": "pg"}, ["wide", "train"]),
        ({"name": "train"}, ["train"]),
        ({"text": "de-1"}, ["wide"]),
        ({"node": "h1"}, ["train"]),
        ({"reason": "queuemissing"}, ["lost"]),
        ({"states": frozenset([JobState.SUCCEEDED])}, ["done"]),
    ],
)
def test_filters(busy, wanted, names):
    assert [job.name for job in jobs(busy, **wanted)] == names


def test_a_limit_keeps_the_total_and_the_first_of_each_line(busy):
    listed = finish(list_jobs(busy, limit=2, pods=True))
    assert (listed.total, [job.name for job in listed.jobs]) == (6, ["lost", "wide"])
    assert [each.name for each in listed.jobs[1].pods] == ["wide-0", "wide-1"]


def test_queues_show_quota_use_loans_and_demand_by_model():
    quota = {"gangline.io/pool-quotas": json.dumps({"H100": {"deserved": {GPU: 8}}})}
    scene = Scene(
        two_models(),
        queue("org", capability={GPU: 30}),
        queue("vision", parent="org", annotations=quota),
        queue("idle", parent="org", deserved={GPU: 4}),
        [pod(f"v-{name}", gpus=8, on=name, queue="vision") for name in ("h0", "h1", "a0")],
        pod("picky", gpus=8, queue="vision", nodeSelector={MODEL: "H100"}),
        pod("any", gpus=2, queue="vision"),
    )
    assert amounts(scene.engine, "quota", "used", "borrowed", "waiting") == {
        ("root", ""): (32, 24, None, 10),
        ("root", "A100"): (16, 8, None, 0),
        ("root", "H100"): (16, 16, None, 8),
        ("org", ""): (None, 24, None, 10),
        ("org", "A100"): (None, 8, None, 0),
        ("org", "H100"): (None, 16, None, 8),
        ("idle", ""): (4, 0, 0, 0),
        ("vision", ""): (8, 24, 16, 10),
        ("vision", "A100"): (0, 8, 8, 0),
        ("vision", "H100"): (8, 16, 8, 8),
    }


def test_a_queue_that_is_cut_off_or_missing_is_shown_with_what_it_holds():
    scene = Scene(nodes(2), queue("a", parent="gone"), pod("p", gpus=8, on="n0", queue="a"))
    scene.apply(pod("q", gpus=2, queue="typo"))
    rows = finish(list_queues(scene.engine))
    assert [(row.name, row.depth, row.state) for row in rows] == [
        ("root", 0, "Open"),
        ("a", 1, "Broken"),
        ("typo", 1, "Missing"),
    ]
    assert "a's parent gone is missing" in rows[1].problem
    assert amounts(scene.engine, "used", "waiting")["root", ""] == (8, 2)


def test_a_namespace_sees_only_the_queues_that_it_may_use():
    mine, theirs = ({"gangline.io/namespaces": name} for name in ("default", "other"))
    scene = Scene(node("n0"), queue("a", annotations=mine), queue("b", annotations=theirs))
    assert list(amounts(scene.engine, namespace="default")) == [("root", ""), ("a", "")]


def test_use_stays_within_the_whole_when_nodes_are_cordoned_or_deleted():
    labels = {MODEL: "H100"}
    scene = Scene(nodes(3, labels=labels), gang("g", 3, gpus=8, on=["n0", "n1", "n2"]))
    scene.delete(node("n0")).apply(node("n1", labels=labels, unschedulable=True))
    found = amounts(scene.engine, "used", "quota")
    assert (found["root", ""], found["root", "H100"]) == ((24, 24), (16, 16))


def tainted(key):
    return [node("n", taints=[{"key": key, "effect": "NoSchedule"}])]


SICK = cards.node("n", [cards.card("good"), cards.card("bad", health=False)])
ON_DRA = [node("n", gpus=0), dra.device_class(), dra.device_slice("n", 2)]


@pytest.mark.parametrize(
    ("manifests", "state", "gpus", "problem"),
    [
        ([node("n"), pod("p", gpus=3, on="n")], "Ready", {"used": 3, "free": 5}, ""),
        ([node("n"), pod("p", gpus=3, cpu=60, on="n")], "Ready", {"used": 3, "stranded": 5}, ""),
        ([node("n", unschedulable=True)], "Cordoned", {"unusable": 8}, "cordoned"),
        ([pod("p", gpus=3, on="n")], "Deleted", {"used": 3}, "does not exist"),
        (tainted("broken"), "Tainted", {"unusable": 8}, "taint broken:NoSchedule"),
        (tainted(GPU), "Ready", {"free": 8}, ""),
        (
            [tainted("team"), pod("p", gpus=1, tolerations=[{"key": "team"}])],
            "Ready",
            {"free": 8},
            "",
        ),
        ([SICK], "Ready", {"free": 1, "unusable": 1}, "card bad: it is unhealthy"),
        (
            [ON_DRA, dra.taint_rule("r", device="gpu-1")],
            "Ready",
            {"free": 1, "unusable": 1},
            "gpu-1: it has the taint example.com/broken",
        ),
        ([node("n"), window("w", START, START + 9, "n")], "Booked", {"unusable": 8}, "window w"),
        ([node("n"), window("w", START + 5, START + 9, "n")], "Ready", {"free": 8}, ""),
    ],
)
def test_each_gpu_of_a_node_is_counted_once_and_an_unusable_one_has_a_cause(
    manifests, state, gpus, problem
):
    (row,) = finish(list_nodes(Scene(manifests).engine, START)).nodes
    counted = {part: n for part, n in msgspec.structs.asdict(row.gpus).items() if n}
    assert (row.state, counted) == (state, gpus | {"total": sum(gpus.values())})
    assert problem in "".join(row.problems)
    assert bool(problem) == bool(row.problems)


def test_pools_and_racks_sum_their_nodes():
    scene = Scene(
        two_models(),
        node("h2", labels={MODEL: "H100", RACK: "r3"}, unschedulable=True),
        pod("p", gpus=1, on="h0"),
        window("past", START - 9, START - 5, "a0"),
        window("soon", START + 5, START + 9, "a0"),
    )
    listed = finish(list_nodes(scene.engine, START))
    assert [
        (r.pool, r.rack, r.nodes, r.free_nodes, r.bad_nodes, r.windows) for r in listed.racks
    ] == [
        ("A100", None, 2, 2, 0, ("soon",)),
        ("A100", "r2", 2, 2, 0, ("soon",)),
        ("H100", None, 3, 1, 1, ()),
        ("H100", "r1", 2, 1, 0, ()),
        ("H100", "r3", 1, 0, 1, ()),
    ]
    assert [(each.name, each.nodes) for each in listed.windows] == [("soon", 1)]


def card_of(scene, **options):
    return finish(list_nodes(scene.run().engine, START, cards=True, **options)).nodes[0].cards[0]


def test_a_shared_card_shows_its_memory_cores_and_slots():
    asks = enumerate([(57344, 10), (8192, 70), (8192, 10)])
    pods = [cards.pod(f"p{i}", 1, memory, cores) for i, (memory, cores) in asks]
    card = card_of(Scene(cards.node("n", [cards.card("c", 81920)]), pods))
    assert card.shares == {"memoryMiB": (73728, 81920), "cores": (90, 100), "slots": (3, 10)}
    assert card.used == 0.9
    tiny = [cards.pod(f"p{i}", 1, 1024) for i in range(10)]
    assert card_of(Scene(cards.node("n", [cards.card("c", 81920)]), tiny)).used == 1


def test_pods_that_share_a_claim_are_all_holders_of_one_gpu():
    claim = dra.allocated(dra.claim("c"), "n", "gpu-0")
    scene = Scene(ON_DRA, claim, gang("g", 3, on=["n"] * 3, **dra.using("c")))
    card = card_of(scene)
    assert (card.used, [holder.pod for holder in card.holders]) == (1, ["g-0", "g-1", "g-2"])
    assert jobs(scene.engine)[0].gpus == 1
    assert card_of(scene, for_tenant=True).holders == []


@pytest.mark.parametrize(
    "read", [list_jobs, list_queues, lambda e: list_nodes(e, START, cards=True)]
)
def test_everything_may_be_deleted_at_any_pause(read):
    everything = [two_models(), queue("a"), gang("g", 5, minimum=2, gpus=8, spec={"queue": "a"})]
    everything += [pod("p", gpus=8), pod("q", gpus=8, queue="a")]
    pauses = len(list(read(Scene(everything).run().engine)))
    assert pauses > 5
    for stop in range(1, pauses):
        scene = Scene(everything).run()
        work = read(scene.engine)
        for _ in range(stop):
            next(work)
        scene.delete(everything).run()
        assert msgspec.json.encode(finish(work))


def test_a_long_list_is_sorted_in_slices():
    numbers = [n * 7919 % 5003 for n in range(5003)]
    assert finish(in_order(numbers, abs)) == sorted(numbers)
    assert len(list(in_order(numbers, abs))) > 20
